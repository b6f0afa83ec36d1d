//! Compiles each `kernels/*/*.cu` for NVIDIA's GPUs, for AMD's, and for the CPU.

mod toolchains;

use std::path::PathBuf;
use std::{env, fs};

use toolchains::{cpu, cuda, hip, list_setting, sources};

fn main() {
    println!("cargo::rerun-if-changed=kernels");
    // The number changes only if the ABI ever breaks, which it must not.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libr4d.so.1");
    // r4d's threads and its signal handler may outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let write = |name, code| fs::write(out.join(name), code).expect("OUT_DIR is writable");
    let mut sources = sources::find();
    write("sources.rs", sources::as_rust(&sources));

    let required = required_platforms();
    let nvcc = if_found("cuda", &required, cuda::Nvcc::find());
    let clang = if_found("hip", &required, hip::Clang::find(&out));
    // Clippy links nothing, and has an `OUT_DIR` of its own.
    if cfg!(clippy) {
        sources.clear();
    }
    rayon::scope(|jobs| {
        jobs.spawn(|_| write("cuda_code.rs", cuda::build(nvcc, &sources, &out)));
        jobs.spawn(|_| write("hip_code.rs", hip::build(clang, &sources, &out)));
        if !sources.is_empty() {
            cpu::build(&sources);
        }
    });
}

fn required_platforms() -> Vec<&'static str> {
    let platform = |name: &String| match name.as_str() {
        "cuda" | "nvidia" => "cuda",
        "hip" | "rocm" | "amd" => "hip",
        "host" | "cpu" => "host",
        _ => panic!("R4D_REQUIRE names {name:?}; the platforms are cuda, hip and host"),
    };
    list_setting("R4D_REQUIRE").unwrap_or_default().iter().map(platform).collect()
}

fn if_found<T>(platform: &str, required: &[&str], compiler: Result<T, String>) -> Option<T> {
    if let Err(problem) = &compiler {
        assert!(
            !required.contains(&platform),
            "R4D_REQUIRE names {platform}, but there is {problem}"
        );
        println!("cargo::warning={problem}: this r4d.so will have no {platform} kernels");
    }
    compiler.ok()
}
