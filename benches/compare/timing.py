"""How every contender is timed, by the method of benches/measure.h, and what a graph launches."""

import contextlib
import ctypes
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from r4d.testing.device import cuda
from r4d.testing.ranks import Rank

from .cases import KIB, MIB

# The first replay of a sample absorbs the ranks' different starting times, and is not timed.
REPLAYS, _SAMPLES = 4, 5
_KERNEL_NODE, _ENOUGH_KERNELS = 0, 12


@dataclass
class Trial:
    calls: int
    call: Callable[[int], object]
    """Takes its place in the graph."""
    reset: Callable[[], object]
    """Poisons the output before each sample, so that the check is of the timed work."""
    is_right: Callable[[], bool]
    """Asked after a reset and `REPLAYS` replays."""


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("rest", ctypes.c_void_p * 4),
    )


def calls_in_graph(size: int, world: int) -> int:
    return 100 if size <= 256 * KIB else max(2, min(40, 256 * MIB // (size * world)))


@contextlib.contextmanager
def captured(call: Callable[[int], object], calls: int) -> Iterator[Any]:
    """A graph of the calls. Nothing has been launched."""
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    try:
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for index in range(calls):
                call(index)
        finally:
            graph.capture_end()
        yield graph
    finally:
        graph.reset()


def most_blocks(graph: Any) -> int:
    """Of any one kernel. The calls are alike, so the first kernels stand for all."""
    handle, count, grids = graph.raw_cuda_graph(), ctypes.c_size_t(), []
    cuda("cuGraphGetNodes", handle, None, ctypes.byref(count))
    nodes = (ctypes.c_void_p * count.value)()
    cuda("cuGraphGetNodes", handle, nodes, ctypes.byref(count))
    for node in nodes:
        kind, kernel = ctypes.c_int(), _KernelNode()
        cuda("cuGraphNodeGetType", node, ctypes.byref(kind))
        if kind.value == _KERNEL_NODE:
            cuda("cuGraphKernelNodeGetParams_v2", node, ctypes.byref(kernel))
            grids.append(math.prod(kernel.grid))
            if len(grids) == _ENOUGH_KERNELS:
                break
    return max(grids)


def time_in_graph(me: Rank, trial: Trial) -> tuple[float, int]:
    """Microseconds a call in a graph (the median of the slowest rank's), and `most_blocks`."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def line_up() -> None:
        trial.reset()
        me.device.synchronize()
        me.barrier()

    # Libraries connect and load their kernels at the first call.
    line_up()
    trial.call(0)
    me.device.synchronize()
    times = []
    with captured(trial.call, trial.calls) as graph:
        blocks = most_blocks(graph)
        graph.instantiate()
        for _ in range(_SAMPLES):
            line_up()
            graph.replay()
            start.record()
            for _ in range(REPLAYS - 1):
                graph.replay()
            end.record()
            me.device.synchronize()
            times.append(start.elapsed_time(end) * 1e3 / (trial.calls * (REPLAYS - 1)))
    return statistics.median(map(max, zip(*me.exchange(times), strict=True))), blocks
