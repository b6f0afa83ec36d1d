"""The kernel source under the seeded scheduler of tests/scheduler/, and that it can find bugs."""

import os
import re
import shutil

import pytest

from kernel_builds import FLAGS, KERNELS, build_kernels
from programs import ROOT, attempt, output

SCHEDULES = int(os.environ.get("R4D_TEST_SCHEDULES", 5000))
PLATFORM = ["-I", ROOT / "tests", '-DR4D_TEST_PLATFORM="scheduler/platform.h"']

# The kernels to run, a file, and its changes. Few of these show unless a rank or a store is late.
BUGS = {
    "the wrong Lamport stage is cleaned": (
        ["allreduce_lamport"],
        "sync/lamport.h",
        {
            "store_relaxed(stage_in(lane) + i, Pack{});": """
                const int packs = (round_.launch.lamport_bytes + round_.launch.lamport_bytes / 8) / 16;
                store_relaxed(stage_in(lane) + i, Pack{});
                store_relaxed(stage_in(lane) + i + (round_.parity() ? -packs : packs), Pack{});"""
        },
    ),
    "each block keeps its own slot parity": (
        ["allreduce_flag"],
        "sync/flag.h",
        {
            "u32 steps_ = 0;": """
                u32* uses_ = reinterpret_cast<u32*>(launch().seq) + MAX_BLOCKS + slice_;
                u32 parity_ = load_local(uses_) % 2, steps_ = 0;""",
            "R4D_FN ~Flags() {": "~Flags() { if (thread() == 0) store_local(uses_, parity_ + 1);",
            "round_.parity() * launch().scratch_bytes": "parity_ * launch().scratch_bytes",
        },
    ),
    "a broadcast reuses a slot before its acknowledgement": (
        ["broadcast_chunked"],
        "sync/flag.h",
        {"step % 2 * launch().channels + slice_": "slice_"},
    ),
    "readers of a shared input do not acknowledge it": (
        ["allreduce_flag"],
        "allreduce_flag.cu",
        {"return !channel.reads_remotely() || channel.barrier(false);": "return true;"},
    ),
    "a flag has no fence before it": (
        ["all_gather_direct"],
        "sync/flag.h",
        {"after_writes ? fence_and_store": "false ? fence_and_store"},
    ),
    "a tile is discarded while a thread still reads it": (
        ["reduce_scatter_direct"],
        "sync/flag.h",
        {"#if R4D_HAS_DISCARD\n    sync_block();": "#if R4D_HAS_DISCARD"},
    ),
    "a discard takes a line that is partly a neighbour's": (
        ["reduce_scatter_direct"],
        "sync/flag.h",
        {"at + kLineBytes <= bytes": "at < bytes"},
    ),
    "half a pack vouches for the other": (
        ["all_gather_lamport"],
        "sync/lamport.h",
        {"is_plain &= !has_reserved(got[k]);": "is_plain &= !is_reserved(got[k], 0);"},
    ),
    "a reader misses that its peer gave up": (
        ["all_gather_direct"],
        "sync/flag.h",
        {"pulls_ && !after_writes ? round_.notice() : 0": "0"},
    ),
    "a rank takes sums from a reader whose peer gave up": (
        ["allreduce_twoshot"],
        "sync/flag.h",
        {"&& !after_writes ?": "?", "pulls_ && after_writes ? round_.notice() : notice": "notice"},
    ),
    "a sampler's tile is counted before its candidates have landed": (
        ["sample_top32"],
        "sample_top32.cu",
        {"    fence_local();\n    is_last": "    is_last"},
    ),
    "a peer that finished first counts as a fault": (
        ["allreduce_lamport"],
        "sync/fault.h",
        {"if (events >> awaited & 1) kind": "kind"},
    ),
    "overlapping launches go unnoticed": (
        ["agree"],
        "sync/round.h",
        {"if (int32_t(others_) > 0) fail(FAULT_OVERLAP, rank());": ""},
    ),
}


@pytest.fixture(scope="module")
def explore(tmp_path_factory):
    program = tmp_path_factory.mktemp("scheduler") / "explore"
    sources = sorted((ROOT / "tests/scheduler").glob("*.cpp"))
    # The fortified longjmp refuses to change stacks.
    options = ["-O1", "-U_FORTIFY_SOURCE", "-rdynamic", "-I", ROOT / "kernels"]
    output("c++", *FLAGS, *options, *PLATFORM, *sources, "-ldl", "-o", program)
    return program


def simulated(kernels, tmp_path, **options):
    sources, wrap = [f"{name}.cu" for name in kernels], "-Wl,--wrap=__tls_get_addr"
    return build_kernels(tmp_path / "kernels.so", sources, *PLATFORM, wrap, **options)


def test_every_schedule_gives_the_right_result_or_the_right_error(explore, tmp_path):
    library, tallies = simulated(KERNELS, tmp_path), []
    for first in range(0, SCHEDULES, 5000):
        printed = output(explore, library, str(first), "5000", *KERNELS)
        tallies.append({kind: int(n) for kind, n in re.findall(r"(\w+) (\d+)", printed)})
        assert min(tallies[-1].values()) > 200, printed
    print({kind: sum(tally[kind] for tally in tallies) for kind in tallies[0]})


@pytest.mark.parametrize("bug", BUGS)
def test_it_catches_a_bug_that_is_put_back_in(explore, bug, tmp_path):
    kernels, file, changes = BUGS[bug]
    folder = shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    source = (folder / file).read_text()
    for right, wrong in changes.items():
        assert source.count(right) == 1, f"{file} has changed; put this bug in anew"
        source = source.replace(right, wrong)
    (folder / file).write_text(source)
    done = attempt(explore, simulated(kernels, tmp_path, folder=folder), "0", "20000", *kernels)
    print(done.stdout)
    assert done.returncode == 1
    # Any other complaint would mean that the change broke more than it was meant to.
    assert re.match(r"seed \d+: (a (wrong )?result|a mailbox|rank \d ends with)", done.stdout)
