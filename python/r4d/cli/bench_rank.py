"""One rank of `python -m r4d bench`. Sizes and bandwidths are defined as in nccl-tests."""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import r4d
from r4d.torch import Collectives

from ..testing.ranks import Rank
from ..testing.torch_group import join
from . import crossovers

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_SECONDS_A_SAMPLE = 0.01
Call = Callable[[], object]


def _seconds(me: Rank, call: Call, on_gpu: bool) -> float:
    """The slowest rank's, which all ranks then know."""
    me.barrier()
    start = time.perf_counter()
    call()
    if on_gpu:
        torch.cuda.synchronize()
    return float(max(me.exchange(time.perf_counter() - start)))


def time_call(me: Rank, call: Call, on_gpu: bool) -> float:
    """Microseconds for one of many calls, on a GPU in a replayed graph."""

    def repeated(count: int) -> Call:
        def calls() -> None:
            for _ in range(count):
                call()

        if not on_gpu:
            return calls
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            calls()
        return lambda: graph.replay()

    once = min(_seconds(me, call, on_gpu) for _ in range(3))
    count = max(2, min(500, int(_SECONDS_A_SAMPLE / once)))
    run = repeated(count)
    return statistics.median(_seconds(me, run, on_gpu) for _ in range(5)) / count * 1e6


