"""The bare entries give the reference's bits."""

import itertools
import random
import time

import numpy as np
import pytest

import r4d
import reference
from bare_fixture import KIB, MIB, Fixture, lamport_limit
from guarded import Guarded

worlds = pytest.mark.parametrize("world", [2, 3])
# `seq` starts with `Counters::calls` of kernels/abi.h, which has this many words.
CALL_COUNTERS = 128


def lengths_and_offsets(me):
    fixture, own = Fixture(me, 3 * MIB), random.Random(me.rank)
    for dtype in reference.TUNED:
        width = reference.size(dtype)
        edges = [16, 2 * KIB, 64 * KIB, 384 * KIB, lamport_limit(me), 3 * MIB - width]
        near_edges = [edge // width + step for edge in edges for step in (-1, 0, 1)]
        for numel in [0, 1, 2, 3, 1001, *near_edges]:
            fixture.check(dtype, numel)
            offsets = own.randrange(9), own.randrange(9)
            fixture.check(dtype, numel, offsets=offsets, in_place=own.random() < 0.5)
    r4d.ar_check(fixture.flags)
    fixture.close()


@worlds
@pytest.mark.sanitized
def test_lengths_offsets_and_in_place(every_place, world):
    every_place.run(lengths_and_offsets, world)


def every_short_length(me):
    fixture = Fixture(me)
    for numel in range(0, 4097, 1 if me.device.name == "cpu" else 13):
        fixture.check(reference.TUNED[numel % 3], numel, offsets=(me.rank, numel % 5))


def test_every_short_length(place):
    place.run(every_short_length, 3)


def small_slots(me):
    for max_bytes in (16, 1024, lamport_limit(me) + 16):
        fixture = Fixture(me, max_bytes)
        for _ in range(3):
            fixture.check("fp32", max_bytes // 4)
        fixture.close()


@worlds
def test_a_message_may_fill_any_slot(place, world):
    place.run(small_slots, world)


def every_pattern(me):
    fixture, patterns = Fixture(me), np.arange(65536, dtype=np.uint16)
    piece = min(lamport_limit(me), 256 * KIB)
    shuffled = [np.random.default_rng(r).permutation(patterns).repeat(2) for r in range(me.world)]
    reserved = np.array(reference.RESERVED, np.uint64)
    escapes = [np.random.default_rng(r).choice(reserved, piece // 8) for r in range(me.world)]
    for dtype, arrays in itertools.product(reference.TUNED, [shuffled, escapes]):
        raws = [array.tobytes() for array in arrays]
        for start in range(0, len(raws[0]), piece):
            fixture.check(
                dtype, piece // reference.size(dtype), [r[start : start + piece] for r in raws]
            )
        fixture.check(
            dtype, 2 * MIB // reference.size(dtype), [r * (2 * MIB // len(r)) for r in raws]
        )


@worlds
def test_every_16_bit_pattern_and_the_reserved_words(place, world):
    place.run(every_pattern, world)


def order_of_addition(me):
    fixture, results = Fixture(me), []
    for values in [*itertools.permutations([1e8, 1, -1e8]), [-0.0] * 3]:
        for numel in (4, MIB // 2):
            fixture.check("fp32", numel, [np.full(numel, v, np.float32).tobytes() for v in values])
        results.append(repr(float(np.frombuffer(fixture.out.get(), np.float32)[0])))
    return results


def test_three_ranks_add_in_rank_order(place):
    assert (
        place.run(order_of_addition, 3) == [["0.0", "1.0", "0.0", "0.0", "1.0", "0.0", "-0.0"]] * 3
    )


def replays(me):
    fixture = Fixture(me)
    for numel, rounds in [(1000, 100), (lamport_limit(me) // 2 + 1000, 6)]:
        replay = me.device.capture(fixture.prepare("bf16", numel)[0])
        me.barrier()
        for step in range(rounds):
            _, verify = fixture.prepare("bf16", numel)
            replay()
            verify()
            for _ in range(step % 3):
                fixture.check("fp32", 77)


@worlds
@pytest.mark.quick
def test_replays_with_eager_calls_between(place, world):
    place.run(replays, world)


def queued_calls(me, first_call):
    """No rank waits for its results between calls, and the ranks take turns to be late."""
    sizes = random.Random(first_call).choices([16, 10 * 10240, 11 * 10240, 3 * MIB // 2], k=18)
    slots = [(Guarded(me.device, size), Guarded(me.device, size)) for size in sizes]
    fixture = Fixture(me)
    me.device.write(fixture.seq, np.full(CALL_COUNTERS, first_call, np.uint32).tobytes())
    cases = [fixture.prepare("bf16", n // 2, arrays=a) for n, a in zip(sizes, slots, strict=True)]
    for step, (call, _) in enumerate(cases):
        time.sleep(0.005 * (step % me.world == me.rank))
        call()
    for _, verify in cases:
        verify()


def queued_calls_across_wraps(me):
    for first_call in (0, 2**12 - 7, 2**31 - 8, 2**32 - 9):
        queued_calls(me, first_call)
        me.barrier()


@worlds
def test_queued_calls_of_changing_size_with_late_ranks_across_wraps(place, world):
    place.run(queued_calls_across_wraps, world)


def full_slot(me):
    Fixture(me, 48 * MIB).check("fp32", 12 * MIB)


@worlds
def test_a_full_48_mib_slot(place, world):
    place.run(full_slot, world)
