//! Compiles each `kernels/*.cu` twice: to a fatbin with nvcc, and for the CPU with the C++ compiler.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use rayon::prelude::*;

const ARCHITECTURES: [u32; 6] = [80, 86, 89, 90, 100, 120];
const PTX_ARCHITECTURE: u32 = 90;

fn main() {
    println!("cargo::rerun-if-changed=kernels");
    // The number changes only if the ABI ever breaks, which it must not.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libr4d.so.1");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let mut sources: Vec<PathBuf> = fs::read_dir("kernels")
        .expect("kernels/ is readable")
        .map(|entry| entry.expect("kernels/ is readable").path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "cu"))
        .collect();
    sources.sort();

    let cuda_required = required_platforms().iter().any(|name| name == "cuda");
    let nvcc = Nvcc::find();
    if nvcc.is_none() {
        let problem = "no nvcc in NVCC, CUDA_HOME, PATH or /usr/local/cuda";
        assert!(!cuda_required, "R4D_REQUIRE names cuda, but there is {problem}");
        println!("cargo::warning={problem}: this r4d.so will have no CUDA kernels");
    }
    build_host(&sources);
    fs::write(out.join("cuda_code.rs"), build_cuda(nvcc, &sources, &out))
        .expect("OUT_DIR is writable");
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn list_setting(name: &str) -> Option<Vec<String>> {
    let value = setting(name)?.to_lowercase();
    let words = value.split([',', ' ']).filter(|word| !word.is_empty());
    Some(words.map(String::from).collect())
}

fn required_platforms() -> Vec<String> {
    let names = list_setting("R4D_REQUIRE").unwrap_or_default();
    for name in &names {
        assert!(
            name == "cuda" || name == "host",
            "R4D_REQUIRE names {name:?}; the platforms are cuda and host"
        );
    }
    names
}

fn build_host(sources: &[PathBuf]) {
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .opt_level(3)
        .debug(false)
        .include("kernels")
        .flags(["-xc++", "-ffp-contract=off", "-fno-fast-math"])
        .flags(["-fno-exceptions", "-fno-rtti", "-fvisibility=hidden"])
        .cpp_link_stdlib(None)
        // Entries register themselves, so nothing refers to their object files.
        .link_lib_modifier("+whole-archive")
        .files(sources)
        .file("kernels/platform/host.cpp")
        .compile("r4d_host_kernels");
}

/// Returns the Rust source that describes and embeds the fatbins.
fn build_cuda(nvcc: Option<Nvcc>, sources: &[PathBuf], out: &Path) -> String {
    let (mut statics, mut images) = (String::new(), String::new());
    let (mut toolkit, mut architectures) = (0, Vec::new());
    if let Some(nvcc) = nvcc {
        (toolkit, architectures) = (nvcc.version(), nvcc.architectures());
        let stem = |source: &PathBuf| source.file_stem().expect("a file").display().to_string();
        let fatbin = |source| out.join(stem(source) + ".fatbin");
        sources.par_iter().for_each(|source| nvcc.compile(source, &architectures, &fatbin(source)));
        for (index, source) in sources.iter().enumerate() {
            let (name, path) = (stem(source), fatbin(source));
            let length = fs::metadata(&path).expect("nvcc wrote it").len();
            // In this section, cuobjdump and the profilers find the code.
            writeln!(
                statics,
                "#[unsafe(link_section = \".nv_fatbin\")]
                 static IMAGE_{index}: Aligned<[u8; {length}]> = Aligned(*include_bytes!({path:?}));"
            )
            .unwrap();
            write!(images, "({name:?}, &IMAGE_{index}),").unwrap();
        }
    }
    format!(
        "{statics}
         pub const TOOLKIT: i32 = {toolkit};
         pub const ARCHITECTURES: &[i32] = &{architectures:?};
         pub const PTX_ARCHITECTURE: i32 = {PTX_ARCHITECTURE};
         static IMAGES: &[(&str, &Aligned<[u8]>)] = &[{images}];"
    )
}

struct Nvcc(PathBuf);

impl Nvcc {
    fn find() -> Option<Self> {
        let (named, home) = (setting("NVCC"), setting("CUDA_HOME"));
        if let Some(named) = named {
            return Some(Self(named.into()));
        }
        // The machine's own toolkit suits its driver; the spare is the one that pip fetched.
        let (home, spare) = (home.map(|home| home + "/bin/nvcc"), setting("R4D_SPARE_NVCC"));
        [home.as_deref(), Some("nvcc"), Some("/usr/local/cuda/bin/nvcc"), spare.as_deref()]
            .into_iter()
            .flatten()
            .find_map(|candidate| which::which(candidate).ok())
            .map(Self)
    }

    fn run(&self, configure: impl FnOnce(&mut Command) -> &mut Command) -> String {
        let mut command = Command::new(&self.0);
        let output = configure(&mut command)
            .output()
            .unwrap_or_else(|error| panic!("cannot run {}: {error}", self.0.display()));
        let complaints = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{command:?} failed:\n{complaints}");
        for line in complaints.lines() {
            println!("cargo::warning={line}");
        }
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// In the driver's notation: 12090 for 12.9.
    fn version(&self) -> u32 {
        let text = self.run(|nvcc| nvcc.arg("--version"));
        let parse = || {
            let release = text.split("release ").nth(1)?.split(',').next()?;
            let (major, minor) = release.split_once('.')?;
            Some(major.parse::<u32>().ok()? * 1000 + minor.parse::<u32>().ok()? * 10)
        };
        let version = parse().unwrap_or_else(|| panic!("nvcc --version printed {text:?}"));
        assert!(version >= 12000, "r4d needs nvcc 12 or later, not:\n{text}");
        version
    }

    fn architectures(&self) -> Vec<u32> {
        let known = self.run(|nvcc| nvcc.arg("--list-gpu-code"));
        let knows = |sm: &u32| known.lines().any(|line| line == format!("sm_{sm}"));
        let Some(chosen) = list_setting("R4D_CUDA_ARCHS") else {
            return ARCHITECTURES.into_iter().filter(knows).collect();
        };
        let parse = |word: &String| {
            let number = word.trim_start_matches("sm_").replace('.', "").parse().ok();
            number.filter(|sm| *sm >= 80 && knows(sm)).unwrap_or_else(|| {
                panic!("R4D_CUDA_ARCHS names {word:?}; give numbers from 80 up that nvcc knows")
            })
        };
        chosen.iter().map(parse).collect()
    }

    fn compile(&self, source: &Path, architectures: &[u32], fatbin: &Path) {
        // The source differs only in whether it has Hopper's instructions, so it is parsed twice.
        let base = |sm: u32| if sm < PTX_ARCHITECTURE { 80 } else { PTX_ARCHITECTURE };
        let cubins = architectures
            .iter()
            .map(|&sm| format!("-gencode=arch=compute_{},code=sm_{sm}", base(sm)));
        let ptx = format!("-gencode=arch=compute_{0},code=compute_{0}", PTX_ARCHITECTURE);
        self.run(|nvcc| {
            nvcc.args(["--fatbin", "-std=c++17", "-O3", "--fmad=false", "-Ikernels"])
                .args(["-Xfatbin", "-compress-all"])
                .args(cubins)
                .arg(ptx)
                .arg(source)
                .arg("-o")
                .arg(fatbin)
        });
    }
}
