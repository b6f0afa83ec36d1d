//! A function for each op of the first release. Each fills in an `r4d_call`.

use std::ffi::c_void;

use super::broadcast::r4d_broadcast_options;
use super::call::r4d_call;
use super::comm::r4d_comm;
use super::status::r4d_status;
use crate::abi::{r4d_rmsnorm, r4d_sampling};
use crate::ops::Op;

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
    let call = r4d_call { inp, out, numel, dtype, reduce, ..r4d_call::new(Op::Allreduce, stream) };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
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
    let call =
        r4d_call { inp, out, numel, dtype, reduce, ..r4d_call::new(Op::ReduceScatter, stream) };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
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
    let call = r4d_call { inp, out, numel, dtype, ..r4d_call::new(Op::AllGather, stream) };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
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
    let (out, arguments) = (data, options.cast());
    let call =
        r4d_call { out, numel, dtype, root, arguments, ..r4d_call::new(Op::Broadcast, stream) };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// Later work on `stream` waits until every rank has reached its barrier. On the CPU, the caller does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_barrier(comm: *mut r4d_comm, stream: *mut c_void) -> r4d_status {
    // SAFETY: the header's contract.
    unsafe { r4d_call::new(Op::Barrier, stream).run(comm) }
}

/// All-reduce, residual and RMSNorm in one launch, with the same bits on all ranks. The rules of
/// `r4d_comm_all_reduce` apply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_allreduce_rmsnorm(
    comm: *mut r4d_comm,
    call: *const r4d_rmsnorm,
    stream: *mut c_void,
) -> r4d_status {
    let call = r4d_call { arguments: call.cast(), ..r4d_call::new(Op::AllreduceRmsnorm, stream) };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// The top-32 sampler, in one launch for up to 128 rows. The rules of `r4d_comm_all_reduce` apply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_comm_sample_top32(
    comm: *mut r4d_comm,
    call: *const r4d_sampling,
    stream: *mut c_void,
) -> r4d_status {
    let call = r4d_call { arguments: call.cast(), ..r4d_call::new(Op::SampleTop32, stream) };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}
