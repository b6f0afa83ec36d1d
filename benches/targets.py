"""What r4d aims for, and how near a run came."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from .cases import KIB, MIB, PEERS, UNEVEN_OPS, Case
from .records import Results

_NCCL, _FLOOR = ("nccl", "nccl-symmetric"), ("floor",)
# Longer messages have no target, since on one GPU their times depend on the shared L2 cache.
_SMALL, _TINY, _MEDIUM = (0, 128 * KIB), (0, 16 * KIB), (0, MIB)
# From this many ranks on, most targets are only to be faster than every peer.
MANY_RANKS = 8


@dataclass(frozen=True)
class Target:
    op: str
    sizes: tuple[int, int]
    ours: str
    rivals: tuple[str, ...]
    ratio: float
    """A minimum for the fastest rival's time over ours, or a maximum for ours over the floor's."""
    through_host: bool = False
    """Whether it is for the host transport, beside NCCL's SHM transport, or for any other."""
    holds_at_many_ranks: bool = False
    may_decline: bool = False
    """Whether it holds only for the calls that `select` takes."""

    @property
    def is_limit(self) -> bool:
        return self.rivals == _FLOOR


TARGETS = (
    Target("allreduce", _SMALL, "r4d", PEERS, 2),
    Target("allreduce", _TINY, "r4d-bare", _FLOOR, 1.5),
    Target("allreduce", _TINY, "r4d", _FLOOR, 1.5),
    *(
        Target(op, _SMALL, ours, _NCCL, 1.5)
        for op in ("reduce_scatter", "all_gather")
        for ours in ("r4d", "r4d-registered")
    ),
    Target("broadcast", _MEDIUM, "r4d", ("nccl",), 1),
    Target("chain", _SMALL, "r4d", PEERS, 1),
    Target("chain", _SMALL, "r4d-registered", PEERS, 1),
    *(
        Target(op, sizes, "r4d", ("nccl",), ratio, holds_at_many_ranks=True)
        for op in (*UNEVEN_OPS, "all_to_all")
        for sizes, ratio in ((_SMALL, 2), ((0, 8 * MIB), 1))
    ),
    Target("gather-last", (0, 8 * MIB), "r4d", ("r4d-first",), 0.91, holds_at_many_ranks=True),
    Target("allreduce", _TINY, "r4d", ("nccl",), 2, through_host=True),
    Target("allreduce", (128 * KIB, 64 * MIB), "r4d", ("nccl",), 1.2, through_host=True),
    Target("compressed", (MIB, 64 * MIB), "r4d", ("nccl",), 2, through_host=True),
    *(
        Target(op, (0, 8 * MIB), "r4d", ("nccl",), 1, through_host=True)
        for op in ("reduce_scatter", "all_gather")
    ),
    Target("norm", (0, 128), "r4d", ("nccl",), 1, through_host=True, may_decline=True),
)


class Ratio(NamedTuple):
    value: float
    case: Case
    rival: str


class Score(NamedTuple):
    word: str
    """Met, missed, or incomplete, which means that nothing missed but some time is missing."""
    worst: Ratio | None


def judge(target: Target, results: Results, ranks: int) -> Score | None:
    """None if the target does not apply, or was not run."""
    links = {r.get("link") for timed in results[ranks].values() for r in timed.values()}
    if target.through_host != ("host" in links):
        return None
    if ranks >= MANY_RANKS and not target.holds_at_many_ranks:
        if target.is_limit or target.through_host:
            return None
        rivals = PEERS if target.op in ("allreduce", "chain") else _NCCL
        target = replace(target, rivals=rivals, ratio=1)
    least, most = target.sizes
    in_range = {
        case: contenders
        for case, contenders in results[ranks].items()
        if case.op == target.op and least <= case.size <= most
    }
    if not any(target.ours in contenders for contenders in in_range.values()):
        return None

    ratios, is_complete = [], True
    for case, contenders in in_range.items():
        if target.may_decline and contenders.get(target.ours, {}).get("select", "") is None:
            continue
        ours = contenders.get(target.ours, {}).get("us")
        rivals_records = [contenders.get(name, {"status": "failed"}) for name in target.rivals]
        times = [(r["us"], r["contender"]) for r in rivals_records if r["status"] == "ok"]
        is_complete &= bool(ours and times) and all(r["status"] != "failed" for r in rivals_records)
        if ours and times:
            theirs, rival = min(times)
            ratios.append(Ratio(ours / theirs if target.is_limit else theirs / ours, case, rival))
    if not ratios:
        return Score("incomplete", None)
    worst = max(ratios) if target.is_limit else min(ratios)
    if worst.value > target.ratio if target.is_limit else worst.value < target.ratio:
        return Score("missed", worst)
    return Score("met" if is_complete else "incomplete", worst)
