//! A stream of r4d's own.

use std::ptr;

use cudarc::driver::sys::{CUstream, CUstream_flags};

use super::context::Context;
use super::driver::call;
use crate::error::Result;
use crate::platform::stream::{SideStream, Stream};

pub struct Side {
    context: Context,
    stream: Stream,
}

impl Side {
    pub fn new(context: Context) -> Result<Self> {
        let _entered = context.enter()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuStreamCreate(&mut raw, CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Self { context, stream: Stream(raw as u64) })
    }

    fn run(&self, enqueue: impl FnOnce(CUstream) -> Result<()>) -> Result<()> {
        let _entered = self.context.enter()?;
        let raw = self.stream.0 as CUstream;
        // SAFETY: the stream is ours.
        let wait = || unsafe { call!(cuStreamSynchronize(raw)) };
        // A copy that waits inside the driver holds up other threads' launches, and so would starve
        // a kernel that is waiting for one of those.
        wait().and_then(|()| enqueue(raw)).and_then(|()| wait())
    }
}

impl SideStream for Side {
    fn stream(&self) -> Stream {
        self.stream
    }

    fn drain(&self) -> Result<()> {
        self.run(|_| Ok(()))
    }

    unsafe fn zero(&self, address: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.run(|raw| unsafe { call!(cuMemsetD8Async(address, 0, bytes as usize, raw)) })
    }

    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let (from, length) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the caller vouches for the range, and the copy ends before the borrow does.
        self.run(|raw| unsafe { call!(cuMemcpyHtoDAsync_v2(address, from, length, raw)) })
    }

    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let (to, length) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: the caller vouches for the range, and the copy ends before the borrow does.
        self.run(|raw| unsafe { call!(cuMemcpyDtoHAsync_v2(to, address, length, raw)) })
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the stream is ours.
            let _ = unsafe { call!(cuStreamDestroy_v2(self.stream.0 as CUstream)) };
        }
    }
}
