//! A broadcast's options and its progress callback.

use std::ffi::c_void;
use std::ops::ControlFlow;

use super::arguments::sized;
use crate::comm::{Broadcast, Progress};
use crate::error::Result;

/// How far a broadcast has come. A resumed one counts what it skipped as completed.
#[repr(C)]
pub struct r4d_progress {
    pub struct_size: u64,
    pub completed_elements: u64,
    pub total_elements: u64,
    pub completed_chunks: u64,
    pub total_chunks: u64,
}

/// Zero or null in any field means its default.
#[repr(C)]
pub struct r4d_broadcast_options {
    /// `sizeof(r4d_broadcast_options)`.
    pub struct_size: u64,
    /// A chunk holds as many whole elements as fit in this; by default, in the group's `max_bytes`.
    pub max_chunk_bytes: u64,
    /// Resumes at this chunk boundary.
    pub start_element: u64,
    /// The size of an element, if it is not that of `dtype`.
    pub element_bytes: u64,
    /// Called before the first chunk, and after each has reached every rank. With it the broadcast
    /// blocks, and cannot be captured. A result other than 0 stops every rank with an error. The
    /// communicator survives that, and a mismatch, only if all ranks have a callback.
    pub progress:
        Option<unsafe extern "C" fn(user: *mut c_void, progress: *const r4d_progress) -> i32>,
    pub user: *mut c_void,
}

/// Calls `run` with the Rust form of `options`.
///
/// # Safety
/// `options` is null or valid, and so is its callback.
pub unsafe fn with_options(
    options: *const r4d_broadcast_options,
    root: u32,
    run: impl FnOnce(Broadcast) -> Result<()>,
) -> Result<()> {
    if options.is_null() {
        return run(Broadcast { root, ..Broadcast::default() });
    }
    // SAFETY: the caller vouches for the struct.
    let given = unsafe { sized("options", options) }?;
    let mut report = given.progress.map(|callback| {
        move |now: Progress| {
            let now = r4d_progress {
                struct_size: size_of::<r4d_progress>() as u64,
                completed_elements: now.completed_elements,
                total_elements: now.total_elements,
                completed_chunks: now.completed_chunks,
                total_chunks: now.total_chunks,
            };
            // SAFETY: the caller vouches for the callback, and `now` outlives the call.
            match unsafe { callback(given.user, &now) } {
                0 => ControlFlow::Continue(()),
                _ => ControlFlow::Break(()),
            }
        }
    });
    run(Broadcast {
        root,
        max_chunk_bytes: Some(given.max_chunk_bytes).filter(|&bytes| bytes != 0),
        start_element: given.start_element,
        element_bytes: Some(given.element_bytes).filter(|&bytes| bytes != 0),
        progress: report.as_mut().map(|report| report as _),
    })
}
