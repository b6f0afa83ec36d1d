//! The collectives of a communicator.

use std::ffi::c_void;
use std::ops::ControlFlow;

use super::arguments::{narrow, sized};
use super::comm::{COMMUNICATORS, r4d_comm};
use super::status::{guard, r4d_status};
use crate::algorithm::Op;
use crate::comm::{Broadcast, Progress, Request};
use crate::platform::Stream;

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

/// The arguments that all but broadcast have: `inp`, `out`, `numel`, `dtype` and `reduce`.
pub type Message = (*const c_void, *mut c_void, u64, i64, i64);

/// # Safety
/// The header's contract.
pub unsafe fn run(
    comm: *mut r4d_comm,
    op: Op,
    kernel: Option<&str>,
    message: Message,
    stream: *mut c_void,
) -> r4d_status {
    let (inp, out, numel, dtype, reduce) = message;
    guard(|| {
        let (dtype, reduce) = (dtype.try_into()?, reduce.try_into()?);
        let request =
            Request { op, input: inp as u64, output: out as u64, numel, dtype, reduce, kernel };
        // SAFETY: the caller vouches for the arrays and the order of calls.
        unsafe { COMMUNICATORS.get(comm)?.enqueue(&request, Stream(stream as u64)) }
    })
}

/// `out` becomes the reduction of every rank's `numel` elements at `inp`, with the same bits on all.
///
/// This holds for every collective: all ranks call together, with the same `numel`, `dtype` (an
/// `R4D_DTYPE_` number) and `reduce` (an `R4D_REDUCE_` number). The arrays are aligned to their
/// elements, and in place or apart. On a GPU the call only enqueues on `stream`, so it can be captured
/// in a graph, and a failure shows at `r4d_comm_check` or the next call. A rank whose call was refused
/// must repeat it or abort.
///
/// A communicator's calls run in the order in which they were made, whatever their streams, and so do
/// those of one capture. The application orders a graph's replays with the communicator's other work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_all_reduce(
    comm: *mut r4d_comm,
    inp: *const c_void,
    out: *mut c_void,
    numel: u64,
    dtype: i64,
    reduce: i64,
    stream: *mut c_void,
) -> r4d_status {
    // SAFETY: the header's contract.
    unsafe { run(comm, Op::Allreduce, None, (inp, out, numel, dtype, reduce), stream) }
}

/// Rank r's `out` becomes shard r of the reduction. `numel` counts all of `inp`, and is a multiple of
/// the rank count. In place, `out` is this rank's shard of `inp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_reduce_scatter(
    comm: *mut r4d_comm,
    inp: *const c_void,
    out: *mut c_void,
    numel: u64,
    dtype: i64,
    reduce: i64,
    stream: *mut c_void,
) -> r4d_status {
    // SAFETY: the header's contract.
    unsafe { run(comm, Op::ReduceScatter, None, (inp, out, numel, dtype, reduce), stream) }
}

/// `out` becomes every rank's `numel` elements, unchanged and in rank order. In place, `inp` is this
/// rank's shard of `out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_all_gather(
    comm: *mut r4d_comm,
    inp: *const c_void,
    out: *mut c_void,
    numel: u64,
    dtype: i64,
    stream: *mut c_void,
) -> r4d_status {
    // SAFETY: the header's contract.
    unsafe { run(comm, Op::AllGather, None, (inp, out, numel, dtype, 0), stream) }
}

/// The root's `numel` elements at `data` replace every other rank's. `options` may be null. The ranks
/// first agree on the root, dtype, length, budget and start, and all get `R4D_MISMATCH` if they differ.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_broadcast(
    comm: *mut r4d_comm,
    data: *mut c_void,
    numel: u64,
    dtype: i64,
    root: i64,
    options: *const r4d_broadcast_options,
    stream: *mut c_void,
) -> r4d_status {
    guard(|| {
        // SAFETY: the header's contract.
        let given =
            (!options.is_null()).then(|| unsafe { sized("options", options) }).transpose()?;
        let given = given.as_ref();
        let mut report =
            given.and_then(|given| {
                let callback = given.progress?;
                Some(move |now: Progress| {
                    let Progress {
                        completed_elements,
                        total_elements,
                        completed_chunks,
                        total_chunks,
                    } = now;
                    let struct_size = size_of::<r4d_progress>() as u64;
                    let now = r4d_progress {
                        struct_size,
                        completed_elements,
                        total_elements,
                        completed_chunks,
                        total_chunks,
                    };
                    // SAFETY: likewise.
                    if unsafe { callback(given.user, &now) } == 0 {
                        ControlFlow::Continue(())
                    } else {
                        ControlFlow::Break(())
                    }
                })
            });
        let options = Broadcast {
            root: narrow("root", root)?,
            max_chunk_bytes: given.map(|given| given.max_chunk_bytes).filter(|&bytes| bytes != 0),
            start_element: given.map_or(0, |given| given.start_element),
            element_bytes: given.map(|given| given.element_bytes).filter(|&bytes| bytes != 0),
            progress: report.as_mut().map(|report| report as _),
        };
        let (comm, dtype) = (COMMUNICATORS.get(comm)?, dtype.try_into()?);
        // SAFETY: likewise.
        unsafe { comm.enqueue_broadcast(data as u64, numel, dtype, options, Stream(stream as u64)) }
    })
}

/// Later work on `stream` waits until every rank has reached its barrier. On the CPU, the caller does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_barrier(comm: *mut r4d_comm, stream: *mut c_void) -> r4d_status {
    // SAFETY: the header's contract.
    guard(|| unsafe { COMMUNICATORS.get(comm)?.enqueue_barrier(Stream(stream as u64)) })
}
