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

/// A struct that opens with its size as a `u64`, so that releases can add fields at its end.
///
/// # Safety
/// Zero is a valid value of every field, and means the default of each that was added later.
pub unsafe trait Growing: Sized {
    /// Its size in the release that introduced it. Programs built on that release pass no more.
    const FIRST_SIZE: u64;
}

/// The size that the caller's struct has.
unsafe fn size_given<T: Growing>(name: &str, pointer: *const T) -> Result<usize> {
    ensure!(!pointer.is_null(), InvalidArgument, "{name} is null");
    // SAFETY: see the module; only the size is read before it is known.
    let size = unsafe { pointer.cast::<u64>().read() };
    ensure!(
        (T::FIRST_SIZE..=4096).contains(&size) && size.is_multiple_of(8),
        InvalidArgument,
        "the struct_size of {name} is {size}; set it to sizeof the struct, {} in this release",
        size_of::<T>()
    );
    Ok(size as usize)
}

/// A copy of the caller's struct. The fields that an older caller lacks are zero. A newer caller's
/// extra fields must be zero, since ignoring one that is set could give a wrong result.
#[inline(always)]
pub unsafe fn sized<T: Growing>(name: &str, pointer: *const T) -> Result<T> {
    // SAFETY: see the module; the struct has as many bytes as it says.
    unsafe {
        match !pointer.is_null() && pointer.cast::<u64>().read() == size_of::<T>() as u64 {
            true => Ok(pointer.read()),
            false => resized(name, pointer),
        }
    }
}

#[cold]
unsafe fn resized<T: Growing>(name: &str, pointer: *const T) -> Result<T> {
    // SAFETY: see the module; the struct has as many bytes as it says.
    let given = unsafe {
        let size = size_given(name, pointer)?;
        std::slice::from_raw_parts(pointer.cast::<u8>(), size)
    };
    let (known, newer) = given.split_at(given.len().min(size_of::<T>()));
    ensure!(
        newer.iter().all(|&byte| byte == 0),
        Unsupported,
        "{name} sets a field after its first {} bytes, which r4d {} does not know; update r4d",
        known.len(),
        crate::VERSION
    );
    let mut copy = MaybeUninit::<T>::zeroed();
    // SAFETY: the bytes fit, and `Growing` vouches for the zeros after them.
    unsafe {
        copy.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len());
        Ok(copy.assume_init())
    }
}

/// Writes as much of `value` as the caller's struct holds, and zeroes the fields that we do not know.
/// Its `struct_size` stays as it was.
pub unsafe fn fill<T: Growing>(name: &str, pointer: *mut T, value: &T) -> Result<()> {
    // SAFETY: see the module; the struct has as many bytes as it says, and both have at least 8.
    unsafe {
        let (size, fields) = (size_given(name, pointer)?, pointer.cast::<u8>().add(8));
        fields.write_bytes(0, size - 8);
        let known = size.min(size_of::<T>());
        fields.copy_from_nonoverlapping(std::ptr::from_ref(value).cast::<u8>().add(8), known - 8);
    }
    Ok(())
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

#[cfg(test)]
mod tests {
    use super::*;

    /// A struct to which a release has added a field.
    #[repr(C)]
    #[derive(Debug, PartialEq)]
    struct Grown {
        struct_size: u64,
        first: u64,
        added: u64,
    }

    // SAFETY: its fields are numbers.
    unsafe impl Growing for Grown {
        const FIRST_SIZE: u64 = 16;
    }

    #[test]
    fn a_struct_from_before_a_field_was_added_is_read_and_filled_to_its_own_end() {
        const BEYOND: u64 = 0xfefe;
        let mut older = [16, 7, BEYOND];
        // SAFETY: the array is longer than the size that it gives.
        unsafe {
            let read = sized("it", older.as_ptr().cast::<Grown>()).unwrap();
            assert_eq!(read, Grown { struct_size: 16, first: 7, added: 0 });
            fill("it", older.as_mut_ptr().cast(), &Grown { struct_size: 0, first: 8, added: 9 })
                .unwrap();
        }
        assert_eq!(older, [16, 8, BEYOND]);
    }
}
