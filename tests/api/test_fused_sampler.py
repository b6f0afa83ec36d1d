"""The top-32 sampler against its formula."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

import r4d
import sampler_reference as formula
from arena import Arena, fetch, rounded
from comm_fixture import MIB, connect, short_deadline
from programs import output


class Fixture:
    """Every rank draws the same whole vocabulary, and passes its own shard of it."""

    def __init__(self, me, capacity=8 * MIB, **options):
        self.me, self.random, self.arena = me, np.random.default_rng(5), Arena(me.device, capacity)
        self.comm = connect(me, **options)

    def shard(self, size, cuts=None):
        cuts = [0, *(cuts or sorted(self.random.integers(size + 1, size=self.me.world - 1))), size]
        return slice(cuts[self.me.rank], cuts[self.me.rank + 1])

    def keys(self, rows):
        return self.random.integers(-(2**63), 2**63, (rows, 3))

    def outputs(self, rows):
        shapes = [((rows,), "i32"), ((rows, 32), "i32"), ((rows, 32), "fp32"), ((rows,), "i32")]
        return r4d.Sampled(*(self.arena.blank(*shape) for shape in shapes))

    def markov(self, size, rank, mine, index="i32"):
        """The whole bias, and this rank's part. Even tokens are cached."""
        slots = np.where(np.arange(size) % 2, -1, self.random.integers(5, size=size))
        shapes = (5, size), (size, rank), (size, rank)
        cache, w1, w2 = (rounded(self.random.normal(0, 0.5, shape), "bf16") for shape in shapes)
        parts = (self.arena.put(part, "bf16") for part in (cache[:, mine], w1, w2[mine]))
        return (slots, cache, w1, w2), r4d.Markov(self.arena.put(slots, index), *parts)

    def prepare(self, logits, dtype, mine, keys, sample=None, **options):
        put, out = self.arena.put, self.outputs(len(logits))
        arrays = put(logits[:, mine], dtype), mine.start, put(keys, "i64")
        if np.ndim(options.get("temperature")):
            options["temperature"] = put(options["temperature"], "fp32")
        options.update(out=out, sample=None if sample is None else put(sample, "u8"))
        return lambda: self.comm.sample_top32(*arrays, **options, stream=self.me.device.stream), out

    def verify(self, out, logits, keys, sample=None, temperature=1.0, step=0):
        results = [fetch(array) for array in out]
        self.comm.check()
        for n, row in enumerate(logits):
            is_sampled = sample is None or sample[n]
            own = np.broadcast_to(temperature, len(logits))[n]
            formula.check_row(row, keys[n], is_sampled, own, step, *(x[n] for x in results))
        assert (
            len(
                set(
                    self.me.exchange(
                        hash(
                            tuple(np.concatenate([x.view("i4").ravel() for x in results]).tolist())
                        )
                    )
                )
            )
            == 1
        )
        return results

    def check(self, logits, dtype, cuts=None, keys=None, sample=None, **options):
        logits, keys = rounded(logits, dtype), self.keys(len(logits)) if keys is None else keys
        self.arena.clear(unaligned=self.me.rank % 2)
        call, out = self.prepare(
            logits, dtype, self.shard(logits.shape[1], cuts), keys, sample, **options
        )
        call()
        return self.verify(out, logits, keys, sample, **options)


