//! Events, and what a stream is doing with the work that it is given.
//!
//! Graphs get no event node here. HIP can take a leaf that was added during a capture for a stream
//! that was never joined, and no card has shown which releases do.

use std::ptr;

use super::api::{self, Opaque};
use super::runtime::{self, call, enter};
use crate::error::Result;
use crate::platform::stream::{Event, Stream, StreamState};

/// `hipStreamPerThread`, which means another stream on each thread.
const PER_THREAD: Stream = Stream(2);

#[inline]
pub fn stream_state(device: i32, stream: Stream) -> Result<StreamState> {
    let (_entered, mut status, mut capture) = (enter(device)?, 0, 0);
    // SAFETY: the application vouches for its stream, and the pointers are to locals.
    unsafe { call!(hipStreamGetCaptureInfo(stream.0 as Opaque, &mut status, &mut capture)) }?;
    Ok(match status {
        // Destroying a HIP stream waits for its work, so a reused handle hides no earlier call.
        api::hipStreamCaptureStatusNone => {
            StreamState::Running { id: (stream != PER_THREAD).then_some(stream.0) }
        }
        _ => StreamState::Capturing { capture },
    })
}

pub struct HipEvent {
    device: i32,
    raw: usize,
}

impl HipEvent {
    pub fn new(device: i32) -> Result<Self> {
        let (_entered, mut raw) = (enter(device)?, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { call!(hipEventCreateWithFlags(&mut raw, api::hipEventDisableTiming)) }?;
        Ok(Self { device, raw: raw as usize })
    }
}

impl Event for HipEvent {
    fn record(&self, stream: Stream) -> Result<()> {
        let _entered = enter(self.device)?;
        // SAFETY: the event is ours, and the application vouches for its stream.
        unsafe { call!(hipEventRecord(self.raw as Opaque, stream.0 as Opaque)) }
    }

    fn make_wait(&self, stream: Stream) -> Result<()> {
        let _entered = enter(self.device)?;
        // SAFETY: the event is ours, and the application vouches for its stream.
        unsafe { call!(hipStreamWaitEvent(stream.0 as Opaque, self.raw as Opaque, 0)) }
    }

    fn is_done(&self) -> Result<bool> {
        let (runtime, mut mode) = (runtime::get()?, api::hipStreamCaptureModeRelaxed);
        // SAFETY: the event is ours, and the pointer is to a local.
        let code = unsafe {
            call!(hipThreadExchangeStreamCaptureMode(&mut mode))?;
            let code = (runtime.api.hipEventQuery)(self.raw as Opaque);
            call!(hipThreadExchangeStreamCaptureMode(&mut mode))?;
            code
        };
        runtime.check("hipEventQuery", code, api::hipErrorNotReady).map(|()| code == 0)
    }
}

impl Drop for HipEvent {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        let _ = unsafe { call!(hipEventDestroy(self.raw as Opaque)) };
    }
}
