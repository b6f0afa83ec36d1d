//! The released functions that each force one kernel. A newer kernel gets no function: callers name it
//! in an `r4d_call`. cbindgen cannot see through a macro, so these are written out.

use std::ffi::c_void;

use super::broadcast::r4d_broadcast_options;
use super::call::r4d_call;
use super::comm::r4d_comm;
use super::status::r4d_status;
use crate::abi::{r4d_rmsnorm, r4d_sampling};
use crate::ops::Op;

/// `r4d_comm_all_reduce` by the Lamport one-shot. All ranks force the same kernel. Where there is no
/// multicast, a multimem kernel runs a loop over the peers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_allreduce_lamport(
    comm: *mut r4d_comm,
    inp: *const c_void,
    out: *mut c_void,
    numel: u64,
    dtype: i64,
    reduce: i64,
    stream: *mut c_void,
) -> r4d_status {
    let call = r4d_call {
        kernel: c"allreduce_lamport".as_ptr(),
        inp,
        out,
        numel,
        dtype,
        reduce,
        ..r4d_call::new(Op::Allreduce, stream)
    };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// `r4d_comm_all_reduce` by the flag one-shot.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_allreduce_flag(
    comm: *mut r4d_comm,
    inp: *const c_void,
    out: *mut c_void,
    numel: u64,
    dtype: i64,
    reduce: i64,
    stream: *mut c_void,
) -> r4d_status {
    let call = r4d_call {
        kernel: c"allreduce_flag".as_ptr(),
        inp,
        out,
        numel,
        dtype,
        reduce,
        ..r4d_call::new(Op::Allreduce, stream)
    };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// `r4d_comm_all_reduce` by the two-shot.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_allreduce_twoshot(
    comm: *mut r4d_comm,
    inp: *const c_void,
    out: *mut c_void,
    numel: u64,
    dtype: i64,
    reduce: i64,
    stream: *mut c_void,
) -> r4d_status {
    let call = r4d_call {
        kernel: c"allreduce_twoshot".as_ptr(),
        inp,
        out,
        numel,
        dtype,
        reduce,
        ..r4d_call::new(Op::Allreduce, stream)
    };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// `r4d_comm_all_reduce` by the Lamport two-shot. Since ABI 2.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_allreduce_twoshot_lamport(
    comm: *mut r4d_comm,
    inp: *const c_void,
    out: *mut c_void,
    numel: u64,
    dtype: i64,
    reduce: i64,
    stream: *mut c_void,
) -> r4d_status {
    let call = r4d_call {
        kernel: c"allreduce_twoshot_lamport".as_ptr(),
        inp,
        out,
        numel,
        dtype,
        reduce,
        ..r4d_call::new(Op::Allreduce, stream)
    };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// `r4d_comm_all_reduce` in the switch: only sums of bf16, fp16 and fp32, in an `inexact` group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_allreduce_multimem(
    comm: *mut r4d_comm,
    inp: *const c_void,
    out: *mut c_void,
    numel: u64,
    dtype: i64,
    reduce: i64,
    stream: *mut c_void,
) -> r4d_status {
    let call = r4d_call {
        kernel: c"allreduce_multimem".as_ptr(),
        inp,
        out,
        numel,
        dtype,
        reduce,
        ..r4d_call::new(Op::Allreduce, stream)
    };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// `r4d_comm_reduce_scatter` by the Lamport protocol.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_reduce_scatter_lamport(
    comm: *mut r4d_comm,
    inp: *const c_void,
    out: *mut c_void,
    numel: u64,
    dtype: i64,
    reduce: i64,
    stream: *mut c_void,
) -> r4d_status {
    let call = r4d_call {
        kernel: c"reduce_scatter_lamport".as_ptr(),
        inp,
        out,
        numel,
        dtype,
        reduce,
        ..r4d_call::new(Op::ReduceScatter, stream)
    };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// `r4d_comm_reduce_scatter` by the flag protocol.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_reduce_scatter_direct(
    comm: *mut r4d_comm,
    inp: *const c_void,
    out: *mut c_void,
    numel: u64,
    dtype: i64,
    reduce: i64,
    stream: *mut c_void,
) -> r4d_status {
    let call = r4d_call {
        kernel: c"reduce_scatter_direct".as_ptr(),
        inp,
        out,
        numel,
        dtype,
        reduce,
        ..r4d_call::new(Op::ReduceScatter, stream)
    };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// `r4d_comm_reduce_scatter` in the switch, under the limits of `r4d_allreduce_multimem`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_reduce_scatter_multimem(
    comm: *mut r4d_comm,
    inp: *const c_void,
    out: *mut c_void,
    numel: u64,
    dtype: i64,
    reduce: i64,
    stream: *mut c_void,
) -> r4d_status {
    let call = r4d_call {
        kernel: c"reduce_scatter_multimem".as_ptr(),
        inp,
        out,
        numel,
        dtype,
        reduce,
        ..r4d_call::new(Op::ReduceScatter, stream)
    };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// `r4d_comm_all_gather` by the Lamport protocol, with peer writes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_all_gather_lamport(
    comm: *mut r4d_comm,
    inp: *const c_void,
    out: *mut c_void,
    numel: u64,
    dtype: i64,
    stream: *mut c_void,
) -> r4d_status {
    let call = r4d_call {
        kernel: c"all_gather_lamport".as_ptr(),
        inp,
        out,
        numel,
        dtype,
        ..r4d_call::new(Op::AllGather, stream)
    };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// `r4d_comm_all_gather` by the Lamport protocol, with multicast stores.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_all_gather_lamport_multimem(
    comm: *mut r4d_comm,
    inp: *const c_void,
    out: *mut c_void,
    numel: u64,
    dtype: i64,
    stream: *mut c_void,
) -> r4d_status {
    let call = r4d_call {
        kernel: c"all_gather_lamport_multimem".as_ptr(),
        inp,
        out,
        numel,
        dtype,
        ..r4d_call::new(Op::AllGather, stream)
    };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// `r4d_comm_all_gather` by the flag protocol.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_all_gather_direct(
    comm: *mut r4d_comm,
    inp: *const c_void,
    out: *mut c_void,
    numel: u64,
    dtype: i64,
    stream: *mut c_void,
) -> r4d_status {
    let call = r4d_call {
        kernel: c"all_gather_direct".as_ptr(),
        inp,
        out,
        numel,
        dtype,
        ..r4d_call::new(Op::AllGather, stream)
    };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// `r4d_comm_broadcast` by the flag protocol.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_broadcast_chunked(
    comm: *mut r4d_comm,
    data: *mut c_void,
    numel: u64,
    dtype: i64,
    root: i64,
    options: *const r4d_broadcast_options,
    stream: *mut c_void,
) -> r4d_status {
    let kernel = c"broadcast_chunked".as_ptr();
    let call = r4d_call {
        kernel,
        out: data,
        numel,
        dtype,
        root,
        arguments: options.cast(),
        ..r4d_call::new(Op::Broadcast, stream)
    };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// `r4d_comm_allreduce_rmsnorm` by the Lamport one-shot.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_allreduce_rmsnorm_lamport(
    comm: *mut r4d_comm,
    call: *const r4d_rmsnorm,
    stream: *mut c_void,
) -> r4d_status {
    let kernel = c"allreduce_rmsnorm_lamport".as_ptr();
    let call =
        r4d_call { kernel, arguments: call.cast(), ..r4d_call::new(Op::AllreduceRmsnorm, stream) };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}

/// `r4d_comm_sample_top32` by the Lamport protocol.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_sample_top32_lamport(
    comm: *mut r4d_comm,
    call: *const r4d_sampling,
    stream: *mut c_void,
) -> r4d_status {
    let kernel = c"sample_top32_lamport".as_ptr();
    let call =
        r4d_call { kernel, arguments: call.cast(), ..r4d_call::new(Op::SampleTop32, stream) };
    // SAFETY: the header's contract.
    unsafe { call.run(comm) }
}