def _measure(
    me: Rank,
    comm: r4d.Communicator,
    forcer: r4d.Communicator,
    op: str,
    size: int,
    dtype: torch.dtype,
) -> dict[str, Any]:
    """Times `comm`'s own choice, the fallback, and each row that `forcer` offers."""
    world, device = me.world, torch.device(comm.device)
    is_sharded = op in ("reduce_scatter", "all_gather")
    count = max(1, size // dtype.itemsize // (world if is_sharded else 1))
    size = count * dtype.itemsize * (world if is_sharded else 1)

    def values(rank: int) -> torch.Tensor:
        # Small whole numbers, so that every order of addition gives the same sum.
        generator, numel = (
            torch.Generator(device).manual_seed(rank),
            count * (world if op == "reduce_scatter" else 1),
        )
        return torch.randint(-7, 8, (numel,), generator=generator, device=device, dtype=dtype)

    x = values(me.rank)
    if op == "all_gather":
        expected = torch.cat([values(rank) for rank in range(world)])
    elif op == "broadcast":
        expected = values(0)
    else:
        expected = sum(map(values, range(1, world)), values(0)).view(-1, count)[
            me.rank if is_sharded else 0
        ]
    out = torch.empty_like(expected)
    # torch.distributed's all-reduce works only in place, so both sides do.
    calls: dict[str, tuple[Call, Call]] = {
        "allreduce": (lambda: comm.all_reduce(out, out), lambda: dist.all_reduce(out)),
        "reduce_scatter": (
            lambda: comm.reduce_scatter(x, out),
            lambda: dist.reduce_scatter_tensor(out, x),
        ),
        "all_gather": (
            lambda: comm.all_gather(x, out),
            lambda: dist.all_gather_into_tensor(out, x),
        ),
        "broadcast": (lambda: comm.broadcast(out), lambda: dist.broadcast(out, 0)),
    }
    forced: dict[str, Callable[[str], object]] = {
        "allreduce": lambda kernel: forcer.all_reduce(out, out, kernel=kernel),
        "reduce_scatter": lambda kernel: forcer.reduce_scatter(x, out, kernel=kernel),
        "all_gather": lambda kernel: forcer.all_gather(x, out, kernel=kernel),
    }
    bus_factor = {"allreduce": 2 * (world - 1) / world, "broadcast": 1}.get(op, (world - 1) / world)

    def figures(call: Call) -> dict[str, float]:
        out.fill_(float("nan")) if is_sharded else out.copy_(x)
        call()
        wrong = sum(me.exchange(int((out != expected).sum())))
        microseconds = time_call(me, call, x.is_cuda)
        algbw = size / microseconds / 1e3
        return {
            "time_us": microseconds,
            "algbw": algbw,
            "busbw": algbw * bus_factor,
            "wrong": wrong,
        }

    ours, fallback = map(figures, calls[op])
    offered = {v["name"] for v in forcer.explain(op, dtype=dtype, numel=len(x)) if v["ok"]}
    kernels = {
        # A broadcast has one row, and no way to force it.
        name: figures(functools.partial(forced[op], name)) if op in forced else ours
        for name in (row["name"] for row in r4d.kernels())
        if name in offered
    }
    comm.check()
    forcer.check()
    return {
        "op": op,
        "size": size,
        "count": count,
        "kernel": comm.select(op, dtype=dtype, numel=len(x)),
        "r4d": ours,
        "fallback": fallback,
        "input_bytes": x.nbytes,
        "kernels": kernels,
    }


def _eager_host_microseconds(
    me: Rank, collectives: Collectives, comm: r4d.Communicator
) -> dict[str, float]:
    x = torch.randn(8192, device=collectives.device).bfloat16()
    out = torch.empty_like(x)
    forms: dict[str, Call] = {
        "Communicator with out=": lambda: comm.all_reduce(x, out),
        "Communicator": lambda: comm.all_reduce(x),
        "Collectives with out=": lambda: collectives.all_reduce(x, out),
        "Collectives": lambda: collectives.all_reduce(x),
        "torch.neg (no collective)": lambda: torch.neg(x, out=out),
        "fallback": lambda: dist.all_reduce(out),
    }

    def sample(call: Call, count: int = 100) -> float:
        me.barrier()
        # The barrier has put this thread to sleep, which a decode loop never does.
        for _ in range(20):
            call()
        start = time.perf_counter()
        for _ in range(count):
            call()
        took = time.perf_counter() - start
        if x.is_cuda:
            torch.cuda.synchronize()
        return took / count * 1e6

    return {name: statistics.median(sample(call) for _ in range(5)) for name, call in forms.items()}


def run(
    me: Rank, folder: str, ops: Sequence[str], sizes: Sequence[int], dtype: str
) -> dict[str, Any]:
    device = join(me, folder)
    on_gpu, rows, closer_rows = device.type == "cuda", [], []
    cases = [(op, size) for op in ops for size in sizes]

    def announce(step: str, op: str, size: int) -> None:
        if me.rank == 0:
            print(f"[{step}] {op}, {size} bytes", file=sys.stderr, flush=True)

    with (
        Collectives(device=device) as collectives,
        # It offers every row that can serve here, whatever the present tuning would decline.
        r4d.Communicator(
            me.rank, me.world, device, exchange=me.exchange, exact=False, tuning="fallback_us=inf"
        ) as forcer,
    ):
        comm = collectives.communicator or r4d.Communicator(
            me.rank, me.world, device, exchange=me.exchange
        )
        for number, (op, size) in enumerate(cases, 1):
            announce(f"{number}/{len(cases)}", op, size)
            rows.append(_measure(me, comm, forcer, op, size, _DTYPES[dtype]))
        # All ranks have the same times, and so come to the same sizes.
        for op, size in crossovers.worth_a_closer_look(rows):
            announce("near a crossover", op, size)
            closer_rows.append(_measure(me, comm, forcer, op, size, _DTYPES[dtype]))
        eager = _eager_host_microseconds(me, collectives, comm)
    dist.destroy_process_group()
    gpus = min(me.world, torch.cuda.device_count()) if on_gpu else 0
    return {
        "version": r4d.__version__,
        "ranks": me.world,
        "hardware": f"{gpus} x {torch.cuda.get_device_name(device)} (link: {comm.link})"
        if on_gpu
        else "the CPU",
        "fallback": "NCCL" if on_gpu else "gloo",
        "dtype": dtype,
        "method": "graph replay" if on_gpu else "eager calls from Python",
        "rows": rows,
        "closer_rows": closer_rows,
        "eager_host_us": eager,
    }
