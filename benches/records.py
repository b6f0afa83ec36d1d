"""The record format: a JSON object on each line, for one contender's variant on one case.

A record has the fields of `Machine` and `Case`, `contender`, `variant` and `status`. If the status
is "ok" it has `us`, the microseconds of one call. If it is "failed" or "skipped" it has `why`.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from r4d.testing.timing import Timing

from .cases import CONTENDERS, Case

Record = dict[str, Any]
# By rank count, then case, then contender.
Results = dict[int, dict[Case, dict[str, Record]]]


class Machine(NamedTuple):
    ranks: int
    gpus: int
    """Zero on the CPU platform."""
    card: str
    """The model of the GPU, or of the CPU."""
    sms: int


def outcome(timing: Timing, **notes: object) -> Record:
    microseconds, errors, _ = timing
    if wrong := [rank for rank, count in enumerate(errors) if count]:
        return {"status": "failed", "why": f"WRONG RESULT on ranks {wrong}"}
    return {"status": "ok", "us": round(microseconds, 3), **notes}


def append(
    path: str, machine: Machine, contender: str, variant: str, case: Case, outcome: Record
) -> None:
    who = {"contender": contender, "variant": variant}
    with open(path, "a") as file:
        print(json.dumps({**machine._asdict(), **who, **case._asdict(), **outcome}), file=file)


def _case(record: Record) -> Case:
    return Case(record["op"], record["dtype"], record["size"])


def read(path: str) -> list[Record]:
    """A later record replaces an earlier one of the same thing."""
    records = map(json.loads, Path(path).read_text().splitlines())
    return list({(r["ranks"], _case(r), r["contender"], r["variant"]): r for r in records}.values())


def best(records: Iterable[Record]) -> Results:
    """Each contender's fastest variant, or a failed one, which might have been faster."""
    order = ("failed", "ok", "skipped")
    results: Results = {}
    for record in sorted(records, key=lambda r: (order.index(r["status"]), r.get("us", 0))):
        by_contender = results.setdefault(record["ranks"], {}).setdefault(_case(record), {})
        by_contender.setdefault(record["contender"], record)
    return dict(sorted(results.items()))


def series(results: Results, ranks: int, op: str, dtype: str) -> dict[str, dict[int, Record]]:
    """By contender, then size."""
    found: dict[str, dict[int, Record]] = {}
    for case, by_contender in sorted(results[ranks].items()):
        if (case.op, case.dtype) == (op, dtype):
            for name, record in by_contender.items():
                found.setdefault(name, {})[case.size] = record
    return {name: found[name] for name in (*CONTENDERS, *sorted(found)) if name in found}


def hardware(records: Iterable[Record]) -> str:
    names = {
        f"{r['gpus']} x {r['card']} ({r['sms']} SMs)" if r["gpus"] else r["card"] for r in records
    }
    return "; ".join(sorted(names))
