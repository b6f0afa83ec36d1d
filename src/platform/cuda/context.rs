//! Working in a context of the application's, and leaving the thread as we found it.

use std::ptr;

use cudarc::driver::sys::{CUcontext, CUdevice, CUstreamCaptureMode};

use super::driver::call;
use crate::error::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Context(usize);

/// Restores the thread's context and capture mode on drop.
pub struct Entered {
    pushed: bool,
    capture_mode: Option<CUstreamCaptureMode>,
}

impl Context {
    pub fn current() -> Result<Option<Self>> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuCtxGetCurrent(&mut raw)) }?;
        Ok((!raw.is_null()).then_some(Self(raw as usize)))
    }

    /// The context that the CUDA runtime uses. We hold it until the process ends.
    pub fn primary(device: CUdevice) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut raw, device)) }?;
        Ok(Self(raw as usize))
    }

    pub fn raw(self) -> CUcontext {
        self.0 as CUcontext
    }

    /// Unlike its address, this is never used for another context.
    pub fn id(self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the context came from the driver, and the pointer is to a local.
        unsafe { call!(cuCtxGetId(self.raw(), &mut id)) }?;
        Ok(id)
    }

    /// For r4d's own work, which has nothing to do with any graph that the application is capturing.
    /// Outside the relaxed mode, allocating, freeing or waiting would make such a capture fail.
    pub fn enter(self) -> Result<Entered> {
        let mut entered = self.enter_to_enqueue()?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        entered.capture_mode = Some(mode);
        Ok(entered)
    }

    /// For work on the application's stream.
    #[inline]
    pub fn enter_to_enqueue(self) -> Result<Entered> {
        let pushed = Self::current()? != Some(self);
        if pushed {
            // SAFETY: the context came from the driver.
            unsafe { call!(cuCtxPushCurrent_v2(self.raw())) }?;
        }
        Ok(Entered { pushed, capture_mode: None })
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = &mut self.capture_mode {
            // SAFETY: the pointer is to a field.
            let _ = unsafe { call!(cuThreadExchangeStreamCaptureMode(mode)) };
        }
        if self.pushed {
            // SAFETY: it pops what `enter` pushed; the pointer is to a temporary.
            let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
        }
    }
}
