//! Proves the link to a peer's buffer, as a rank opens it. Some systems claim P2P access, and then
//! lose the writes.
//!
//! The owner takes no part. It has left a mark behind the buffer, and the opener
//! must find that there. The opener then writes a word, and must read it back over the link.

use std::time::Duration;

use super::handle::Handle;
use super::{PROBE_BYTES, probe_offset, wording};
use crate::error::{Error, Result, ensure};
use crate::launch::{LINK_REMEDY, Program, Status, Words};
use crate::platform::Device;

/// # Safety
/// `address` is the start of a new allocation of this device, which `handle` describes.
pub unsafe fn leave_mark(device: &dyn Device, address: u64, handle: &Handle) -> Result<()> {
    let mark = handle.mark().to_ne_bytes();
    // SAFETY: the allocation has `PROBE_BYTES` at that offset.
    unsafe { device.side_stream()?.write(address + probe_offset(handle.bytes), &mark) }
}

/// # Safety
/// `address` is a mapping of the whole allocation that `handle` describes.
pub unsafe fn check_link(program: &Program, address: u64, handle: &Handle) -> Result<()> {
    let (device, mark) = (program.device(), handle.mark());
    let side = device.side_stream()?;
    let (status, words) =
        (Status::new(device, &*side, Duration::ZERO, wording(2))?, Words { program, side: &*side });
    // All openers write the same word, so two that pick one place do each other no harm.
    let slot = 1 + u64::from(crc32fast::hash(&device.uuid()?)) % (PROBE_BYTES / 8 - 1);
    let first = address + probe_offset(handle.bytes);
    // SAFETY: both words lie among the `PROBE_BYTES` at `first`.
    let found = unsafe {
        words.write(first + 8 * slot, !mark).map_err(Error::into_unsupported)?;
        [words.read(first, &status)?, words.read(first + 8 * slot, &status)?]
    };
    ensure!(found[0] == mark, Unsupported, "this GPU misreads the peer's memory; {LINK_REMEDY}");
    ensure!(
        found[1] == !mark,
        Unsupported,
        "this GPU's writes to the peer are lost; {LINK_REMEDY}"
    );
    Ok(())
}
