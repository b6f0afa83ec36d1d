//! Facts about this library and this machine.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};

use super::arguments::{c_string, out, text};
use super::status::{guard, r4d_status};
use crate::error::{Result, ensure, error};
use crate::{identity, platform, settings};

/// The ABI that this header describes. A library serves every ABI up to its own.
pub const R4D_ABI_VERSION: u32 = 3;
/// Flags take this many `int32_t` for each peer, and `seq` this many in all.
pub const R4D_AR_MAX_BLOCKS: i64 = 512;
/// Values in a group of the compressed all-reduce.
pub const R4D_AR_WHT6_GROUP: i64 = 64;
/// Bits in a code of the compressed all-reduce.
pub const R4D_AR_WHT6_BITS: i64 = 6;

const _: () = assert!(R4D_AR_WHT6_GROUP as u64 == crate::ops::WHT6_GROUP);
const _: () = assert!(R4D_ABI_VERSION == crate::ABI_VERSION);
const _: () = assert!(R4D_AR_MAX_BLOCKS as u64 == crate::bare::AR_MAX_BLOCKS);

/// The loaded library's `R4D_ABI_VERSION`. Touches no driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_abi_version(version: *mut i64) -> r4d_status {
    guard(|| {
        // SAFETY: the header's contract.
        unsafe { out("version", version) }?.write(R4D_ABI_VERSION.into());
        Ok(())
    })
}

/// The release, such as "0.1.0". The string is static.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_version(version: *mut *const c_char) -> r4d_status {
    guard(|| {
        // SAFETY: the header's contract.
        unsafe { out("version", version) }?
            .write(concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast());
        Ok(())
    })
}

/// The file from which this library was loaded. The string lasts while it is loaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_library_path(path: *mut *const c_char) -> r4d_status {
    static HERE: &CStr = c"r4d";
    guard(|| {
        // SAFETY: the header's contract; `Dl_info` is plain data, which `dladdr` fills.
        unsafe {
            let (path, mut info) = (out("path", path)?, std::mem::zeroed::<libc::Dl_info>());
            let found = libc::dladdr(HERE.as_ptr().cast::<c_void>(), &mut info) != 0;
            ensure!(found, System, "the dynamic loader does not know this library");
            path.write(info.dli_fname);
        }
        Ok(())
    })
}

/// The value of "AR_MAX_BLOCKS", "AR_WHT6_GROUP" or "AR_WHT6_BITS", for applications without this header.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_constant(name: *const c_char, value: *mut i64) -> r4d_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (name, value) = unsafe { (text("name", name)?, out("value", value)?) };
        value.write(match name.trim().to_uppercase().trim_start_matches("R4D_") {
            "AR_MAX_BLOCKS" => R4D_AR_MAX_BLOCKS,
            "AR_WHT6_GROUP" => R4D_AR_WHT6_GROUP,
            "AR_WHT6_BITS" => R4D_AR_WHT6_BITS,
            _ => return Err(error!(Unsupported, "this release has no constant {name:?}")),
        });
        Ok(())
    })
}

/// # Safety
/// `place` is null or writable.
unsafe fn lend_text(name: &str, place: *mut *const c_char, text: &str) -> Result<()> {
    thread_local!(static LENT: RefCell<CString> = RefCell::default());
    // SAFETY: the caller vouches for it.
    let place = unsafe { out(name, place) }?;
    LENT.set(c_string(text));
    place.write(LENT.with_borrow(|lent| lent.as_ptr()));
    Ok(())
}

/// A text that is equal for processes which can share a communicator, so that an application can group its
/// ranks by machine. Touches no driver. It lasts until this thread next calls this function or
/// `r4d_survey`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_machine_id(id: *mut *const c_char) -> r4d_status {
    // SAFETY: the header's contract.
    guard(|| unsafe { lend_text("id", id, &identity::this_machine()?) })
}

/// For bug reports, a JSON object with a member for each platform: what was compiled in, the driver,
/// the devices and their links. It starts the driver but creates no context. The text lasts like that
/// of `r4d_machine_id`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_survey(json: *mut *const c_char) -> r4d_status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        lend_text("json", json, &platform::survey(settings::gpu_platform().ok()).to_string())
    })
}
