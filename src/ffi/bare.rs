//! The entry points on buffers that the application owns.

use std::ffi::c_void;
use std::time::Duration;

use super::arguments::{out, slice, unsigned};
use super::status::{guard, r4d_status};
use crate::abi::r4d_rmsnorm;
use crate::bare::entries::{self, Message};
use crate::bare::group::Buffers;
use crate::bare::{HANDLE_BYTES, buffers};
use crate::dtype::Dtype;
use crate::error::ensure;
use crate::platform::Stream;

/// No release's IPC handle is longer than this.
pub const R4D_AR_HANDLE_MAX_BYTES: u64 = 256;

const _: () = assert!(HANDLE_BYTES as u64 <= R4D_AR_HANDLE_MAX_BYTES);

/// Allocates `size` zeroed bytes on the current device, for `r4d_ar_ipc_free` to free.
///
/// On entry `*handle_bytes` is the room at `handle`, for which `R4D_AR_HANDLE_MAX_BYTES` is enough.
/// On return it is the length of the opaque handle there, which peers open. `finegrained` is
/// ignored: the memory is always coherent while kernels run. The first call on a device loads the
/// kernels and runs their self-test, whose result travels in the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_ar_ipc_alloc(
    size: i64,
    finegrained: i64,
    pointer: *mut *mut c_void,
    handle: *mut c_void,
    handle_bytes: *mut u64,
) -> r4d_status {
    let _ = finegrained;
    // SAFETY: the header's contract, by which `*handle_bytes` is set and true.
    guard(|| unsafe {
        let (pointer, length) = (out("pointer", pointer)?, out("handle_bytes", handle_bytes)?);
        let room = length.assume_init();
        ensure!(
            room >= HANDLE_BYTES as u64,
            InvalidArgument,
            "*handle_bytes is {room}; give the handle room for {R4D_AR_HANDLE_MAX_BYTES} bytes"
        );
        let handle = out("handle", handle.cast::<[u8; HANDLE_BYTES]>())?;
        let (address, made) = buffers::allocate(unsigned("size", size)?)?;
        pointer.write(address as *mut c_void);
        handle.write(bytemuck::cast(made));
        length.write(HANDLE_BYTES as u64);
        Ok(())
    })
}

/// Maps a peer's buffer on the current device, for `r4d_ar_ipc_close` to unmap. It also works inside
/// the exporting process. It fails on both sides if their releases differ, or if either failed its
/// self-test.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_ar_ipc_open(
    handle: *const c_void,
    handle_bytes: u64,
    pointer: *mut *mut c_void,
) -> r4d_status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let handle = slice("handle", handle.cast::<u8>(), handle_bytes, R4D_AR_HANDLE_MAX_BYTES)?;
        out("pointer", pointer)?.write(buffers::open(handle)? as *mut c_void);
        Ok(())
    })
}

/// Unmaps a buffer from `r4d_ar_ipc_open`, once the device is idle. Null does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_ar_ipc_close(pointer: *mut c_void) -> r4d_status {
    guard(|| buffers::close(pointer as u64))
}

/// Frees a buffer from `r4d_ar_ipc_alloc`, once the device is idle. Peers in other processes close
/// it first. Null does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_ar_ipc_free(pointer: *mut c_void) -> r4d_status {
    guard(|| buffers::free(pointer as u64))
}

/// Zeroes `size` bytes within a buffer, once the device is idle, and waits for that. Zeroing the
/// whole of one's own flags also clears their sticky error: a group starts afresh when every rank
/// has finished its calls, then zeroed its flags and its `seq`, and then passed a barrier with the others.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_ar_ipc_memzero(pointer: *mut c_void, size: i64) -> r4d_status {
    guard(|| buffers::zero(pointer as u64, unsigned("size", size)?))
}

/// Lets kernels on the current device reach the memory of `device`. Repeating it is harmless.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_ar_ipc_enable_peer(device: i64) -> r4d_status {
    guard(|| buffers::enable_peer(device))
}

