"""The chunked broadcast: its budget, progress, resumption and agreement."""

import dataclasses
import itertools
import math

import pytest

import r4d
import reference
from comm_fixture import KERNELS, Case, Fixture

CASE = Case("broadcast", "fp32", 1000, root=1)


def progress_and_budgets(me):
    fixture = Fixture(me)
    inputs = CASE.inputs(1, me.world)
    call, verify = fixture.prepare(CASE, None, inputs)
    seen = []

    def progress(now):
        seen.append(dataclasses.astuple(now))
        landed = 4 * now.completed_elements
        assert fixture.target.get() == inputs[1][:landed] + inputs[me.rank][landed:]

    call(max_chunk_bytes=1203, progress=progress)
    verify()
    assert seen == [
        (0, 1000, 0, 4),
        (300, 1000, 1, 4),
        (600, 1000, 2, 4),
        (900, 1000, 3, 4),
        (1000, 1000, 4, 4),
    ]

    seen.clear()
    fixture.prepare(Case("broadcast", "fp32", 0))[0](progress=seen.append)
    assert seen == [r4d.Progress(0, 0, 0, 0)]

    for budget, listens in [(4, False), (36, me.rank == 0), (2**62, me.rank != 0)]:
        call, verify = fixture.prepare(Case("broadcast", "fp32", 50), shared=(True, budget == 36))
        call(max_chunk_bytes=budget, progress=seen.append if listens else None)
        verify()

    for words, options in [
        ("under one element", {"max_chunk_bytes": 3}),
        ("above 0", {"max_chunk_bytes": 0}),
        ("multiple of the chunk", {"max_chunk_bytes": 40, "start_element": 15}),
        ("up to 50", {"max_chunk_bytes": 40, "start_element": 60}),
    ]:
        with pytest.raises(r4d.InvalidArgument, match=words):
            call(**options)
    if me.device.name != "cpu":
        with pytest.raises(r4d.InvalidArgument, match="captured"):
            me.device.capture(lambda: call(progress=print))
    fixture.check(CASE)
    fixture.close()


def test_progress_and_budgets(every_place):
    every_place.run(progress_and_budgets, 3)


def callbacks_come_and_go(me):
    fixture = Fixture(me)
    for kernel in KERNELS["broadcast"]:
        for listeners, numel in itertools.product([(), (0,), (), (1,), (0, 1, 2)], (0, 4, 1000)):
            seen, listens = [], me.rank in listeners
            call, verify = fixture.prepare(dataclasses.replace(CASE, numel=numel), kernel)
            call(max_chunk_bytes=1600, progress=seen.append if listens else None)
            verify()
            assert len(seen) == listens * (1 + math.ceil(numel / 400))
            fixture.check(Case("allreduce", "fp32", 8))
    fixture.close()


def test_the_ranks_with_a_callback_may_change_from_call_to_call(place):
    place.run(callbacks_come_and_go, 3)


def stop_at(chunks, stops):
    def progress(now):
        if stops and now.completed_chunks == chunks:
            raise KeyError("enough")

    return progress


def stop_and_resume(me):
    fixture = Fixture(me)
    for chunks in (0, 2, 4):
        inputs = CASE.inputs(chunks, me.world)
        call, verify = fixture.prepare(CASE, None, inputs)
        with pytest.raises(KeyError if me.rank == 2 else r4d.PeerFailed, match=r"enough|rank 2"):
            call(max_chunk_bytes=1200, progress=stop_at(chunks, me.rank == 2))
        done, seen = min(300 * chunks, 1000), []
        reference.assert_same(
            fixture.target.get(), inputs[1][: 4 * done] + inputs[me.rank][4 * done :], "stopped"
        )
        call(max_chunk_bytes=1200, start_element=done, progress=seen.append)
        verify()
        assert [now.completed_chunks for now in seen] == list(range(chunks, 5))
    fixture.close()


def test_a_callback_stops_all_ranks_and_they_resume(place):
    place.run(stop_and_resume, 3)


def stop_ranks_that_do_not_listen(me, chunks):
    fixture = Fixture(me)
    # The kernels remember that this one had no callback.
    fixture.check(CASE)
    call, verify = fixture.prepare(CASE)
    with pytest.raises(KeyError if me.rank == 0 else r4d.PeerFailed):
        call(max_chunk_bytes=1200, progress=stop_at(chunks, True) if me.rank == 0 else None)
        verify()
    fixture.close()


@pytest.mark.parametrize("chunks", [1, 4])
def test_a_callback_also_stops_ranks_that_have_none(place, chunks):
    place.run(stop_ranks_that_do_not_listen, 3, chunks)


def disagreements(me):
    for listens in (True, False, me.rank == 0):
        for term, usual, odd, options in [
            ("root", Case("broadcast", "u8", 0), Case("broadcast", "u8", 0, root=1), {}),
            ("dtype", CASE, dataclasses.replace(CASE, dtype="i32"), {}),
            ("length", CASE, dataclasses.replace(CASE, numel=0), {}),
            ("max_chunk_bytes", CASE, CASE, {"max_chunk_bytes": 401}),
            ("start_element", CASE, CASE, {"start_element": 100}),
        ]:
            fixture, seen = Fixture(me, 8192, max_bytes=4096), []
            inputs = (odd if me.rank == 2 else usual).inputs(0, me.world)
            call, verify = fixture.prepare(odd if me.rank == 2 else usual, None, inputs)
            options = {"max_chunk_bytes": 400, **(options if me.rank == 2 else {})}
            all_listen = all(me.exchange(listens))
            with pytest.raises(r4d.Mismatch, match=term if all_listen else "broadcast"):
                call(progress=seen.append if listens else None, **options)
                verify()
            assert not seen
            if me.rank == usual.root or all_listen:
                assert fixture.target.get() == inputs[me.rank]
            if all_listen:
                fixture.check(CASE)
            fixture.close()


def test_ranks_that_disagree_all_get_mismatch(place):
    place.run(disagreements, 3)
