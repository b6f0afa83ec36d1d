"""The entry points on buffers that the application owns. Pointers and streams are ints.

`docs/bare-api.md` has the buffer sizes and the rules.
"""

import ctypes

from ._abi import AR_HANDLE_MAX_BYTES, INT
from ._library import bind, fetch, fitting
from .errors import InvalidArgument

_alloc = bind("ar_ipc_alloc")
_open = bind("ar_ipc_open")
_close = bind("ar_ipc_close")
_free = bind("ar_ipc_free")
_memzero = bind("ar_ipc_memzero")
_enable_peer = bind("ar_ipc_enable_peer")
_set_timeout = bind("ar_set_timeout_ms")
_get_timeout = bind("ar_get_timeout_ms")
_check = bind("ar_check")
_two_ranks = bind("ar_oneshot_2rank_exact")
_three_ranks = bind("ar_oneshot_3rank_exact")
_wht6 = bind("ar_oneshot_2rank_wht6")
_norm = bind("ar_oneshot_2rank_exact_nq")


def ar_ipc_alloc(size: int, finegrained: bool = True) -> tuple[int, bytes]:
    """Zeroed memory on the current device, and the handle with which peers open it."""
    pointer, length = ctypes.c_uint64(), INT(AR_HANDLE_MAX_BYTES)
    handle = ctypes.create_string_buffer(AR_HANDLE_MAX_BYTES)
    references = ctypes.byref(pointer), ctypes.addressof(handle), ctypes.byref(length)
    _alloc(fitting("size", size), bool(finegrained), *references)
    return pointer.value, handle.raw[: length.value]


def ar_ipc_open(handle: bytes) -> int:
    """Maps a peer's buffer, and returns its pointer."""
    try:
        handle = bytes(iter(handle))
    except (TypeError, ValueError):
        raise InvalidArgument(f"the handle is {type(handle).__name__}, not bytes") from None
    copy = ctypes.create_string_buffer(handle)
    return int(fetch(_open, ctypes.c_uint64, ctypes.addressof(copy), len(handle)))


def ar_ipc_close(pointer: int) -> None:
    """Unmaps a buffer from `ar_ipc_open`. 0 does nothing."""
    _close(pointer)


def ar_ipc_free(pointer: int) -> None:
    """Frees a buffer from `ar_ipc_alloc`. 0 does nothing."""
    _free(pointer)


def ar_ipc_memzero(pointer: int, size: int) -> None:
    """Zeroes part of a buffer. Zeroing all of one's own flags also clears their sticky error."""
    _memzero(pointer, fitting("size", size))


def ar_ipc_enable_peer(device: int) -> None:
    """Lets kernels on the current device reach the memory of `device`."""
    _enable_peer(fitting("device", device))


def ar_set_timeout_ms(milliseconds: int) -> None:
    """Sets the deadline of every wait, also in kernels that are running or captured."""
    _set_timeout(fitting("milliseconds", milliseconds))


def ar_get_timeout_ms() -> int:
    """That deadline: as set, or else `R4D_TIMEOUT_MS`, or else ten minutes."""
    return int(fetch(_get_timeout, INT))


def ar_check(my_flags: int) -> None:
    """Raises if a kernel that has run on these flags failed. It does not synchronise."""
    _check(my_flags)


def ar_oneshot_2rank_exact(
    peer_scratch: int,
    my_scratch: int,
    peer_flags: int,
    my_flags: int,
    seq: int,
    slot16: int,
    inp: int,
    out: int,
    numel: int,
    dtype: int,
    stream: int,
    nblocks: int,
    nthreads: int,
    drain: int,
    acq: int,
) -> None:
    """`out = x0 + x1`, in fp32, rounded once. `dtype` is 0 for bf16, 1 for fp16, 2 for fp32."""
    buffers = peer_scratch, my_scratch, peer_flags, my_flags, seq, fitting("slot16", slot16)
    message = inp, out, fitting("numel", numel), dtype
    _two_ranks(*buffers, *message, stream, nblocks, nthreads, drain, acq)


def ar_oneshot_3rank_exact(
    my_scratch: int,
    lo_scratch: int,
    hi_scratch: int,
    my_flags: int,
    lo_flags: int,
    hi_flags: int,
    seq: int,
    slot16: int,
    rank: int,
    inp: int,
    out: int,
    numel: int,
    dtype: int,
    stream: int,
    nblocks: int,
    nthreads: int,
    drain: int,
    acq: int,
) -> None:
    """`out = (x0 + x1) + x2`, likewise. `lo` and `hi` are the two other ranks, ascending."""
    buffers = my_scratch, lo_scratch, hi_scratch, my_flags, lo_flags, hi_flags, seq
    message = fitting("slot16", slot16), rank, inp, out, fitting("numel", numel), dtype
    _three_ranks(*buffers, *message, stream, nblocks, nthreads, drain, acq)


def ar_oneshot_2rank_wht6(
    peer_scratch: int,
    my_scratch: int,
    peer_flags: int,
    my_flags: int,
    seq: int,
    loc_pack: int,
    slot_bytes: int,
    scale_offset: int,
    inp: int,
    out: int,
    numel: int,
    dtype: int,
    stream: int,
    nblocks: int,
    nthreads: int,
    drain: int,
    acq: int,
) -> None:
    """A lossy `out = x0 + x1` of bf16 or fp16, in groups of 64, at 50 bytes for each 128."""
    buffers = peer_scratch, my_scratch, peer_flags, my_flags, seq, loc_pack
    message = fitting("slot_bytes", slot_bytes), scale_offset, inp, out, fitting("numel", numel)
    _wht6(*buffers, *message, dtype, stream, nblocks, nthreads, drain, acq)


def ar_oneshot_2rank_exact_nq(
    peer_scratch: int,
    my_scratch: int,
    peer_flags: int,
    my_flags: int,
    seq: int,
    slot16: int,
    inp: int,
    residual: int,
    weight: int,
    q_out: int,
    scale_out: int,
    residual_out: int,
    rows: int,
    cols: int,
    eps: float,
    stream: int,
    drain: int,
    acq: int,
) -> None:
    """`x0 + x1 + residual` in bf16, then RMSNorm with `1 + weight`, as fp8 with a scale a row."""
    buffers = peer_scratch, my_scratch, peer_flags, my_flags, seq, fitting("slot16", slot16)
    arrays = inp, residual, weight, q_out, scale_out, residual_out
    _norm(*buffers, *arrays, fitting("rows", rows), fitting("cols", cols), eps, stream, drain, acq)