/// Sets the deadline of every wait in the bare entries, in place of `R4D_TIMEOUT_MS` or 600 s. It
/// also reaches kernels that are running or captured.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_ar_set_timeout_ms(milliseconds: i64) -> r4d_status {
    guard(|| buffers::set_timeout(Duration::from_millis(unsigned("milliseconds", milliseconds)?)))
}

/// That deadline.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_ar_get_timeout_ms(milliseconds: *mut i64) -> r4d_status {
    guard(|| {
        // SAFETY: the header's contract.
        unsafe { out("milliseconds", milliseconds) }?.write(buffers::timeout()?.as_millis() as i64);
        Ok(())
    })
}

/// The sticky error of the calls made with `my_flags`, graph replays included. It does not
/// synchronise, so it knows only of kernels that have run.
#[unsafe(no_mangle)]
pub extern "C" fn r4d_ar_check(my_flags: *const c_void) -> r4d_status {
    guard(|| buffers::check(my_flags as u64))
}

/// `out = x0 + x1`, added in fp32 and rounded once, with the same bits on both ranks.
///
/// Both ranks call together, with the same `slot16`, `numel` and `dtype`. With W ranks and messages
/// of up to `max_bytes`, a rank owns:
///
/// - scratch: `(W - 1) * 2 * max_bytes` bytes from `r4d_ar_ipc_alloc`, opened by its peers
/// - flags: exactly `(W - 1) * R4D_AR_MAX_BLOCKS * 4` bytes, allocated and opened in the same way
/// - `seq`: `R4D_AR_MAX_BLOCKS` zeroed `int32_t` on its device, not shared
///
/// `slot16` is `max_bytes / 16`; a longer message gives `R4D_UNSUPPORTED`. `inp` and `out` are the
/// same array or apart, and aligned to their elements. The last four arguments are hints, which this
/// release ignores. The call only enqueues a kernel on `stream`, so it can be captured in a graph.
/// The application orders the calls on one set of buffers.
///
/// A wait that fails fills `out` with NaN and sets a sticky error, which later calls and
/// `r4d_ar_check` return. On the CPU platform the call is synchronous, and itself returns it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_ar_oneshot_2rank_exact(
    peer_scratch: *mut c_void,
    my_scratch: *mut c_void,
    peer_flags: *mut c_void,
    my_flags: *mut c_void,
    seq: *mut c_void,
    slot16: i64,
    inp: *const c_void,
    out: *mut c_void,
    numel: i64,
    dtype: i64,
    stream: *mut c_void,
    nblocks: i64,
    nthreads: i64,
    drain: i64,
    acq: i64,
) -> r4d_status {
    let _ = (nblocks, nthreads, drain, acq);
    let buffers = two_ranks([peer_scratch, my_scratch, peer_flags, my_flags, seq], slot16);
    let message = Message { input: inp as u64, output: out as u64, numel, dtype };
    // SAFETY: the header's contract.
    guard(|| unsafe { entries::exact(&buffers, &message, Stream(stream as u64)) })
}

/// `out = (x0 + x1) + x2`, and otherwise like `r4d_ar_oneshot_2rank_exact`. `lo` and `hi` are the
/// two other ranks, in ascending order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_ar_oneshot_3rank_exact(
    my_scratch: *mut c_void,
    lo_scratch: *mut c_void,
    hi_scratch: *mut c_void,
    my_flags: *mut c_void,
    lo_flags: *mut c_void,
    hi_flags: *mut c_void,
    seq: *mut c_void,
    slot16: i64,
    rank: i64,
    inp: *const c_void,
    out: *mut c_void,
    numel: i64,
    dtype: i64,
    stream: *mut c_void,
    nblocks: i64,
    nthreads: i64,
    drain: i64,
    acq: i64,
) -> r4d_status {
    let _ = (nblocks, nthreads, drain, acq);
    let buffers = Buffers {
        scratch: [
            ("my_scratch", my_scratch as u64),
            ("lo_scratch", lo_scratch as u64),
            ("hi_scratch", hi_scratch as u64),
        ],
        flags: [
            ("my_flags", my_flags as u64),
            ("lo_flags", lo_flags as u64),
            ("hi_flags", hi_flags as u64),
        ],
        seq: seq as u64,
        slot16,
        rank,
    };
    let message = Message { input: inp as u64, output: out as u64, numel, dtype };
    // SAFETY: the header's contract.
    guard(|| unsafe { entries::exact(&buffers, &message, Stream(stream as u64)) })
}

