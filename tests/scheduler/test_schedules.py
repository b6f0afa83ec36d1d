"""The kernel source under the seeded scheduler of tests/scheduler/, and that it can find bugs."""

import os
import re
import shutil

import pytest

from kernel_builds import FLAGS, SPECS, build_kernels
from programs import ROOT, attempt, output

SCHEDULES = int(os.environ.get("R4D_TEST_SCHEDULES", 5000))
PLATFORM = ["-I", ROOT / "tests", '-DR4D_OTHER_PLATFORM="scheduler/platform.h"']

# The kernels to run, a file, and its changes. Few of these show unless a rank or a store is late.
BUGS = {
    "the wrong Lamport buffer is cleared": (
        ["allreduce_lamport"],
        "sync/lamport.h",
        {
            "{ clear(sender, i); });": """{
                const int other_copy = round_.parity() ? -32 : 32;
                clear(sender, i);
                store_relaxed(receive_place(sender, i) + other_copy, Pack{}); });"""
        },
    ),
    "each block keeps its own scratch parity": (
        ["allreduce_flag"],
        "sync/flag.h",
        {
            "u32 barriers_ = 0;": """
                u32* uses_ = reinterpret_cast<u32*>(launch().counters) + 2 * MAX_BLOCKS + channel_;
                u32 parity_ = load_local(uses_) % 2, barriers_ = 0;""",
            "R4D_FN ~Flags() {": "~Flags() { if (thread() == 0) store_local(uses_, parity_ + 1);",
            "round_.parity() * launch().scratch_bytes": "parity_ * launch().scratch_bytes",
        },
    ),
    "a broadcast reuses its scratch before its acknowledgement": (
        ["broadcast_chunked"],
        "sync/flag.h",
        {"step % 2 * launch().channels + channel_": "channel_"},
    ),
    "a broadcast's root waits for nobody": (
        ["broadcast_lamport"],
        "collectives/broadcast_lamport.cu",
        {"round.await_headers()": "void()"},
    ),
    "only the rank with a callback acknowledges a broadcast": (
        ["barrier_lamport", "broadcast_lamport"],
        "collectives/barrier_lamport.cu",
        {"any_awaits |= pack.word[0];": ""},
    ),
    "readers of a registered input do not acknowledge it": (
        ["allreduce_flag"],
        "collectives/allreduce_flag.cu",
        {"return !channel.reads_remotely() || channel.barrier(false);": "return true;"},
    ),
    "a flag has no fence before it": (
        ["all_gather_direct"],
        "sync/flag.h",
        {"after_writes || fences_zero_copy() ? fence_and_store": "false ? fence_and_store"},
    ),
    "a tile is discarded while a thread still reads it": (
        ["reduce_scatter_direct"],
        "sync/flag.h",
        {"MAY_DISCARD)) return;\n    sync_block();": "MAY_DISCARD)) return;"},
    ),
    "a discard takes a line that is partly a neighbour's": (
        ["reduce_scatter_direct"],
        "sync/flag.h",
        {"at + kLineBytes <= bytes": "at < bytes"},
    ),
    "half a pack is taken as proof of the other": (
        ["all_gather_lamport"],
        "sync/lamport_buffers.h",
        {" | (pack.word[3] < 2)": ""},
    ),
    "a reader misses that its peer gave up": (
        ["all_gather_direct"],
        "sync/flag.h",
        {"reads && !after_writes ? round_.load_abort_flag() : 0": "0"},
    ),
    "a rank takes sums from a reader whose peer gave up": (
        ["allreduce_twoshot"],
        "sync/flag.h",
        {
            "&& !after_writes ?": "?",
            "reads && after_writes ? round_.load_abort_flag() : early": "early",
        },
    ),
    "a sampler's tile is counted before its candidates have landed": (
        ["sample_top32_lamport"],
        "fused/sample_top32_lamport.cu",
        {"    fence_local();\n    is_last": "    is_last"},
    ),
    "a group's scale is taken before the whole group is normalised": (
        ["allreduce_rmsnorm_lamport"],
        "epilogue/rmsnorm.h",
        {"const {\n    sync_block();": "const {"},
    ),
    "the next row overwrites a row that is still being converted": (
        ["allreduce_rmsnorm_lamport"],
        "fused/norm_by_lamport.h",
        {"(launch, row);\n    sync_block();": "(launch, row);"},
    ),
    "a peer that finished first counts as a fault": (
        ["allreduce_lamport"],
        "sync/fault.h",
        {"if (events >> awaited & 1) kind": "kind"},
    ),
    "a fault does not stop the rank's later launches": (
        ["allreduce_lamport"],
        "sync/fault.h",
        {"if (!load_relaxed(abort_flag)) store_relaxed(abort_flag, word);": ""},
    ),
    "overlapping launches go unnoticed": (
        ["barrier_lamport"],
        "sync/round.h",
        {"others_ = add_local(": "add_local("},
    ),
    "a payload is used before all headers have come": (
        ["allreduce_lamport"],
        "sync/round.h",
        {"else {\n      await_headers();": "else {\n      sync_block();"},
    ),
    "a large block uses its payload before all headers have come": (
        ["allreduce_lamport"],
        "sync/round.h",
        {"polls_headers_ ? sync_block() : await_headers_compactly();": "sync_block();"},
    ),
    "a pull ends while a peer still reads": (
        ["allreduce_pull"],
        "sync/pull.h",
        {"poll_flag(done) >= pulls_": "poll_flag(done) + 1 >= pulls_"},
    ),
    "a pull in place overwrites what a peer has yet to read": (
        ["allreduce_pull"],
        "collectives/reduce_by_pulling.h",
        {"launch.input != launch.output || !pull.shares_input()": "true"},
    ),
    "a staged input is offered before it has landed": (
        ["allreduce_pull"],
        "sync/pull.h",
        {"!shares_input() | fences()": "fences()"},
    ),
    "a rank that has failed stages its input over what a late peer reads": (
        ["allreduce_pull"],
        "collectives/reduce_by_pulling.h",
        {"if (!round.failed())": ""},
    ),
    "a multimem sum misses that its peer gave up": (
        ["allreduce_multimem"],
        "collectives/multimem_tiles.h",
        {"/*reads_scratch=*/true": "false"},
    ),
    "a pull's reader misses that its peer gave up": (
        ["allreduce_pull"],
        "sync/pull.h",
        {"round.fail_if_set(abort_flag);": ""},
    ),
    "a pull passes on sums from a peer that gave up": (
        ["allreduce_twoshot_pull"],
        "sync/pull.h",
        {"if (kWrites) round.fail_if_set(round.load_abort_flag());": ""},
    ),
    "a two-shot norm's second trip lands on its first": (
        ["allreduce_rmsnorm_twoshot_lamport"],
        "fused/allreduce_rmsnorm_twoshot_lamport.cu",
        {"2 * row + trip": "2 * row"},
    ),
    "a kept sum is used after a peer's other kernel has overwritten it": (
        ["allreduce_rmsnorm_twoshot_lamport", "all_gather_lamport_multimem", "barrier_lamport"],
        "sync/lamport.h",
        {"return unless_failed(pack);": "return pack;"},
    ),
    "a send buffer's clears are never released": (
        ["all_gather_lamport_host"],
        "sync/host_round.h",
        {"fence_and_store(own.started()": "store_relaxed(own.started()"},
    ),
    "a send buffer is cleared while a peer still reads it": (
        ["all_gather_lamport_host"],
        "sync/host_round.h",
        {"number + HOST_SEGMENT_COPIES / 2": "number - 1"},
    ),
    "a host launch does not release another protocol's clears": (
        ["all_gather_lamport_host", "all_gather_lamport"],
        "sync/host_round.h",
        {"follows_other_ ? number": "false ? number"},
    ),
    "another protocol's round leaves no mark for the next host launch": (
        ["all_gather_lamport_host", "all_gather_lamport"],
        "sync/round.h",
        {"follows_other_protocol, 1u)": "follows_other_protocol, 0u)"},
    ),
    "an old escape word passes for a new one": (
        ["all_gather_lamport_host"],
        "sync/host_lamport.h",
        {"< 2 * number) return": "< 1) return"},
    ),
    "a host payload is used without its header": (
        ["all_gather_lamport_host"],
        "sync/host_lamport.h",
        {"is_signed & !has_escaped": "!has_escaped"},
    ),
    "a host flag has no fence before it": (
        ["all_gather_host"],
        "sync/host_flag.h",
        {"fence_and_store(flag_in(": "store_after_loads(flag_in("},
    ),
    "a host flag is taken from another call": (
        ["all_gather_host"],
        "sync/host_flag.h",
        {"polled == flag_value() :": "polled != 0 :"},
    ),
    "a host step is written over one that a peer still reads": (
        ["allreduce_twoshot_host"],
        "abi.h",
        {"HOST_PLACES = 3": "HOST_PLACES = 2"},
    ),
    "the next launch overwrites a scratch that a peer still reads": (
        ["all_gather_host"],
        "sync/host_buffers.h",
        {"(1 + turn % HOST_SCRATCH_COPIES)": "1"},
    ),
    "a rank with an empty shard waits for nobody": (
        ["reduce_scatterv_lamport"],
        "collectives/reduce_scatterv_lamport.cu",
        {"lamport.receive_nothing()": "void()"},
    ),
    "a pack is sent past the end of a short shard, and never cleared": (
        ["all_gatherv_lamport"],
        "collectives/all_gatherv_lamport.cu",
        {"if (own.exists()) lamport": "lamport"},
    ),
    "a long wait asks for the pack of a peer that sends none": (
        ["all_gatherv_lamport"],
        "sync/lamport.h",
        {"      if (!is_sent(half / 2)) continue;\n": ""},
    ),
    "codes are sent before the whole block has made them": (
        ["allreduce_twoshot_wht6"],
        "fused/sum_compressed.h",
        {"bool has_sums) {\n    sync_block();": "bool has_sums) {"},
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
    wrap = "-Wl,--wrap=__tls_get_addr"
    return build_kernels(tmp_path / "kernels.so", kernels, *PLATFORM, wrap, **options)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return simulated(SPECS, tmp_path_factory.mktemp("unchanged"))


def specs(kernels):
    fields = "op", "input", "output", "protocol", "shots", "zero_copy", "world_mask"
    flags = "is_for_floats", "is_in_host_memory", "is_compressed"

    def words(spec):
        return [*(str(spec[field]) for field in fields), *(str(int(spec[flag])) for flag in flags)]

    return [" ".join([name, *words(SPECS[name])]) for name in kernels]


def test_every_schedule_gives_the_right_result_or_the_right_error(explore, library):
    tallies = []
    for first in range(0, SCHEDULES, 5000):
        printed = output(explore, library, str(first), "5000", *specs(SPECS))
        tallies.append({kind: int(n) for kind, n in re.findall(r"(\w+) (\d+)", printed)})
        assert min(tallies[-1].values()) > 200, printed
    print({kind: sum(tally[kind] for tally in tallies) for kind in tallies[0]})


def test_a_host_launch_follows_another_protocol_while_the_call_number_wraps(explore, library):
    """Among all kernels, few schedules have this pair of launches at the wrap."""
    kernels = specs(["all_gather_lamport_host", "all_gather_lamport"])
    done = attempt(explore, library, "0", "20000", *kernels)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("bug", BUGS)
def test_it_catches_a_bug_that_is_put_back_in(explore, library, bug, tmp_path):
    kernels, file, changes = BUGS[bug]
    folder = shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    source = (folder / file).read_text()
    for right, wrong in changes.items():
        assert source.count(right) == 1, f"{file} has changed; put this bug in anew"
        source = source.replace(right, wrong)
    (folder / file).write_text(source)
    done = attempt(
        explore, simulated(kernels, tmp_path, folder=folder), "0", "20000", *specs(kernels)
    )
    print(done.stdout)
    assert done.returncode == 1
    # Any other complaint would mean that the change broke more than it was meant to.
    symptoms = r"a (wrong )?result|a flag|a store|rank \d ends with|no error|it hangs"
    found = re.match(rf"seed (\d+): ({symptoms})", done.stdout)
    assert found
    # The same seed must pass without the bug, or else the complaint is about something else.
    output(explore, library, found[1], "1", *specs(kernels))
