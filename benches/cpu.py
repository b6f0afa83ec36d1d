"""The CPU platform beside Open MPI: fp32 on ordinary buffers. mpirun starts it, as in cpu.mk."""

import argparse
import ctypes
import platform
import random
import re
import sys
from array import array
from ctypes import byref, c_char_p, c_int64, c_void_p
from pathlib import Path

from r4d.testing.timing import HostClock, Workload, measure

from . import open_mpi, records
from .cases import MIB, Case
from .open_mpi import FLOAT, SUM, WORLD, MpiRank
from .repeat import r4d_function, repeated

_OPS = ("allreduce", "reduce_scatter", "all_gather")
_SIZES = [16 << shift for shift in range(20)]
# Other load disturbs a CPU more than a GPU, so it gets many short samples.
_SAMPLES = 41
_R4D_FP32, _R4D_SUM = 2, 0


class _Config(ctypes.Structure):
    """`r4d_config`."""

    _fields_ = (
        *((name, c_int64) for name in ("struct_size", "rank", "world_size")),
        ("device", c_char_p),
        *((name, c_int64) for name in ("max_bytes", "timeout_ms", "inexact")),
        ("tuning", c_char_p),
    )


def _connect(me: MpiRank) -> int:
    """A communicator of the C API, which the timed loop calls."""
    config, comm = _Config(ctypes.sizeof(_Config), me.rank, me.world, b"cpu"), c_void_p()
    name = me.exchange(f"r4d bench {random.getrandbits(64)}")[0]
    if status := r4d_function("comm_create")(byref(config), name.encode(), byref(comm)):
        sys.exit(f"r4d_comm_create returned {status}; R4D_LOG=warn says why")
    return comm.value or 0


def _data(world: int) -> tuple[list[bytes], bytes]:
    """Every rank's input, and their sum. Up to 16 of these integers sum exactly in any order."""
    values = range(-(1 << 19), 1 << 19)
    inputs = [array("f", random.Random(r).choices(values, k=_SIZES[-1] // 4)) for r in range(world)]
    sums = array("f", map(sum, zip(*inputs, strict=True)))
    return [each.tobytes() for each in inputs], sums.tobytes()


def _workloads(
    me: MpiRank, comm: int, case: Case, inputs: list[bytes], sums: bytes
) -> dict[str, Workload]:
    shard = case.size // (4 * me.world) * 4
    size = shard if case.op == "all_gather" else shard * me.world
    expected = {
        "allreduce": sums[:size],
        "reduce_scatter": sums[me.rank * shard : (me.rank + 1) * shard],
        "all_gather": b"".join(each[:shard] for each in inputs),
    }[case.op]
    x, out = (me.device.allocate(length) for length in (size, len(expected)))
    me.device.write(x, inputs[me.rank][:size])
    numel, stream = size // 4, 0
    ours, options = {
        "allreduce": ("comm_all_reduce", [_R4D_SUM]),
        "reduce_scatter": ("comm_reduce_scatter", [_R4D_SUM]),
        "all_gather": ("comm_all_gather", []),
    }[case.op]
    theirs, arguments = {
        "allreduce": ("MPI_Allreduce", [x, out, numel, FLOAT, SUM, WORLD]),
        "reduce_scatter": ("MPI_Reduce_scatter_block", [x, out, shard // 4, FLOAT, SUM, WORLD]),
        "all_gather": ("MPI_Allgather", [x, numel, FLOAT, out, numel, FLOAT, WORLD]),
    }[case.op]
    calls = {
        "r4d": (r4d_function(ours), [comm, x, out, numel, _R4D_FP32, *options, stream]),
        "open-mpi": (getattr(open_mpi.library, theirs), arguments),
    }
    count = max(1, min(500, MIB // 2 // case.size))
    return {
        name: Workload(
            1,
            repeated(*call, count),
            lambda: ctypes.memset(out, 0xFF, len(expected)),
            lambda: me.device.read(out, len(expected)) != expected,
            steps=count,
        )
        for name, call in calls.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", help="a JSON-lines file to append to")
    path = parser.parse_args().records
    me = MpiRank()
    comm, data, status = _connect(me), _data(me.world), 0
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = records.Machine(me.world, 0, model[1] if model else platform.machine(), 0)
    library = open_mpi.version()
    for case in [Case(op, "fp32", size) for op in _OPS for size in _SIZES if size >= 4 * me.world]:
        workloads = _workloads(me, comm, case, *data)
        timings = measure(me, list(workloads.values()), HostClock(), _SAMPLES)
        for name, timing in zip(workloads, timings, strict=True):
            status |= any(timing.errors)
            if me.rank == 0:
                records.append(
                    path, machine, name, "", case, records.outcome(timing, library=library)
                )
    r4d_function("comm_close")(c_void_p(comm))
    open_mpi.library.MPI_Finalize()
    return status


if __name__ == "__main__":
    sys.exit(main())
