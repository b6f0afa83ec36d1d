"""The benchmarks' timing method, and the arithmetic of their report."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from r4d.testing.ranks import run_ranks
from r4d.testing.timing import REPLAYS, HostClock, Workload, measure

KIB, MIB = 1 << 10, 1 << 20
SMALL = "| allreduce, up to 128 KiB | r4d |"
FLOOR = "| allreduce, up to 16 KiB | r4d |"


def record(contender, time, size=KIB, ranks=2, dtype="bf16", variant=""):
    outcome = {"status": "ok", "us": time, "blocks": 33}
    return {
        **{"ranks": ranks, "gpus": 1, "card": "card", "sms": 132, "op": "allreduce"},
        **{"contender": contender, "variant": variant, "dtype": dtype, "size": size},
        **({"status": time, "why": "a reason"} if isinstance(time, str) else outcome),
    }


def contenders(ours, nccl, symmetric, torch, **case):
    times = {"r4d": ours, "nccl": nccl, "nccl-symmetric": symmetric, "torch": torch}
    return [record(name, time, **case) for name, time in times.items()]


@pytest.fixture
def lines(tmp_path):
    def starting_with(start, records):
        path = tmp_path / "records.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        command = [sys.executable, "-m", "benches.report", path]
        report = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
        return "\n".join(line for line in report.splitlines() if line.startswith(start))

    return starting_with


def test_the_worst_case_in_range_decides_against_the_fastest_peer(lines):
    records = contenders(1, 9, 3, 4) + contenders(9, 9, 9, 9, size=512 * KIB)
    assert "met: 3.00 (1 KiB bf16, nccl-symmetric)" in lines(SMALL, records)
    records += contenders(2, 9, 8, 7, size=128 * KIB, dtype="fp32")
    records.append(record("torch", 3, size=128 * KIB, dtype="fp32", variant="other"))
    assert "**missed**: 1.50 (128 KiB fp32, torch)" in lines(SMALL, records)


def test_the_host_transport_has_targets_of_its_own(lines):
    records = contenders(4, 9, 3, 3)
    host = "| allreduce, up to 16 KiB, through host memory | r4d |"
    assert "missed" in lines(SMALL, records) and not lines(host, records)
    records[0]["link"] = "host"
    assert "met: 2.25 (1 KiB bf16, nccl)" in lines(host, records) and not lines(SMALL, records)


def test_the_floor_is_a_limit_from_above(lines):
    records = [record("r4d", 3), record("floor", 2), record("floor", 4, variant="other")]
    assert "met: 1.50 (1 KiB" in lines(FLOOR, records)
    records += [record("r4d", 4, size=16 * KIB), record("floor", 2, size=16 * KIB)]
    assert "**missed**: 2.00 (16 KiB" in lines(FLOOR, records)


def test_eight_ranks_need_only_be_ahead_but_of_every_peer_that_runs(lines):
    records = [r for n in (4, 8) for r in contenders(10, 20, 11, "skipped", ranks=n)]
    cells = (
        "| **missed**: 1.10 (1 KiB bf16, nccl-symmetric) | met: 1.10 (1 KiB bf16, nccl-symmetric) |"
    )
    assert lines(SMALL, records).endswith(cells)


@pytest.mark.parametrize(
    "records",
    [
        contenders(1, 9, 9, "failed"),
        contenders(1, 9, 9, 9)[:-1],
        [*contenders(1, 9, 9, 9), record("torch", "failed", variant="other")],
        contenders(1, 9, 9, 9) + contenders("failed", 9, 9, 9, size=4 * KIB),
    ],
)
def test_a_missing_time_meets_no_target(lines, records):
    assert "**incomplete**" in lines(SMALL, records)


def test_a_later_record_replaces_an_earlier_one(lines):
    records = [record("r4d", 1), record("r4d", 2.5)]
    assert lines("| 2 | r4d |", records) == "| 2 | r4d | 2.50 |\n| 2 | r4d | 25% |"


class ScriptedClock(HostClock):
    def __init__(self, times):
        self.stop = iter(times).__next__


def scripted_timing(me):
    """Each rank has the slower time in some samples. Rank 1's result is wrong."""
    calls = []
    workload = Workload(2, calls.append, calls.clear, lambda: me.rank, steps=5)
    times = [[1, 9, 3, 1, 1], [2, 1, 1, 4, 5]][me.rank]
    (timing,) = measure(me, [workload], ScriptedClock(30 * time for time in times))
    return timing, calls


def test_a_time_is_the_median_of_the_slowest_ranks_samples():
    timing = 4, [0, 1], [2, 3, 4, 5, 9]
    assert run_ranks(scripted_timing, 2, on_gpu=False) == [(timing, [0, 1] * REPLAYS)] * 2


def test_a_rival_is_compared_at_each_size(lines):
    records = [record("r4d-bare", 2), record("flag-push", 5)]
    assert "| 2 | r4d-bare | 2.50 |" in lines("| 2 | r4d-bare |", records)


def test_a_slow_norm_through_host_memory_misses_only_if_select_takes_it(lines):
    def norms(rows, time, chosen):
        pair = record("r4d", time, rows), record("nccl", 10, rows)
        return [each | {"op": "norm", "link": "host", "select": chosen} for each in pair]

    start, short = "| norm, up to 128 rows, through host memory |", norms(1, 5, "a_kernel")
    assert "met: 2.00 (1 row bf16, nccl)" in lines(start, short + norms(32, 20, None))
    assert "**missed**: 0.50 (32 rows bf16, nccl)" in lines(
        start, short + norms(32, 20, "a_kernel")
    )
