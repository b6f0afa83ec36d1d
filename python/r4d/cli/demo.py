"""A checked all-reduce among three processes."""

import random
import time
from array import array

import r4d

from ..testing.bare_buffers import BareBuffers
from ..testing.device import gpu_count
from ..testing.ranks import Rank, asks_for_cpu, run_ranks

WORLD, NUMEL, FP32, CALLS = 3, 4096, 2, 200


def _input(rank: int) -> "array[float]":
    generator = random.Random(rank)
    return array("f", (generator.gauss(0, 1) for _ in range(NUMEL)))


def _rank(me: Rank) -> tuple[str | None, bytes, float]:
    kernel = r4d.select("allreduce", world_size=WORLD, dtype="fp32", numel=NUMEL)
    inp, out = me.device.allocate(4 * NUMEL), me.device.allocate(4 * NUMEL)
    me.device.write(inp, _input(me.rank).tobytes())
    buffers = BareBuffers(me, max_bytes=2 << 20)

    def calls() -> None:
        for _ in range(CALLS):
            buffers.all_reduce(inp, out, NUMEL, FP32)

    replay = me.device.capture(calls)
    for _ in ("warm-up", "timed"):
        me.device.write(out, b"\xff" * 4 * NUMEL)
        me.barrier()
        start = time.perf_counter()
        replay()
        me.device.synchronize()
        seconds = (time.perf_counter() - start) / CALLS
    r4d.ar_check(buffers.flags)
    result = me.device.read(out, 4 * NUMEL)
    buffers.close()
    return kernel, result, seconds


def main() -> None:
    wants_cpu = asks_for_cpu()
    on_gpu = not wants_cpu and r4d.select("allreduce", world_size=WORLD) is not None
    if not on_gpu:
        why = "R4D_PLATFORM says so" if wants_cpu else r4d.selections()[-1]["reason"]
        where = f"the CPU platform ({why})"
    elif (gpus := gpu_count()) >= WORLD:
        where = "a GPU each"
    else:
        where = f"{gpus} shared GPU{'s' * (gpus > 1)}; time-slicing dominates the latency"
    print(f"r4d {r4d.__version__}: {WORLD} processes on {where}", flush=True)

    kernels, results, seconds = zip(*run_ranks(_rank, WORLD, on_gpu=on_gpu), strict=True)
    expected = _input(0)
    for rank in range(1, WORLD):
        expected = array("f", map(float.__add__, expected, _input(rank)))
    if set(results) != {expected.tobytes()}:
        raise r4d.Error("the sum is WRONG; please report this")
    print(f"kernel:  {kernels[0]}")
    print(f"result:  {NUMEL} fp32 sums, bit-exact on every rank")
    print(f"latency: {max(seconds) * 1e6:.1f} microseconds a call")
