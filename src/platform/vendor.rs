//! Whose GPUs this process means, where `R4D_PLATFORM` does not say.

use once_cell::sync::OnceCell;

use super::loaded::libraries_named;
use super::{Platform, cuda, hip};
use crate::error::{Result, error};

/// The vendor whose library the host has loaded; of both or neither, NVIDIA first. Once that has
/// found a GPU the answer stands, since looking loads libraries too.
pub fn detect() -> Result<Platform> {
    static FOUND: OnceCell<Platform> = OnceCell::new();
    let look = || {
        let nvidia = || cuda::start().map(|_| Platform::Cuda);
        let amd = || hip::start().map(|_| Platform::Hip);
        // The first matches CUDA's runtime as well as its driver.
        match ["libcuda", hip::LIBRARY].map(|name| !libraries_named(name).is_empty()) {
            [true, false] => nvidia(),
            [false, true] => amd(),
            _ => nvidia().or_else(|first| {
                amd().map_err(|second| {
                    error!(Unsupported, "{first}; {}", second.to_string().replace(NO_GPU, ""))
                })
            }),
        }
    };
    FOUND.get_or_try_init(look).copied()
}

/// Begins the reason why a platform has nothing to run on.
pub const NO_GPU: &str = "no usable GPU: ";
