//! The kernel files, as `build.rs` found them in `kernels/*/*.cu`.
//!
//! Each file has a static here, such as `ALLREDUCE_LAMPORT`, and its spec in `src/ops/` refers to
//! that. So a spec without a file does not compile.

use std::ffi::CStr;

#[derive(Debug)]
pub struct Source {
    /// Its index in `ALL`. Ranks run the same build, so they number the kernels alike.
    pub number: u8,
    /// The file's stem, which is also the kernel's name.
    pub c_name: &'static CStr,
    pub name: &'static str,
    /// The symbols that it exports. `kernels/core/instances.h` explains their names.
    pub instances: &'static [&'static str],
}

include!(concat!(env!("OUT_DIR"), "/sources.rs"));