/// A lossy sum of bf16 or fp16 that sends 50 bytes for each 128, with the same bits on both ranks and a
/// relative error of about 0.025. Otherwise it is like `r4d_ar_oneshot_2rank_exact`, and may be mixed
/// with that on one set of buffers.
///
/// `numel` is a multiple of `R4D_AR_WHT6_GROUP`, and `slot_bytes` is `max_bytes`. A group that holds
/// NaN or Inf comes out as NaN. This release needs neither `loc_pack` nor `scale_offset`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_ar_oneshot_2rank_wht6(
    peer_scratch: *mut c_void,
    my_scratch: *mut c_void,
    peer_flags: *mut c_void,
    my_flags: *mut c_void,
    seq: *mut c_void,
    loc_pack: *mut c_void,
    slot_bytes: i64,
    scale_offset: i64,
    inp: *const c_void,
    out: *mut c_void,
    numel: i64,
    dtype: i64,
    stream: *mut c_void,
    nblocks: i64,
    nthreads: i64,
    drain: i64,
    acq: i64,
) -> r4d_status {
    let _ = (loc_pack, scale_offset, nblocks, nthreads, drain, acq);
    let buffers = two_ranks([peer_scratch, my_scratch, peer_flags, my_flags, seq], slot_bytes / 16);
    let message = Message { input: inp as u64, output: out as u64, numel, dtype };
    guard(|| {
        ensure!(
            slot_bytes >= 16,
            InvalidArgument,
            "slot_bytes is {slot_bytes}; it must be max_bytes"
        );
        // SAFETY: the header's contract.
        unsafe { entries::wht6(&buffers, &message, Stream(stream as u64)) }
    })
}

/// `r4d_rmsnorm` in bf16, with `1 + weight` and fp8 output, for up to 512 rows that fit a slot. It takes
/// the buffers of `r4d_ar_oneshot_2rank_exact`, under the same rules. No array may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn r4d_ar_oneshot_2rank_exact_nq(
    peer_scratch: *mut c_void,
    my_scratch: *mut c_void,
    peer_flags: *mut c_void,
    my_flags: *mut c_void,
    seq: *mut c_void,
    slot16: i64,
    inp: *const c_void,
    residual: *const c_void,
    weight: *const c_void,
    q_out: *mut c_void,
    scale_out: *mut c_void,
    residual_out: *mut c_void,
    rows: i64,
    cols: i64,
    eps: f64,
    stream: *mut c_void,
    drain: i64,
    acq: i64,
) -> r4d_status {
    let _ = (drain, acq);
    let buffers = two_ranks([peer_scratch, my_scratch, peer_flags, my_flags, seq], slot16);
    guard(|| {
        let norm = r4d_rmsnorm {
            struct_size: 0,
            rows: unsigned("rows", rows)?,
            cols: unsigned("cols", cols)?,
            dtype: Dtype::Bf16 as i64,
            inp,
            residual,
            weight,
            eps,
            unit_offset: 1,
            out: q_out,
            residual_out,
            scale_out: scale_out.cast(),
            scale: std::ptr::null(),
            group_size: 0,
            fp32_weight: 0,
        };
        // SAFETY: the header's contract.
        unsafe { entries::rmsnorm(&buffers, &norm, Stream(stream as u64)) }
    })
}

fn two_ranks(pointers: [*mut c_void; 5], slot16: i64) -> Buffers<2> {
    let [peer_scratch, my_scratch, peer_flags, my_flags, seq] =
        pointers.map(|pointer| pointer as u64);
    Buffers {
        scratch: [("my_scratch", my_scratch), ("peer_scratch", peer_scratch)],
        flags: [("my_flags", my_flags), ("peer_flags", peer_flags)],
        seq,
        slot16,
        // Addition commutes, so both ranks can be the first.
        rank: 0,
    }
}