def awkward_rows(random, size):
    normal, last = random.normal(0, 3, (16, size)), size - 1
    normal[0] = random.integers(3, size=size)
    normal[1] = random.choice([0.0, -0.0, -1.0], size)
    normal[2] = 7
    normal[3] = np.where(random.random(size) < 9 / size, normal[3], -np.inf)
    normal[4] = -np.inf
    normal[5, last], normal[6, 0], normal[7, size // 2] = np.nan, -np.nan, np.inf
    normal[8], normal[9] = np.arange(size) / 8, -np.arange(size) / 8
    normal[10] *= 1e-6
    normal[11] = random.choice([-60000, 60000], size)
    return normal


def awkward(me):
    fixture, few = Fixture(me), list(range(5, 4 + me.world))
    for dtype, size, cuts, temperature in [
        ("bf16", 3000, None, 0.7),
        ("fp16", 700, few, 1e-3),
        ("fp32", 9001, None, 50.0),
        ("fp32", 33, [0] * (me.world - 1), 1.0),
        ("bf16", 20, None, 1.0),
        ("bf16", 1, None, 1.0),
    ]:
        rows = awkward_rows(fixture.random, size)
        fixture.check(rows, dtype, cuts, temperature=temperature, step=2**32 + 5)
        fixture.check(rows, dtype, cuts, sample=np.arange(16) % 3 == 1, step=-1)
        # Fewer rows are cut into more tiles.
        for first, count in [(0, 1), (1, 2), (5, 1), (11, 5)]:
            fixture.check(rows[first : first + count], dtype, cuts)
    for rows in (0, 129, 300):
        fixture.check(fixture.random.normal(0, 2, (rows, 100)), "bf16")
    # A temperature for each row. A greedy row's does not matter.
    temperature = fixture.random.uniform(0.1, 3, 300).astype("f4")
    temperature[:10] = [0, -1, np.nan, np.inf, -0.0] * 2
    options = {"temperature": temperature, "sample": np.arange(300) > 4}
    errors = fixture.check(fixture.random.normal(0, 2, (300, 100)), "bf16", **options)[3]
    assert np.flatnonzero(errors).tolist() == [5, 6, 7, 8, 9]


@pytest.mark.parametrize("world", [1, 2, 3, 5])
def test_awkward_rows_and_shards(place, world):
    place.run(awkward, world)


def one_result(me):
    fixture, random = Fixture(me), np.random.default_rng(1)
    logits, keys = random.normal(0, 2, (3, 20_000)), random.integers(2**40, size=(3, 3))
    results = [fixture.check(logits, "bf16", keys=keys) for _ in range(3)]
    return {b"".join(array.tobytes() for array in result) for result in results}


@pytest.mark.sanitized
def test_any_sharding_gives_one_result_and_the_cpus(every_place, cpu):
    results = every_place.run(one_result, 3) + cpu.run(one_result, 1)
    assert len(set.union(*results)) == 1


def five_steps(me, size, cuts, rank, rows):
    fixture = Fixture(me, size * (4 * rank + 100) + MIB)
    fixture.arena.clear(unaligned=rank % 8 != 0)
    mine, keys = fixture.shard(size, cuts), fixture.keys(rows)
    whole, markov = fixture.markov(size, rank, mine, "i64" if rank % 8 else "i32")
    logits = rounded(fixture.random.normal(0, 2, (5, rows, size)), "bf16")
    previous = start = fixture.arena.blank((rows,), "i64")
    calls, outs = [], []
    for step in range(5):
        options = {"markov": markov, "previous": previous, "temperature": 0.7, "step": step}
        call, out = fixture.prepare(logits[step], "bf16", mine, keys, **options)
        calls, outs, previous = [*calls, call], [*outs, out], out.token
    replay = me.device.capture(lambda: [call() for call in calls])
    me.barrier()
    for turn in range(2):
        tokens = np.arange(rows) + 3 * turn
        me.device.write(start.address, tokens.tobytes())
        replay()
        for step, out in enumerate(outs):
            expected = formula.biased(logits[step], tokens, *whole)
            tokens = fixture.verify(out, expected, keys, temperature=0.7, step=step)[0]


@pytest.mark.parametrize(("world", "rank", "rows"), [(1, 40, 1), (2, 13, 4), (3, 64, 7)])
@pytest.mark.quick
def test_five_biased_steps_in_one_graph(place, world, rank, rows):
    place.run(five_steps, world, 5000, None, rank, rows)


@pytest.mark.gpu
def test_the_reference_workload(gpu):
    gpu.run(five_steps, 2, 129_280, [64_768], 256, 2)


def bad_indices(me):
    fixture = Fixture(me)
    mine, keys = fixture.shard(100, [50]), fixture.keys(5)
    (slots, *rest), markov = fixture.markov(100, 8, mine)
    slots[8] = 5
    markov = markov._replace(slot_of_token=fixture.arena.put(slots, "i32"))
    logits = rounded(fixture.random.normal(0, 1, (5, 100)), "bf16")
    previous = fixture.arena.put([-1, 100, 2**32 + 2, 8, 2], "i64")
    call, out = fixture.prepare(logits, "bf16", mine, keys, markov=markov, previous=previous)
    call()
    expected = formula.biased(logits, [2] * 5, slots, *rest)
    expected[:4] = np.nan
    fixture.verify(out, expected, keys)


def test_a_previous_token_or_slot_that_does_not_exist_poisons_only_its_row(place):
    place.run(bad_indices, 2)


def many_draws(me):
    fixture, draws = Fixture(me), 12_800
    logits = np.tile(rounded(fixture.random.normal(0, 0.7, 40), "fp32"), (draws, 1))
    keys = np.stack([np.full(draws, 99), np.arange(draws) % 4, np.arange(draws) // 4], axis=1)
    call, out = fixture.prepare(logits, "fp32", fixture.shard(40, [17]), keys)
    call()
    best = np.sort(np.argsort(-logits[0])[:32])
    expected = np.exp(logits[0, best]) / np.exp(logits[0, best]).sum() * draws
    counts = np.bincount(fetch(out.token), minlength=40)[best]
    assert counts.sum() == draws
    return ((counts - expected) ** 2 / expected).sum()


def test_the_draws_follow_the_softmax(place):
    # The points of chi-square, with 31 degrees of freedom, that cut off 0.1% on either side.
    assert all(12.2 < statistic < 61.1 for statistic in place.run(many_draws, 2))


def test_philox_gives_its_published_answers(root, tmp_path):
    source, library = tmp_path / "philox.cpp", tmp_path / "philox.so"
    source.write_text(
        '#include "epilogue/top32/philox.h"\n'
        'extern "C" unsigned word(r4d::Halves counter, r4d::u64 key, int k) {\n'
        "  return r4d::philox(r4d::bit_cast<r4d::Pack>(counter), key).word[k];\n}\n"
    )
    output("c++", "-std=c++17", "-shared", "-fPIC", "-I", root / "kernels", source, "-o", library)
    word = ctypes.CDLL(library).word
    word.argtypes, word.restype = [ctypes.c_uint64] * 4, ctypes.c_uint32
    for counter, key, expected in formula.PHILOX_ANSWERS:
        halves = np.array(counter + key, np.uint32).view(np.uint64).tolist()
        assert [word(*halves, k) for k in range(4)] == formula.philox(counter, key) == expected


def failures(me):
    logits, is_odd = np.random.default_rng(2).normal(0, 1, (2, 3000)), me.rank == 1
    for fault in (
        "absent",
        "step",
        "temperature",
        "temperatures",
        "keys",
        "sample",
        "shard",
        "rows",
    ):
        fixture = Fixture(me, MIB, timeout=short_deadline(me) if fault == "absent" else 20)
        fixture.check(logits, "bf16")
        differs = {fault: is_odd}.get
        mine = fixture.shard(3000, [1000, 2000])
        mine = slice(mine.start - differs("shard", 0), mine.stop)
        rows = 2 - differs("rows", 0)
        call, out = fixture.prepare(
            logits[:rows],
            "bf16",
            mine,
            fixture.keys(2)[:rows] + differs("keys", 0),
            [not differs("sample")] * rows,
            temperature=np.float32([2, 2])
            if differs("temperatures")
            else 1 + differs("temperature", 0),
            step=int(differs("step", 0)),
        )
        me.barrier()
        if not differs("absent"):
            with pytest.raises(r4d.Timeout if fault == "absent" else r4d.Mismatch, match="top32"):
                call()
                me.device.synchronize()
                fixture.comm.check()
            assert (fetch(out.error) == 2).all() and np.isnan(fetch(out.q)).all(), fault
            assert not fetch(out.token).any()
        me.barrier()
        fixture.comm.close()


def test_a_missing_or_differing_rank(place):
    place.run(failures, 3)


def refusals(me):
    fixture = Fixture(me)
    put, out = fixture.arena.put, fixture.outputs(2)
    _, markov = fixture.markov(50, 8, slice(0, 50))
    good = {
        "logits": put(np.ones((2, 50)), "bf16"),
        "keys": put(fixture.keys(2), "i64"),
        "out": out,
    }
    bias = {"markov": markov, "previous": put([0, 1], "i32")}
    for change, kind, words in [
        ({"keys": None}, r4d.InvalidArgument, "keys is NoneType"),
        ({"keys": put(np.ones((2, 2)), "i64")}, r4d.InvalidArgument, r"not int64 \(2, 3\)"),
        ({"logits": put(np.ones(50), "bf16")}, r4d.InvalidArgument, "not 2 dimensions"),
        ({"logits": put(np.ones((2, 50)), "fp64")}, r4d.Unsupported, "not fp64"),
        ({"logits": replace(good["logits"], address=0)}, r4d.InvalidArgument, "logits is null"),
        *(
            ({"temperature": t}, r4d.InvalidArgument, "temperature")
            for t in (0, -1, 1e-60, np.nan, "1")
        ),
        *(({"vocab_offset": n}, r4d.InvalidArgument, "vocab_offset") for n in (-1, 2**31 - 50)),
        ({"out": out._replace(error=out.token)}, r4d.InvalidArgument, "token overlaps error"),
        ({"out": out._replace(q=out.ids)}, r4d.InvalidArgument, "q is int32"),
        ({"markov": markov}, r4d.InvalidArgument, "previous is NoneType"),
        ({**bias, "markov": {"w1": 0}}, r4d.InvalidArgument, "must hold slot_of_token"),
        ({**bias, "vocab_offset": 1}, r4d.InvalidArgument, "whole vocabulary"),
        ({**bias, "previous": out.error}, r4d.InvalidArgument, "error overlaps previous"),
        ({**bias, "logits": put(np.ones((2, 50)), "fp32")}, r4d.Unsupported, "bf16 logits"),
    ]:
        with pytest.raises(kind, match=words):
            fixture.comm.sample_top32(**{**good, **change}, stream=me.device.stream)
    assert set(out.ids.owner.get()) == {0xFE}
    fixture.check(np.ones((2, 50)), "bf16")


def test_bad_arguments_launch_nothing(place):
    place.run(refusals, 1)


def with_numpy(me):
    random = np.random.default_rng(3)
    whole, keys = random.normal(0, 2, (6, 400)).astype(np.float16), random.integers(99, size=(3, 3))
    sample, first = np.array([True, False, True]), 150 * me.rank
    with connect(me) as comm:
        for logits in (whole[::-2], np.broadcast_to(whole[0], (3, 400))):
            shard = logits[:, first : 150 + 250 * me.rank]
            drawn = r4d.sample_top32_lamport(comm, shard, first, keys, sample, temperature=0.7)
            for n, row in enumerate(logits.astype(np.float32)):
                formula.check_row(row, keys[n], sample[n], 0.7, 0, *(x[n] for x in drawn))
        assert (
            comm.select("sample_top32", dtype=whole.dtype, rows=3, cols=250)
            == "sample_top32_lamport"
        )
        with pytest.raises(r4d.InvalidArgument, match="a row of logits is not contiguous"):
            comm.sample_top32(whole[:3, ::2], keys=keys)


def test_numpy_rows_with_any_stride(cpu):
    cpu.run(with_numpy, 2)
