//! The embedded fatbins, and which GPUs can run them.

use cudarc::driver::sys::CUdevice;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
};

use super::driver;
use crate::error::{Result, ensure, error};

include!(concat!(env!("OUT_DIR"), "/cuda_code.rs"));

/// "12.9" for 12090.
pub fn version_name(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

pub fn compute_capability(device: CUdevice) -> Result<i32> {
    Ok(driver::attribute(device, MAJOR)? * 10 + driver::attribute(device, MINOR)?)
}

pub fn image(file: &str) -> Result<&'static [u8]> {
    let found = IMAGES.iter().find(|(name, _)| *name == file);
    found.map(|(_, image)| &image.0).ok_or_else(|| error!(System, "no CUDA code for {file}"))
}

/// Whether the code that `device` runs has the instructions; see `kernels/platform/cuda.h`.
pub fn has_multimem(device: CUdevice) -> Result<bool> {
    Ok(TOOLKIT >= 12020 && driver::attribute(device, MAJOR)? >= 9)
}

/// Says why `device` cannot run this build under a driver of this version, if it cannot.
pub fn runs_on(device: CUdevice, driver: i32) -> Result<()> {
    fits(TOOLKIT, ARCHITECTURES, compute_capability(device)?, driver)
}

fn fits(toolkit: i32, built: &[i32], sm: i32, driver: i32) -> Result<()> {
    ensure!(toolkit > 0, Unsupported, "this r4d.so was built without nvcc: it has no CUDA kernels");
    let has_binary = built.iter().any(|&code| code / 10 == sm / 10 && code <= sm);
    ensure!(
        has_binary || sm >= PTX_ARCHITECTURE,
        Unsupported,
        "this r4d.so has no code for sm_{sm}; it was built for {built:?}"
    );
    // Binaries load under any driver of their major version, but PTX needs the minor one too.
    let needed = if has_binary { toolkit / 1000 * 1000 } else { toolkit };
    ensure!(
        driver >= needed,
        Unsupported,
        "this r4d.so was built with CUDA {}, but the driver supports only {}; update the driver, \
         or build with an older nvcc",
        version_name(toolkit),
        version_name(driver)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::fits;

    #[test]
    fn a_card_needs_code_and_a_driver_that_reads_it() {
        let why = |toolkit, sm, driver| {
            fits(toolkit, &[80, 86, 90], sm, driver).map_err(|e| e.to_string())
        };
        assert_eq!(why(13000, 87, 13000), Ok(()));
        assert_eq!(why(13020, 90, 13000), Ok(()));
        assert_eq!(why(12090, 90, 12040), Ok(()));
        assert_eq!(why(12090, 120, 13000), Ok(()));
        assert!(why(13000, 75, 13000).unwrap_err().contains("no code for sm_75"));
        assert!(why(13000, 90, 12090).unwrap_err().contains("supports only 12.9"));
        assert!(why(13020, 120, 13000).unwrap_err().contains("built with CUDA 13.2"));
        assert!(why(0, 90, 13000).unwrap_err().contains("without nvcc"));
    }
}
