//! Finds the platforms and devices that this process can use.

use once_cell::sync::OnceCell;

use super::device::Device;
use super::kind::{NO_GPU, Platform};
use super::loaded::libraries_named;
use super::{cpu, cuda, hip};
use crate::error::{Result, error};

impl Platform {
    /// Why kernels cannot run here, if they cannot. It starts the driver but creates no context.
    pub fn usable(self) -> Result<()> {
        match self {
            Self::Cpu => Ok(()),
            Self::Cuda => cuda::usable(),
            Self::Hip => hip::usable(),
        }
    }

    /// The device that the calling thread has chosen.
    pub fn current_device(self) -> Result<&'static dyn Device> {
        self.device(None)
    }

    /// The device with this ordinal, or else the current one.
    pub fn device(self, ordinal: Option<i64>) -> Result<&'static dyn Device> {
        match self {
            Self::Cpu => Ok(&cpu::Cpu),
            Self::Cuda => Ok(cuda::Gpu::find(ordinal)?),
            Self::Hip => Ok(hip::Gpu::find(ordinal)?),
        }
    }
}

/// The platform whose library the application has loaded. If it has loaded both or neither, NVIDIA's
/// is tried first. Once a GPU has been found the answer stands, since looking loads libraries too.
pub fn detect_gpus() -> Result<Platform> {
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

/// What was compiled in, what this machine has, and which platform is `chosen` for GPUs. It creates
/// no context.
pub fn survey(chosen: Option<Platform>) -> serde_json::Value {
    let mut all = serde_json::json!({
        "cuda": cuda::survey(), "hip": hip::survey(), "host": { "usable": true }
    });
    for platform in [Platform::Cuda, Platform::Hip] {
        all[platform.to_string()]["chosen"] = (chosen == Some(platform)).into();
    }
    all
}
