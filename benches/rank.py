"""One rank's share of a run: each contender in turn, through all of its cases."""

import sys
import time
from collections.abc import Iterator

from r4d.testing.ranks import Rank
from r4d.testing.timing import DeviceClock, HostClock, measure

from . import entries, peers, records
from .cases import Case
from .contenders import Contender
from .entries import Entry
from .fixture import Fixture
from .graphs import most_blocks
from .group import Failure, Group
from .records import Record

# Freeing a contender's memory could pull it from under a peer, or break a capture.
_KEPT: list[object] = []
# The host's clock is noisier than the GPU's, and these samples are short.
_HOST_SAMPLES = 31


def _measure(entry: Entry, contender: Contender, case: Case) -> Record:
    me, workload = contender.fixture.me, entry.workload(contender, case)
    notes: Record = {}
    if case.op == "launch":
        (timing,) = measure(me, [workload], HostClock(), _HOST_SAMPLES)
    elif case.op in ("chain", "sample"):
        # The widest kernel of these may not be the collective, so they get no block count.
        (timing,) = measure(me, [workload], DeviceClock())
    else:
        clock = DeviceClock(inspect=lambda graph: notes.update(blocks=most_blocks(graph)))
        (timing,) = measure(me, [workload], clock)
    contender.check()
    return records.outcome(timing, **notes, **contender.notes(case))


def _outcomes(me: Group, entry: Entry, fixture: Fixture) -> Iterator[tuple[Case, Record]]:
    contender = me.attempt(entry.make, fixture)
    _KEPT.append(contender)
    failures: dict[str, Failure] = {}
    for case in entry.cases:
        if isinstance(contender, Failure):
            outcome: Record | Failure = contender
        else:
            # After an error, the op's other cases would probably repeat it.
            outcome = failures.get(case.op) or me.attempt(_measure, entry, contender, case)
        if isinstance(outcome, Failure):
            if outcome.status == "failed":
                failures[case.op] = outcome
            outcome = outcome._asdict()
        yield case, outcome


def run(
    plain: Rank, path: str, cases: list[Case], chosen: list[str], by_kernel: bool, folder: str
) -> bool:
    """Appends the records to the file, and says whether all went well."""
    me, start = Group(plain), time.monotonic()
    fixture = Fixture(me, cases, folder)
    peers.configure(fixture)
    machine = records.Machine(me.world, fixture.gpus, fixture.card, fixture.sms)
    if by_kernel:
        planned = list(entries.each_kernel(me, cases, chosen))
    else:
        planned = [e for e in entries.comparison(me.world, cases) if e.contender in chosen]
    went_well = True
    for entry in [entry for entry in planned if entry.cases]:
        who = entry.contender, entry.variant
        for case, outcome in _outcomes(me, entry, fixture):
            went_well &= outcome["status"] != "failed"
            if me.rank == 0:
                records.append(path, machine, *who, case, outcome)
        if me.rank == 0:
            took, ops = time.monotonic() - start, dict.fromkeys(case.op for case in entry.cases)
            print(f"{me.world} ranks, {took:4.1f} s:", *who, f"({', '.join(ops)})", file=sys.stderr)
    me.barrier()
    return went_well
