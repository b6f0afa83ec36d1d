"""One rank's share of a run: each contender in turn, through all of its cases."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import r4d
from r4d.testing.ranks import Rank

from . import peers, trials
from .cases import Case
from .contenders import Bare, Communicator, Contender, Floor, Nothing
from .fixture import Fixture
from .team import Setback, Team
from .timing import time_in_graph

# Freeing a contender's memory could pull it from under a peer, or break a capture.
_KEPT: list[object] = []


class Entry(NamedTuple):
    contender: str
    variant: str
    """The best of a contender's variants counts."""
    make: Callable[[Fixture], Contender]
    cases: Sequence[Case]


def _field(world: int, cases: Sequence[Case]) -> Iterator[Entry]:
    """Those whose kernels have no deadline come last."""

    def of(*ops: str) -> list[Case]:
        return [case for case in cases if case.op in ops]

    sums = of("allreduce", "chain")
    yield Entry("r4d", "", partial(Communicator, is_registered=False), cases)
    yield Entry("r4d-registered", "", partial(Communicator, is_registered=True), cases)
    # PyTorch's two-shot works in place, which halves what the cache must hold.
    ours_in_place = partial(Communicator, is_registered=True, in_place=True)
    yield Entry("r4d-registered", "in place", ours_in_place, of("allreduce"))
    if world <= 3:
        yield Entry("r4d-bare", "", Bare, [case for case in sums if case.size <= Bare.MAX_BYTES])
    for threads in (128, 256, 1024):
        yield Entry("floor", f"{threads} threads", partial(Floor, threads=threads), of("allreduce"))
    yield Entry("floor", "no collective", Nothing, of("chain"))
    yield Entry("nccl", "", partial(peers.Nccl, is_symmetric=False), cases)
    windowed = [case for case in cases if case.op != "broadcast"]
    yield Entry("nccl-symmetric", "", partial(peers.Nccl, is_symmetric=True), windowed)
    nccl_in_place = partial(peers.Nccl, is_symmetric=True, in_place=True)
    yield Entry("nccl-symmetric", "in place", nccl_in_place, of("allreduce"))
    yield Entry("torch", "one-shot", partial(peers.Torch, is_two_shot=False), sums)
    yield Entry("torch", "two-shot", partial(peers.Torch, is_two_shot=True), sums)


def _rows(cases: Sequence[Case]) -> Iterator[tuple[str, Entry]]:
    """Each row gets its own communicator, since a failure ends one for good."""
    for row in r4d.kernels():
        if row["family"] not in ("oneshot", "multimem") and row["op"] != "broadcast":
            its = [case for case in cases if case.collective == row["op"]]
            for suffix in ("", "-registered"):
                make = partial(Communicator, is_registered=bool(suffix), row=row["name"])
                yield "r4d" + suffix, Entry(row["name"] + suffix, "", make, its)


def _measure(contender: Contender, case: Case) -> dict[str, object]:
    me, trial = contender.fixture.me, trials.trial(contender, case)
    microseconds, blocks = time_in_graph(me, trial)
    contender.check()
    if wrong := [rank for rank, right in enumerate(me.exchange(trial.is_right())) if not right]:
        return {"status": "failed", "why": f"WRONG RESULT on ranks {wrong}"}
    return {
        "status": "ok",
        "us": round(microseconds, 3),
        # A chain's widest kernel may be its producer.
        **({} if case.op == "chain" else {"blocks": blocks}),
        **contender.notes(case, trials.arrays(contender, case)[0]),
    }


def _outcomes(
    me: Team, contender: Contender | Setback, cases: Sequence[Case]
) -> Iterator[dict[str, object]]:
    failures: dict[str, Setback] = {}
    for case in cases:
        if isinstance(contender, Setback):
            outcome: dict[str, object] | Setback = contender
        else:
            # After an error, the op's other cases would probably repeat it.
            outcome = failures.get(case.op) or me.attempt(_measure, contender, case)
        if isinstance(outcome, Setback):
            if outcome.status == "failed":
                failures[case.op] = outcome
            outcome = outcome._asdict()
        yield {**case._asdict(), **outcome}


def run(
    plain: Rank, path: str, cases: list[Case], chosen: list[str], by_row: bool, folder: str
) -> bool:
    """Appends the records to the file, and says whether all went well."""
    me, start = Team(plain), time.monotonic()
    fixture = Fixture(me, cases, folder)
    peers.configure(fixture)
    machine = {"ranks": me.world, "gpus": fixture.gpus, "card": fixture.card, "sms": fixture.sms}
    named = _rows(cases) if by_row else ((e.contender, e) for e in _field(me.world, cases))
    went_well = True
    for entry in [entry for name, entry in named if name in chosen and entry.cases]:
        contender = me.attempt(entry.make, fixture)
        _KEPT.append(contender)
        who = {"contender": entry.contender, "variant": entry.variant}
        for outcome in _outcomes(me, contender, entry.cases):
            went_well &= outcome["status"] != "failed"
            if me.rank == 0:
                with open(path, "a") as file:
                    print(json.dumps({**machine, **who, **outcome}), file=file)
        if me.rank == 0:
            took = time.monotonic() - start
            print(f"{me.world} ranks, {took:4.1f} s:", *who.values(), file=sys.stderr, flush=True)
    me.barrier()
    return went_well
