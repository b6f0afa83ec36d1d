"""Workloads for the plain collectives: the data, the calls, and the expected result."""

import math

import torch

from r4d.testing.timing import REPLAYS, Workload, calls_in_replay

from . import kernels
from .cases import Case
from .contenders import Contender

_CHAIN_STEPS = 64
# Consecutive steps have different inputs, so that a stale read makes the total wrong.
_CHAIN_FACTORS = (1.0, -2.0, 4.0, -8.0)
# Sums that start at this scale may double so many times before bf16 or fp32 overflows.
_TINY, _DOUBLINGS = 2.0**-120, 230


def for_collective(contender: Contender, case: Case) -> Workload:
    if case.op == "chain":
        return _chain(contender, case)
    return (_in_place if contender.in_place else _plain)(contender, case)


def _plain(contender: Contender, case: Case) -> Workload:
    fixture, me = contender.fixture, contender.fixture.me
    x, out = contender.views(case)
    inputs, collective = fixture.inputs[case.dtype][:, : len(x)], contender.collective(case, x, out)
    x.copy_(inputs[me.rank])
    if case.op == "all_gather":
        expected = inputs.reshape(-1)
    elif case.op == "broadcast":
        expected = inputs[0]
    else:
        first = me.rank * len(out) if case.op == "reduce_scatter" else 0
        expected = fixture.sums[case.dtype][first : first + len(out)]
    is_root = case.op == "broadcast" and me.rank == 0
    return Workload(
        calls_in_replay(case.size, me.world),
        lambda _: collective(x, out),
        lambda: out.copy_(x) if is_root else out.fill_(math.nan),
        lambda: not torch.equal(out, expected),
    )


def _in_place(contender: Contender, case: Case) -> Workload:
    """Each call multiplies the values by the rank count, so they start tiny.

    Where they would still overflow in a sample, the calls are divided among a few arrays.
    """
    fixture, me = contender.fixture, contender.fixture.me
    x, _ = contender.views(case)
    collective, calls = contender.collective(case, x, x), calls_in_replay(case.size, me.world)
    calls_each = int(_DOUBLINGS / math.log2(me.world)) // REPLAYS
    count = math.ceil(calls / calls_each)
    block = contender.arrays[0][: count * case.size].view(x.dtype).view(count, len(x))
    parts = block.unbind()
    mine, sums = fixture.inputs[case.dtype][me.rank, : len(x)], fixture.sums[case.dtype][: len(x)]
    tiny = mine * _TINY

    def is_wrong() -> bool:
        # Later sums round in the contender's own way, so only a first one can be compared exactly.
        is_plausible = bool((block.isfinite() & (block.sign() == sums.sign())).all())
        x.copy_(mine)
        me.barrier()
        collective(x, x)
        return not (torch.equal(x, sums) and is_plausible)

    def call(index: int) -> None:
        part = parts[index // calls_each]
        collective(part, part)

    return Workload(calls, call, lambda: block.copy_(tiny), is_wrong)


def _chain(contender: Contender, case: Case) -> Workload:
    fixture = contender.fixture
    x, out = contender.views(case)
    out = x if contender.in_place else out
    collective = contender.collective(case, x, out)
    source = fixture.inputs[case.dtype][fixture.me.rank, : len(x)]
    result = fixture.sums[case.dtype][: len(x)] if contender.communicates else source
    totals = torch.empty(len(x), dtype=torch.float32, device=fixture.device)

    def step(index: int) -> None:
        factor = _CHAIN_FACTORS[index % len(_CHAIN_FACTORS)]
        kernels.produce(source, x, factor, fixture.stream)
        collective(x, out)
        kernels.consume(out, totals, 1 / factor, fixture.stream)

    return Workload(
        _CHAIN_STEPS,
        step,
        lambda: (x.fill_(math.nan), out.fill_(math.nan), totals.fill_(0)),
        lambda: not torch.equal(totals, result.float() * (_CHAIN_STEPS * REPLAYS)),
    )
