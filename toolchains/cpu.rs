//! The kernels for the CPU, from the C++ compiler.

use super::sources::Source;

pub fn build(sources: &[Source]) {
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .opt_level(3)
        .debug(false)
        .include("kernels")
        .flags(["-xc++", "-ffp-contract=off", "-fno-fast-math"])
        // Kernels run with exceptions masked. Knowing so changes no value, and lets sums vectorise.
        .flag("-fno-trapping-math")
        // GCC would fuse two passes of a sum into one that it cannot vectorise.
        .flag_if_supported("-fno-loop-unroll-and-jam")
        // It would also unroll each loop over the ranks 16 times.
        .flag_if_supported("-fno-peel-loops")
        .flags(["-fno-exceptions", "-fno-rtti", "-fvisibility=hidden"])
        .cpp_link_stdlib(None)
        // Entries register themselves, so nothing refers to their object files.
        .link_lib_modifier("+whole-archive")
        .files(sources.iter().map(|source| &source.path))
        .file("kernels/platform/cpu.cpp")
        .compile("r4d_cpu_kernels");
}
