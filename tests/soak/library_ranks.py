"""Runs the per-rank body of a test library (see rank.h) under `run_ranks`."""

import ctypes
import sys
import threading
from collections.abc import Sequence
from ctypes import c_int, c_uint64, c_void_p
from pathlib import Path

import r4d
from r4d.testing.ranks import Rank, run_ranks

_BUILD = Path(__file__).parents[2] / "build"
_AllGather = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_uint64, c_void_p)


class _Rank(ctypes.Structure):
    _fields_ = (("rank", c_int), ("world", c_int), ("stream", c_void_p), ("all_gather", _AllGather))


def _run_rank(me: Rank, library: str, calls: int) -> None:
    def all_gather(_: object, mine: int, size: int, into: int) -> int:
        try:
            joined = b"".join(me.exchange(ctypes.string_at(mine, size)))
        except threading.BrokenBarrierError:
            return 1
        ctypes.memmove(into, joined, len(joined))
        return 0

    r4d.ar_set_timeout_ms(5000)
    # The library links to r4d by its soname, and so uses the r4d.so that Python has loaded.
    body = ctypes.CDLL(str(_BUILD / library)).run_rank
    body.restype = ctypes.c_char_p
    rank = _Rank(me.rank, me.world, me.device.stream, _AllGather(all_gather))
    if failure := body(ctypes.byref(rank), ctypes.c_longlong(calls)):
        raise r4d.Error(failure.decode())


def run(library: str, worlds: Sequence[int], calls: int, own_gpu: bool = False) -> int:
    """Runs the test at each rank count, and returns an exit status."""
    status = 0
    for world in worlds:
        print(f"\n{world} ranks", flush=True)
        share = {"R4D_TEST_OWN_GPU": "1", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(100 / world)}
        options = {"on_gpu": True, "environment": share if own_gpu else None}
        try:
            # A time limit would kill ranks, which is not safe under MPS.
            run_ranks(_run_rank, world, library, calls, **options, patience=None)
        except r4d.Error as error:
            print(error, file=sys.stderr)
            status = 1
    return status
