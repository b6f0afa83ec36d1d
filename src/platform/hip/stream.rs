//! A stream of r4d's own.

use std::ptr;

use super::api::{self, Opaque};
use super::runtime::{call, enter};
use crate::error::Result;
use crate::platform::stream::{SideStream, Stream};

pub struct Side {
    device: i32,
    stream: Stream,
}

fn wait_for(device: i32, stream: Stream) -> Result<()> {
    let _entered = enter(device)?;
    // SAFETY: the stream is ours.
    unsafe { call!(hipStreamSynchronize(stream.0 as Opaque)) }
}

impl Side {
    pub fn new(device: i32) -> Result<Self> {
        let (_entered, mut raw) = (enter(device)?, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { call!(hipStreamCreateWithFlags(&mut raw, api::hipStreamNonBlocking)) }?;
        Ok(Self { device, stream: Stream(raw as u64) })
    }

    /// It waits first, since a copy that waits inside the runtime may hold up other threads.
    fn run(&self, enqueue: impl FnOnce(Opaque) -> Result<()>) -> Result<()> {
        let _entered = enter(self.device)?;
        wait_for(self.device, self.stream)?;
        enqueue(self.stream.0 as Opaque)?;
        wait_for(self.device, self.stream)
    }

    /// # Safety
    /// Both ranges are valid until it returns, by when the copy has ended.
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, kind: u32) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        self.run(|raw| unsafe { call!(hipMemcpyAsync(to as _, from as _, bytes, kind, raw)) })
    }
}

impl SideStream for Side {
    fn stream(&self) -> Stream {
        self.stream
    }

    fn drain(&self) -> Result<()> {
        wait_for(self.device, self.stream)
    }

    unsafe fn zero(&self, address: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.run(|raw| unsafe { call!(hipMemsetAsync(address as _, 0, bytes as usize, raw)) })
    }

    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the one range, and the other is borrowed.
        unsafe {
            self.copy(address, bytes.as_ptr() as u64, bytes.len(), api::hipMemcpyHostToDevice)
        }
    }

    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let to = bytes.as_mut_ptr() as u64;
        // SAFETY: the caller vouches for the source, and the target is `bytes`.
        unsafe { self.copy(to, address, bytes.len(), api::hipMemcpyDeviceToHost) }
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        // SAFETY: the stream is ours.
        let _ = unsafe { call!(hipStreamDestroy(self.stream.0 as Opaque)) };
    }
}
