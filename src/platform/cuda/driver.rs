//! Fallible calls into the CUDA driver.
//!
//! cudarc supplies the signatures. Its own wrappers panic on a missing symbol,
//! and return an enum that a newer driver's codes would not fit, so calls go through [`call!`].

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use cudarc::driver::sys::{self, CUresult};
use libloading::Library;
use once_cell::sync::Lazy;

use crate::error::{Error, Result, ensure, error};
use crate::platform::kind::NO_GPU;

/// A `CUresult`, known to us or not.
pub type Code = c_int;

/// `call!(cuName(arguments))` gives a `Result<()>`, and `call!(code cuName(arguments))` the [`Code`]
/// inside one. It needs an `unsafe` block.
macro_rules! call {
    (@any $argument:expr) => { _ };
    (code $name:ident($($argument:expr),* $(,)?)) => {{
        static ADDRESS: once_cell::sync::OnceCell<usize> = once_cell::sync::OnceCell::new();
        let declared: unsafe fn($($crate::platform::cuda::driver::call!(@any $argument)),*) -> _ =
            cudarc::driver::sys::$name;
        ADDRESS
            .get_or_try_init(|| $crate::platform::cuda::driver::resolve(stringify!($name)))
            .map(|address| {
                $crate::platform::cuda::driver::Declared::at(declared, *address)($($argument),*)
            })
    }};
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::platform::cuda::driver::call!(code $name($($argument),*))
            .and_then(|code| $crate::platform::cuda::driver::check(stringify!($name), code))
    };
}
pub(super) use call;

/// One of cudarc's wrappers, as the source of a driver function's argument types.
pub trait Declared {
    type Raw;

    /// # Safety
    /// `address` is that of the driver function which `self` wraps.
    unsafe fn at(self, address: usize) -> Self::Raw;
}

macro_rules! declared {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Declared for unsafe fn($first, $($rest),*) -> CUresult {
            type Raw = unsafe extern "C" fn($first, $($rest),*) -> Code;

            unsafe fn at(self, address: usize) -> Self::Raw {
                // SAFETY: the caller vouches for the address, and a C enum is returned as an int.
                unsafe { std::mem::transmute::<usize, Self::Raw>(address) }
            }
        }
        declared!($($rest)*);
    };
}
declared!(A B C D E F);

impl Declared for unsafe fn() -> CUresult {
    type Raw = unsafe extern "C" fn() -> Code;

    unsafe fn at(self, address: usize) -> Self::Raw {
        // SAFETY: the caller vouches for the address, and a C enum is returned as an int.
        unsafe { std::mem::transmute::<usize, Self::Raw>(address) }
    }
}

pub fn resolve(name: &str) -> Result<usize> {
    // A toolkit's stub is called `libcuda.so`, and may be on the loader's path.
    // SAFETY: loading NVIDIA's driver runs only its own initialisers.
    static DRIVER: Lazy<Option<Library>> =
        Lazy::new(|| unsafe { Library::new("libcuda.so.1") }.ok());
    let driver = DRIVER.as_ref();
    let driver = driver.ok_or_else(|| {
        error!(Unsupported, "there is no NVIDIA driver: libcuda.so.1 does not load")
    })?;
    // SAFETY: the address is not used here.
    let symbol = unsafe { driver.get::<*const ()>(name.as_bytes()) };
    symbol
        .map(|address| *address as usize)
        .map_err(|_| error!(Unsupported, "the NVIDIA driver is too old: it lacks {name}"))
}

#[inline]
pub fn check(name: &str, code: Code) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(failure(name, code)) }
}

#[cold]
fn failure(name: &str, code: Code) -> Error {
    let mut text: *const c_char = ptr::null();
    if let Ok(address) = resolve("cuGetErrorString") {
        type Describe = unsafe extern "C" fn(Code, *mut *const c_char) -> Code;
        // SAFETY: this is its signature, with integers for the enum.
        unsafe { std::mem::transmute::<usize, Describe>(address)(code, &mut text) };
    }
    // SAFETY: the driver gives a static string, or leaves null.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    let message = format!("{name} failed: {} (CUDA error {code})", text.unwrap_or_default());
    match code == CUresult::CUDA_ERROR_OUT_OF_MEMORY as Code {
        true => error!(OutOfMemory, "{message}"),
        false => error!(System, "{message}"),
    }
}

/// Starts the driver, and gives its version: 12090 for 12.9.
pub fn start() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the one pointer is to a local.
    unsafe { call!(cuInit(0)).and_then(|()| call!(cuDriverGetVersion(&mut version))) }
        .map_err(|cause| error!(Unsupported, "{NO_GPU}{cause}"))?;
    Ok(version)
}

pub fn device_count() -> Result<i32> {
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuDeviceGetCount(&mut count)) }?;
    Ok(count)
}

pub fn device(ordinal: i64) -> Result<sys::CUdevice> {
    let count = device_count()?;
    ensure!(
        (0..count.into()).contains(&ordinal),
        InvalidArgument,
        "there is no device {ordinal}: this process sees {count}"
    );
    let mut device = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuDeviceGet(&mut device, ordinal as i32)) }?;
    Ok(device)
}

pub fn attribute(device: sys::CUdevice, which: sys::CUdevice_attribute) -> Result<i32> {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuDeviceGetAttribute(&mut value, which, device)) }?;
    Ok(value)
}
