"""A two-rank all-reduce through ctypes alone, with threads as ranks on the CPU platform.

python ffi-examples/plain_ctypes.py build/r4d.so
"""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int32, c_int64, c_void_p

MAX_BYTES, FP32 = 1 << 16, 2

os.environ["R4D_PLATFORM"] = "host"
r4d = ctypes.CDLL(sys.argv[1])
r4d.r4d_last_error.restype = ctypes.c_char_p


def call(name: str, *arguments: object) -> None:
    """Every integer in r4d's arguments is 64 bits wide, and every function returns a status."""
    if r4d[name](*(c_int64(a) if isinstance(a, int) else a for a in arguments)):
        sys.exit(f"{name}: {r4d.r4d_last_error().decode()}")


def allocate(size: int) -> tuple[c_void_p, bytes]:
    pointer, handle, length = c_void_p(), ctypes.create_string_buffer(256), c_int64(256)
    call("r4d_ar_ipc_alloc", size, 1, byref(pointer), handle, byref(length))
    return pointer, handle.raw[: length.value]


def open_handle(handle: bytes) -> c_void_p:
    pointer = c_void_p()
    call("r4d_ar_ipc_open", handle, len(handle), byref(pointer))
    return pointer


max_blocks = c_int64()
call("r4d_constant", b"AR_MAX_BLOCKS", byref(max_blocks))
scratch = [allocate(2 * MAX_BYTES) for _ in range(2)]
flags = [allocate(4 * max_blocks.value) for _ in range(2)]


def run(rank: int) -> list[float]:
    # Between processes, these two handles are all that has to travel.
    peer_scratch, peer_flags = open_handle(scratch[1 - rank][1]), open_handle(flags[1 - rank][1])
    seq = (c_int32 * max_blocks.value)()
    inp, out = (c_float * 4)(*(10**rank * i for i in range(1, 5))), (c_float * 4)()
    buffers = peer_scratch, scratch[rank][0], peer_flags, flags[rank][0], seq, MAX_BYTES // 16
    call("r4d_ar_oneshot_2rank_exact", *buffers, inp, out, len(inp), FP32, None, 4, 1024, 3, 0)
    call("r4d_ar_ipc_close", peer_scratch)
    call("r4d_ar_ipc_close", peer_flags)
    return list(out)


with ThreadPoolExecutor(2) as threads:
    for rank, total in enumerate(threads.map(run, range(2))):
        print(f"rank {rank}: {total}")
for pointer, _ in scratch + flags:
    call("r4d_ar_ipc_free", pointer)
