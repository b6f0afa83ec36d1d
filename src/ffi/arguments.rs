//! Pointers from C, checked for null before they become references.
//!
//! # Safety
//! A pointer that is not null is valid for its type and length, for as long as the result is used.

use std::borrow::Cow;
use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;

use crate::error::{Result, ensure, error};

pub unsafe fn out<'a, T>(name: &str, pointer: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: see the module.
    let place = unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() };
    place.ok_or_else(|| error!(InvalidArgument, "{name} is null"))
}

pub unsafe fn text<'a>(name: &str, pointer: *const c_char) -> Result<Cow<'a, str>> {
    ensure!(!pointer.is_null(), InvalidArgument, "{name} is null");
    // SAFETY: see the module.
    Ok(unsafe { CStr::from_ptr(pointer) }.to_string_lossy())
}

pub unsafe fn slice<'a, T>(
    name: &str,
    pointer: *const T,
    length: u64,
    most: u64,
) -> Result<&'a [T]> {
    ensure!(length <= most, InvalidArgument, "{name} has length {length}; the limit is {most}");
    if length == 0 {
        return Ok(&[]);
    }
    ensure!(!pointer.is_null(), InvalidArgument, "{name} is null");
    // SAFETY: see the module.
    Ok(unsafe { std::slice::from_raw_parts(pointer, length as usize) })
}

/// A struct that opens with its size as a `u64`. A newer host's may be longer than ours.
pub unsafe fn sized<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    ensure!(!pointer.is_null(), InvalidArgument, "{name} is null");
    // SAFETY: see the module; only the size is read before it is known.
    let (size, ours) = (unsafe { pointer.cast::<u64>().read() }, size_of::<T>() as u64);
    ensure!(
        (ours..=4096).contains(&size) && size.is_multiple_of(8),
        InvalidArgument,
        "the struct_size of {name} is {size}; set it to sizeof the struct, {ours} in this release"
    );
    // SAFETY: it is at least as long as ours.
    Ok(unsafe { &*pointer })
}

pub fn unsigned(name: &str, number: i64) -> Result<u64> {
    number.try_into().map_err(|_| error!(InvalidArgument, "{name} is {number}, below zero"))
}

pub fn narrow(name: &str, number: i64) -> Result<u32> {
    number
        .try_into()
        .map_err(|_| error!(InvalidArgument, "{name} is {number}, which is out of range"))
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("no NUL is left")
}
