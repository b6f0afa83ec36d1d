"""The timing method of `python -m r4d bench` and of everything under benches/.

A replay is many back-to-back calls. A sample poisons the output, synchronises the ranks, runs one
untimed replay and times three more. The result is the median, over the samples, of the slowest
rank's time for one call. The output of the last sample is checked.
"""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .device import Cpu, Gpu

# In a sample. The first absorbs the ranks' different starting times, and is not timed.
REPLAYS = 4
Replay = Callable[[], object]


class Group(Protocol):
    """What timing needs of a `Rank`. Ranks that mpirun starts provide it too."""

    device: Cpu | Gpu

    def barrier(self) -> None: ...
    def exchange(self, mine: Any) -> list[Any]: ...


@dataclass
class Workload:
    calls: int
    """In one replay."""
    call: Callable[[int], object]
    """Takes the call's index in the replay."""
    reset: Callable[[], object] = lambda: None
    """Poisons the output before each sample, so that the check sees the timed work."""
    errors: Callable[[], int] = lambda: 0
    """Counts wrong results, after a reset and `REPLAYS` replays."""
    steps: int = 1
    """The operations in one call, if the call is itself a loop. Times are for one operation."""

    def run(self) -> None:
        for index in range(self.calls):
            self.call(index)


class Timing(NamedTuple):
    microseconds: float
    errors: list[int]
    """By rank."""
    samples: list[float]
    """In rising order."""


class HostClock:
    """Times eager calls on the calling thread, and does not wait for a GPU to run them."""

    def prepare(self, workload: Workload) -> contextlib.AbstractContextManager[Replay]:
        return contextlib.nullcontext(workload.run)

    def start(self) -> None:
        self._start = time.perf_counter()

    def stop(self) -> float:
        """Microseconds since `start`."""
        return (time.perf_counter() - self._start) * 1e6


class DeviceClock:
    """Times a graph of the calls by events, on the stream that `use_stream` has made current.

    `inspect` is given each graph before it is instantiated, which needs PyTorch 2.8.
    """

    def __init__(self, inspect: Callable[[Any], object] | None = None) -> None:
        import torch

        self._inspect = inspect
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    @contextlib.contextmanager
    def prepare(self, workload: Workload) -> Iterator[Replay]:
        with captured(workload.run, keep_graph=bool(self._inspect)) as graph:
            if self._inspect:
                self._inspect(graph)
                graph.instantiate()
            yield graph.replay

    def start(self) -> None:
        self._start.record()

    def stop(self) -> float:
        self._end.record()
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) * 1e3


def use_stream(gpu: Cpu | Gpu) -> None:
    """Makes a GPU and its stream PyTorch's current ones. The default stream cannot be captured."""
    import torch

    if isinstance(gpu, Gpu):
        device = torch.device(gpu.name)
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.ExternalStream(gpu.stream, device))


@contextlib.contextmanager
def captured(calls: Callable[[], object], keep_graph: bool) -> Iterator[Any]:
    """A `torch.cuda.CUDAGraph` of the calls. Nothing has been launched."""
    import torch

    graph = torch.cuda.CUDAGraph(keep_graph=True) if keep_graph else torch.cuda.CUDAGraph()
    try:
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            calls()
        finally:
            graph.capture_end()
        yield graph
    finally:
        graph.reset()


def calls_in_replay(size: int, world: int) -> int:
    """For a collective whose larger array has `size` bytes."""
    return 100 if size <= 256 << 10 else max(2, min(40, (256 << 20) // (size * world)))


def measure(
    me: Group, workloads: Sequence[Workload], clock: HostClock | DeviceClock, samples: int = 5
) -> list[Timing]:
    """Each workload's timing, the same on all ranks. All ranks call together.

    Several workloads take turns sample by sample, so that other load falls on them alike.
    """

    def synchronize() -> None:
        me.device.synchronize()
        me.barrier()

    def sample(workload: Workload, replay: Replay) -> float:
        workload.reset()
        synchronize()
        replay()
        clock.start()
        for _ in range(REPLAYS - 1):
            replay()
        microseconds = clock.stop()
        me.device.synchronize()
        return microseconds / ((REPLAYS - 1) * workload.calls * workload.steps)

    times: list[list[float]] = [[] for _ in workloads]
    errors = [0] * len(workloads)
    with contextlib.ExitStack() as graphs:
        replays = []
        for workload in workloads:
            # Libraries connect and load their kernels at the first call.
            workload.reset()
            synchronize()
            workload.call(0)
            me.device.synchronize()
            replays.append(graphs.enter_context(clock.prepare(workload)))
        for number in range(samples):
            for turn in range(len(workloads)):
                k = (number + turn) % len(workloads)
                times[k].append(sample(workloads[k], replays[k]))
                if number == samples - 1:
                    me.barrier()
                    errors[k] = int(workloads[k].errors())
    slowest = [sorted(map(max, zip(*me.exchange(mine), strict=True))) for mine in times]
    return [
        Timing(statistics.median(samples), me.exchange(wrong), samples)
        for samples, wrong in zip(slowest, errors, strict=True)
    ]
