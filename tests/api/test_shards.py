"""What is particular to uneven shards, lists of arrays and `dim`.

The tests of every kernel, in this folder and in faults/, cover those kernels too.
"""

import itertools
import re

import numpy as np
import pytest

import r4d
import reference
from comm_fixture import KERNELS, KIB, MIB, Case, Fixture, connect
from graph_fixture import keep_log, run_logged
from guarded import POISON, Guarded

UNEVEN = [(op, kernel) for op in ("all_gatherv", "reduce_scatterv") for kernel in KERNELS[op]]


def extreme_sizes(me):
    """The longest case takes several launches of a Lamport kernel, or several steps."""
    fixture, ranks = Fixture(me, MIB, max_bytes=64 * KIB), range(me.world)
    one_has_all = [tuple(4 * (r == owner) for r in ranks) for owner in (0, me.world - 1)]
    patterns = [*one_has_all, (0,) * me.world, (4,) * me.world, tuple(4 * (r > 0) for r in ranks)]
    for (op, kernel), quarters, numel in itertools.product(UNEVEN, patterns, (8, 333, 40_000)):
        case = Case(op, "bf16", numel, quarters=quarters)
        fixture.check(case, kernel, in_place=fixture.seed // 2 % 2)
        fixture.check(case)
    fixture.close()


@pytest.mark.parametrize("world", [2, 3, 6])
@pytest.mark.quick
def test_empty_shards_and_one_rank_with_everything(place, world):
    place.run(extreme_sizes, world)


def along(me):
    fixture = Fixture(me, MIB, max_bytes=64 * KIB)
    shapes = [(2, 8), (7, 1), (3, 1001), (1000, 3), (5000, 8), (2, 20_008), (37, 1024)]
    for (op, kernel), (outer, numel) in itertools.product(UNEVEN, shapes):
        fixture.check(Case(op, "bf16", numel, outer=outer), kernel)
    for (op, kernel), dtype in itertools.product(UNEVEN, ["u8", "fp64"]):
        offsets = me.rank % 2, 1
        fixture.check(Case(op, dtype, 48, "max", outer=9), kernel, offsets=offsets)
    fixture.close()


@pytest.mark.parametrize("world", [1, 2, 4, 5])
@pytest.mark.quick
def test_runs_of_any_length_along_a_later_dimension(place, world):
    place.run(along, world)


@pytest.mark.sanitized
def test_runs_among_processes_which_compute_sanitizer_needs(processes):
    processes.run(along, 2)


def lists(me, fixture, columns, kernel=None):
    """Gathers arrays of these dtypes and row lengths, under one list of sizes."""
    sizes = [(3 * rank + len(columns)) % 5 * 7 for rank in range(me.world)]
    inputs, outputs, targets, expected = [], [], [], []
    for dtype, cols in columns:
        fixture.seed += 1
        lengths = enumerate(rows * cols for rows in sizes)
        shards = [reference.random_input(fixture.seed, rank, dtype, n) for rank, n in lengths]
        expected.append(b"".join(shards))
        source, target = (Guarded(me.device, len(expected[-1])) for _ in range(2))
        shape, where = (sizes[me.rank], cols), (dtype, fixture.ordinal)
        inputs.append(r4d.Array.at(source.put(shards[me.rank]), shape, *where))
        outputs.append(r4d.Array.at(target.blank(len(expected[-1])), (sum(sizes), cols), *where))
        targets.append(target)
    # Freeing or allocating may wait for a peer's kernel.
    me.barrier()
    got = fixture.comm.all_gatherv(inputs, sizes, outputs, kernel=kernel, stream=me.device.stream)
    assert [*map(id, got)] == [*map(id, outputs)]
    for k, (target, wanted) in enumerate(zip(targets, expected, strict=True)):
        reference.assert_same(target.get(), wanted, f"array {k} of {columns} by {kernel}")
    fixture.comm.check()
    me.barrier()


def several_lists(me):
    fixture = Fixture(me, KIB)
    experts = [("bf16", 512), ("fp32", 6), ("i32", 6)]
    many = [("u8", 0), ("u8", 3), ("i64", 0), ("fp16", 0), ("fp64", 1), *experts, ("u8", 0)]
    for columns, kernel in itertools.product([experts, many], [None, *KERNELS["all_gatherv"]]):
        lists(me, fixture, columns, kernel)
    fixture.close()


@pytest.mark.quick
def test_a_list_of_arrays_of_different_dtypes(place):
    place.run(several_lists, 3)


def counted(me, folder):
    with connect(me) as comm:
        log = keep_log(me, folder)
        sizes = [3, 1]
        comm.all_gatherv([np.ones((sizes[me.rank], k)) for k in range(1, 5)], sizes)
        comm.all_gatherv([np.ones((sizes[me.rank], k)) for k in range(1, 6)], sizes)
        comm.all_gatherv(np.ones(2), [2, 2])
        comm.all_gather(np.ones((3, 2)), dim=1)
    launches = re.findall(r"(all_gatherv?)_\w+ on (\d+) bytes", log())
    # The longest shards have 24, 48, 72, 96 and 120 bytes, and each counts in whole packs.
    in_lists = [("all_gatherv", "256"), ("all_gatherv", "256"), ("all_gatherv", "128")]
    assert launches == [*in_lists, ("all_gather", "16"), ("all_gatherv", "48")]


def test_four_arrays_take_one_launch_and_equal_shards_the_even_kernels(tmp_path):
    run_logged(counted, 2, tmp_path, on_gpu=False, R4D_LOG="debug")


def other_sizes(me):
    """Rank 1 differs, though its longest shard is as long as the others' is."""
    for op, kernel in [*UNEVEN, ("all_gatherv", None), ("reduce_scatterv", None)]:
        for usual, odd in [
            (Case(op, "fp32", 64, quarters=(4, 2, 1)), Case(op, "fp32", 64, quarters=(1, 2, 4))),
            (Case(op, "fp32", 64, quarters=(4, 4, 4)), Case(op, "fp32", 64, quarters=(4, 4, 3))),
            (Case(op, "fp32", 64, quarters=(4, 0, 0)), Case(op, "fp32", 64, quarters=(0, 0, 4))),
            (Case(op, "fp32", 64, outer=2), Case(op, "fp32", 32, outer=4)),
        ]:
            fixture = Fixture(me, 16 * KIB, max_bytes=64 * KIB)
            call, _ = fixture.prepare(odd if me.rank == 1 else usual, kernel)
            with pytest.raises(r4d.Mismatch, match="sizes"):
                call()
                me.device.synchronize()
                fixture.comm.check()
            assert set(fixture.target.get()) <= set(POISON)
            fixture.close()


def test_ranks_whose_sizes_differ_all_get_mismatch(place):
    place.run(other_sizes, 3)


def equal_bytes_in_other_rows(me):
    with connect(me) as comm, pytest.raises(r4d.Mismatch, match="sizes"):
        rows = 2 << me.rank
        comm.all_gatherv(np.ones((rows, 8 // rows)), [rows] * 2)


def test_equal_shards_of_other_sizes_are_a_mismatch_too(cpu):
    cpu.run(equal_bytes_in_other_rows, 2)


def like_numpy(me):
    generator, world, rank = np.random.default_rng(0), me.world, me.rank
    with connect(me) as comm:
        for shape in (6,), (3, 6), (6, 3, 12), (3, 0, 3), (0, 3), (1, 1, 3):
            inputs = generator.integers(-99, 99, (world, *shape)).astype(np.float32)
            for dim in range(-len(shape), len(shape)):
                joined = comm.all_gather(inputs[rank], dim=dim)
                np.testing.assert_array_equal(joined, np.concatenate(inputs, dim), strict=True)
                if shape[dim] % world == 0:
                    shard = comm.reduce_scatter(inputs[rank], op="min", dim=dim)
                    expected = np.split(inputs.min(0), world, dim)[rank]
                    np.testing.assert_array_equal(shard, expected, strict=True)

        sizes = np.array([2, 0, 5])
        for dtype in bool, np.int16, np.complex64, "S3":
            width = 7 * 3 * np.dtype(dtype).itemsize
            raw = generator.integers(2 if dtype is bool else 256, size=(world, width), dtype="u1")
            inputs = raw.view(dtype).reshape(world, 7, 3)
            shards = [x[:rows] for x, rows in zip(inputs, sizes, strict=True)]
            for got, expected in [
                (comm.all_gatherv(shards[rank], sizes), np.concatenate(shards)),
                (comm.all_gather(inputs[rank], dim=-1), np.concatenate(inputs, -1)),
                (comm.all_to_all(inputs[rank, :6]), np.concatenate(inputs[:, 2 * rank :][:, :2])),
            ]:
                assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
                assert got.tobytes() == expected.tobytes()


def test_shapes_and_dtypes_are_numpys(cpu):
    cpu.run(like_numpy, 3)


def refusals(me):
    """Only rank 0 makes the bad calls, so a launch would put the ranks out of step."""
    x, sizes, whole = np.ones((3, 4), np.float32), [3, 1], np.zeros((8, 4), np.float32)
    with connect(me) as comm:
        for words, call in [
            ("sizes gives rank 0 2 rows", lambda: comm.all_gatherv(x, [2, 1])),
            ("sizes adds up to 4 rows", lambda: comm.reduce_scatterv(x, sizes)),
            ("sizes gives rank 0 3 rows", lambda: comm.all_gatherv([x, x[:2]], sizes)),
            ("has shape \\(\\)", lambda: comm.all_gatherv(np.array(1.0), [1, 1])),
            ("not a number for each of 2", lambda: comm.all_gatherv(x, [3])),
            ("not a number for each of 2", lambda: comm.all_gatherv(x, None)),
            ("below zero", lambda: comm.reduce_scatterv(x, [4, -1])),
            ("not a whole number", lambda: comm.all_gatherv(x, [3, 1.5])),
            ("does not fit 64 bits", lambda: comm.all_gatherv(x, [3, 1 << 64])),
            ("the result is float32 \\(4, 4\\)", lambda: comm.all_gatherv(x, sizes, whole)),
            ("a list of 0 arrays", lambda: comm.all_gatherv([], sizes)),
            ("a list of 65 arrays", lambda: comm.all_gatherv([x] * 65, sizes)),
            ("out must be one too", lambda: comm.all_gatherv([x], sizes, whole[:4])),
            ("overlap", lambda: comm.all_gatherv(whole[1:4], sizes, whole[:4])),
            ("an earlier out", lambda: comm.all_gatherv([x, x], sizes, [whole[:4], whole[3:7]])),
            ("an earlier inp", lambda: comm.all_gatherv([whole[:3], x], sizes, [None, whole[2:6]])),
            ("overlaps", lambda: comm.all_gather(whole[:4], whole, dim=1)),
            ("overlaps", lambda: comm.all_to_all(whole, whole)),
            ("first dimension does not split", lambda: comm.all_to_all(x)),
            ("dimension 1 does not split", lambda: comm.reduce_scatter(x.T.copy(), dim=-1)),
            ("dim is 2, but x has shape", lambda: comm.all_gather(x, dim=2)),
            ("dim is -3", lambda: comm.reduce_scatter(x, dim=-3)),
            ("dim is 'last'", lambda: comm.all_gather(x, dim="last")),
        ][: 99 * (me.rank == 0)]:
            with pytest.raises(r4d.InvalidArgument, match=words):
                call()
        with pytest.raises(r4d.Unsupported, match="cannot reduce bool"):
            comm.reduce_scatterv(np.ones(4, bool), sizes)
        assert not whole.any()
        assert comm.all_gatherv(np.full(sizes[me.rank], me.rank), sizes).tolist() == [0, 0, 0, 1]


def test_a_size_that_does_not_fit_is_refused_before_any_launch(cpu):
    cpu.run(refusals, 2)


def test_explain_says_why_a_dtype_is_refused(monkeypatch):
    monkeypatch.setenv("R4D_PLATFORM", "host")
    verdicts = r4d.explain("reduce_scatterv", world_size=2, dtype="bool")
    assert verdicts and all("bool" in verdict["reason"] for verdict in verdicts)
