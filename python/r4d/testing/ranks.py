"""Runs one function as every rank of a group, in processes or in threads."""

import gc
import multiprocessing
import os
import pickle
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from ..errors import Error
from .device import Cpu, Gpu, gpu_count

_MESSAGE_BYTES = 1 << 16
# Children of a server that has never touched a GPU start quickly, and may use one.
_PROCESSES = multiprocessing.get_context("forkserver")
# With fewer queues, one rank's stream can land behind another's waiting kernel. A rank copies only
# on an idle stream, so copies need no queues of their own, which would triple a context's set-up.
_QUEUES_FOR_THREADS = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    "CUDA_DEVICE_MAX_COPY_CONNECTIONS": "4",
    "GPU_MAX_HW_QUEUES": "32",
}


def _named_platform() -> str:
    return os.environ.get("R4D_PLATFORM", "auto").strip().lower()


def asks_for_cpu() -> bool:
    return _named_platform() in ("host", "cpu")


class _Shared:
    """Shared memory through which the ranks exchange small objects."""

    def __init__(self, world: int, patience: float | None) -> None:
        self.barrier = _PROCESSES.Barrier(world, timeout=patience)
        self.messages = [_PROCESSES.RawArray("c", _MESSAGE_BYTES) for _ in range(world)]


@dataclass
class Rank:
    rank: int
    world: int
    device: Cpu | Gpu
    _shared: _Shared

    def barrier(self) -> None:
        self._shared.barrier.wait()

    def exchange(self, mine: Any) -> list[Any]:
        """Every rank's object, in rank order."""
        self._shared.messages[self.rank].raw = pickle.dumps(mine)
        self.barrier()
        everyones = [pickle.loads(message.raw) for message in self._shared.messages]
        self.barrier()
        return everyones


@dataclass
class _Job:
    # The body and its arguments. Their modules may read the environment, so they load later.
    pickled_call: bytes
    world: int
    on_gpu: bool
    gpus: Sequence[int]
    environment: dict[str, str]
    shared: _Shared

    def run_process(self, ranks: Sequence[int], report: Connection) -> None:
        os.environ.clear()
        os.environ.update(self.environment)
        # At the default threshold, collections take a sixth of the time of importing PyTorch.
        gc.set_threshold(200_000)
        with ThreadPoolExecutor(len(ranks)) as threads:
            report.send(dict(zip(ranks, threads.map(self.run_rank, ranks), strict=True)))

    def run_rank(self, rank: int) -> tuple[Any, str | None]:
        """The result, and the traceback of a failure."""
        try:
            # First, so that r4d finds the HIP runtime of a torch which the body's module imports.
            body, arguments = pickle.loads(self.pickled_call)
            if self.on_gpu and not gpu_count():
                raise Error("there is no GPU; `python -m r4d doctor` says more")
            gpus = self.gpus or range(gpu_count() if self.on_gpu else 0)
            device = Gpu(gpus[rank % len(gpus)]) if self.on_gpu else Cpu()
            return body(Rank(rank, self.world, device, self.shared), *arguments), None
        except threading.BrokenBarrierError:
            return None, "another rank failed or never came"
        except BaseException:
            self.shared.barrier.abort()
            return None, traceback.format_exc()


def run_ranks(
    body: Callable[..., Any],
    world: int,
    *arguments: Any,
    on_gpu: bool,
    gpus: Sequence[int] = (),
    threads: bool = False,
    environment: dict[str, str] | None = None,
    patience: float | None = 300,
    victim: int | None = None,
) -> list[Any]:
    """Each rank's result of `body(Rank, *arguments)`. Ranks share GPUs if there are too few.

    `gpus` are the ordinals to use, by default all.

    Ranks that take longer than `patience` seconds are killed. That is not safe under MPS, so pass
    None there. The process of rank `victim` is expected to die, and then its result is None. It
    must die outside `barrier` and `exchange`, which hold a lock, and no rank may call them later.
    """
    settings = {
        **os.environ,
        "R4D_PLATFORM": "host" if not on_gpu else "auto" if asks_for_cpu() else _named_platform(),
        **(_QUEUES_FOR_THREADS if threads else {}),
        **(environment or {}),
    }
    call = pickle.dumps((body, arguments))
    job = _Job(call, world, on_gpu, gpus, settings, _Shared(world, patience))
    running, ranks_of = {}, {}
    for ranks in [range(world)] if threads else [[rank] for rank in range(world)]:
        reader, writer = _PROCESSES.Pipe(duplex=False)
        running[reader] = _PROCESSES.Process(
            target=job.run_process, args=(ranks, writer), daemon=True
        )
        ranks_of[reader] = ranks
        running[reader].start()
        writer.close()

    outcomes: dict[int, tuple[Any, str | None]]
    outcomes = dict.fromkeys(range(world), (None, "it died, or ran out of time"))
    pending = list(running)
    while pending and (ready := wait(pending, patience)):
        for reader in [reader for reader in pending if reader in ready]:
            pending.remove(reader)
            try:
                outcomes.update(reader.recv())
            except EOFError:
                if victim is not None and ranks_of[reader] == [victim]:
                    outcomes[victim] = None, None
                else:
                    job.shared.barrier.abort()
    for reader, process in running.items():
        if reader in pending:
            process.kill()
        process.join()
    if failures := [f"rank {rank}: {why}" for rank, (_, why) in outcomes.items() if why]:
        raise Error("\n".join(failures))
    return [result for result, _ in outcomes.values()]
