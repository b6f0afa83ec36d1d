"""One rank of `python -m r4d bench`. Sizes and bandwidths are defined as in nccl-tests."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import r4d
from r4d.torch import Collectives

from ..testing import timing
from ..testing.kernels import NEVER_DECLINE, offered
from ..testing.ranks import Rank
from ..testing.torch_group import join
from . import crossovers

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_MICROSECONDS_A_REPLAY = 5000
Call = Callable[[], object]


def _calls_in_replay(me: Rank, call: Call, size: int) -> int:
    """Fewer than usual if calls are slow, as on a CPU or on a GPU that the ranks time-slice."""
    probe = timing.Workload(1, lambda _: (call(), me.device.synchronize()))
    (once,) = timing.measure(me, [probe], timing.HostClock(), samples=1)
    affordable = max(1, int(_MICROSECONDS_A_REPLAY / once.microseconds))
    return min(affordable, timing.calls_in_replay(size, me.world))


def _measure(
    me: Rank,
    comm: r4d.Communicator,
    any_kernel: r4d.Communicator,
    op: str,
    size: int,
    dtype: torch.dtype,
) -> dict[str, Any]:
    """Times `comm`'s own choice, the fallback, and each kernel that `any_kernel` offers."""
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
        "allreduce": lambda kernel: any_kernel.all_reduce(out, out, kernel=kernel),
        "reduce_scatter": lambda kernel: any_kernel.reduce_scatter(x, out, kernel=kernel),
        "all_gather": lambda kernel: any_kernel.all_gather(x, out, kernel=kernel),
        "broadcast": lambda kernel: any_kernel.broadcast(out, kernel=kernel),
    }
    bus_factor = {"allreduce": 2 * (world - 1) / world, "broadcast": 1}.get(op, (world - 1) / world)

    def reset() -> object:
        return out.fill_(float("nan")) if is_sharded else out.copy_(x)

    def results(call: Call) -> dict[str, Any]:
        def errors() -> int:
            # Repeated in-place sums overflow, so the check makes one more, of fresh inputs.
            if op == "allreduce":
                reset()
                call()
            return int((out != expected).sum())

        reset()
        workload = timing.Workload(
            _calls_in_replay(me, call, size), lambda _: call(), reset, errors
        )
        clock = timing.DeviceClock() if x.is_cuda else timing.HostClock()
        ((microseconds, wrong, samples),) = timing.measure(me, [workload], clock)
        algbw = size / microseconds / 1e3
        return {
            "time_us": microseconds,
            "algbw": algbw,
            "busbw": algbw * bus_factor,
            "wrong": sum(wrong),
            "samples_us": samples,
        }

    ours, fallback = map(results, calls[op])
    kernels = {
        name: results(functools.partial(forced[op], name))
        for name in offered(any_kernel, op, dtype=dtype, numel=len(x))
    }
    comm.check()
    any_kernel.check()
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
    forms: dict[str, Callable[[int], object]] = {
        "Communicator with out=": lambda _: comm.all_reduce(x, out),
        "Communicator": lambda _: comm.all_reduce(x),
        "Collectives with out=": lambda _: collectives.all_reduce(x, out),
        "Collectives": lambda _: collectives.all_reduce(x),
        "torch.neg (no collective)": lambda _: torch.neg(x, out=out),
        "fallback": lambda _: dist.all_reduce(out),
    }
    # So few calls fit in the GPU's launch queue, so none of them waits for the GPU.
    workloads = [timing.Workload(32, call) for call in forms.values()]
    timings = timing.measure(me, workloads, timing.HostClock())
    comm.check()
    return {name: result.microseconds for name, result in zip(forms, timings, strict=True)}


def run(
    me: Rank, folder: str, ops: Sequence[str], sizes: Sequence[int], dtype: str
) -> dict[str, Any]:
    device = join(me, folder)
    timing.use_stream(me.device)
    on_gpu, rows, closer_rows = device.type == "cuda", [], []
    cases = [(op, size) for op in ops for size in sizes]

    def announce(step: str, op: str, size: int) -> None:
        if me.rank == 0:
            print(f"[{step}] {op}, {size} bytes", file=sys.stderr, flush=True)

    with (
        Collectives(device=device) as collectives,
        # It offers every kernel that can serve here, whatever the present tuning would decline.
        r4d.Communicator(
            me.rank, me.world, device, exchange=me.exchange, exact=False, tuning=NEVER_DECLINE
        ) as any_kernel,
    ):
        comm = collectives.communicator or r4d.Communicator(
            me.rank, me.world, device, exchange=me.exchange
        )
        for number, (op, size) in enumerate(cases, 1):
            announce(f"{number}/{len(cases)}", op, size)
            rows.append(_measure(me, comm, any_kernel, op, size, _DTYPES[dtype]))
        # All ranks have the same times, and so come to the same sizes.
        for op, size in crossovers.worth_a_closer_look(rows):
            announce("near a crossover", op, size)
            closer_rows.append(_measure(me, comm, any_kernel, op, size, _DTYPES[dtype]))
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
