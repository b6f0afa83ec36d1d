"""A communicator's failures: each gives an error on every rank, and no plausible result."""

import os
import re
import threading
import time

import pytest

import kill_soak
import r4d
from comm_fixture import KERNELS, KIB, Case, Fixture, connect, short_deadline
from guarded import POISON
from two_streams import TwoStreams


def assert_fails(fixture, call, kind, words=None):
    with pytest.raises(kind, match=words) as raised:
        call()
        fixture.me.device.synchronize()
        fixture.comm.check()
    return raised.value


def every_kernel():
    """For each kernel on plain arrays: a case, its name, and the kernel that waits first."""
    for op in KERNELS:
        for name in KERNELS[op]:
            yield Case(op, "bf16", 3000), name, "barrier_lamport" if op == "broadcast" else name


def missing_rank(me):
    for op, names in KERNELS.items():
        for kernel in names:
            fixture = Fixture(me, 256 * KIB, timeout=short_deadline(me), max_bytes=256 * KIB)
            case = Case(op, "bf16", 9000, root=2)
            fixture.check(case, kernel, shared=(True, True))
            call, _ = fixture.prepare(case, kernel, shared=(True, True))
            before = fixture.target.get()
            me.barrier()
            if me.rank != 2:
                assert_fails(fixture, call, r4d.Timeout, "waiting for rank 2")
                # A broadcast may raise from its agreement, before it has launched a chunk.
                assert fixture.target.get() in (POISON * len(before), op == "broadcast" and before)
                assert_fails(fixture, call, r4d.Timeout)
            me.barrier()
            if me.rank == 2:
                assert_fails(fixture, call, r4d.PeerFailed, "gave up waiting for this rank")
            fixture.close()


def test_a_missing_rank_on_every_kernel(place):
    place.run(missing_rank, 3)


def queued_behind_a_failure(me):
    """Each new group also shows that the last one's failure has left the process sound."""
    numbers, deadline = set(), short_deadline(me)
    for earlier, (case, name, kernel) in enumerate(every_kernel()):
        me.barrier()
        fixture = Fixture(me, 32 * KIB, timeout=20 if me.rank else deadline, max_bytes=64 * KIB)
        for _ in range(earlier):
            fixture.check(Case("allreduce", "bf16", 10))
        call, _ = fixture.prepare(case, name)
        # If each call waited in turn, this would take minutes.
        replay = me.device.capture(lambda call=call: [call() for _ in range(300)])
        me.barrier()
        if me.rank == 0:
            words = rf"call (\d+) \({kernel}\): timed out waiting for rank 1"
            error = assert_fails(fixture, replay, r4d.Timeout, words)
            numbers.add(int(re.match(words, str(error))[1]) - earlier)
            assert case.op == "broadcast" or set(fixture.target.get()) == set(POISON)
        fixture.close()
    # What is left are the launches with which a new group checks itself.
    assert len(numbers) == (me.rank == 0)


@pytest.mark.timeout(240)
def test_calls_queued_behind_a_failure_do_not_wait_and_the_error_names_the_call(place):
    place.run(queued_behind_a_failure, 2)


def two_streams(me):
    streams = TwoStreams(me)
    for case, name, _ in every_kernel():
        fixture = Fixture(me, 32 * KIB, max_bytes=64 * KIB)
        call, _ = fixture.prepare(case, name)
        streams.overlap(call, fixture.comm.check, in_graphs=True)
        fixture.close()
    # Large blocks wait for the call headers in a way of their own.
    fixture = Fixture(me)
    call, _ = fixture.prepare(Case("allreduce", "bf16", 160 * KIB), "allreduce_lamport")
    streams.overlap(call, fixture.comm.check, in_graphs=True)
    fixture.close()


def test_two_streams_that_replay_or_two_threads_that_call_at_once(place):
    place.run(two_streams, 2)


def another_length(me):
    for case, name, _ in every_kernel():
        fixture = Fixture(me, 32 * KIB, max_bytes=64 * KIB)
        case.numel -= me.rank == 2
        call, _ = fixture.prepare(case, name, shared=(True, True))
        assert_fails(fixture, call, r4d.Mismatch)
        assert case.op == "broadcast" or set(fixture.target.get()) == set(POISON)
        fixture.close()


def test_one_element_less_is_a_mismatch_on_every_kernel(place):
    place.run(another_length, 3)


def disagreements(me):
    usual = Case("allreduce", "fp32", 600)
    for odd, kernels in [
        (Case("allreduce", "fp32", 604), [None, None]),
        (Case("allreduce", "i32", 600), ["allreduce_twoshot"] * 2),
        (Case("allreduce", "fp32", 600, "max"), ["allreduce_flag"] * 2),
        (usual, ["allreduce_flag", "allreduce_lamport"]),
        (Case("all_gather", "fp32", 600), [None, None]),
    ]:
        fixture = Fixture(me, 16 * KIB)
        call, _ = fixture.prepare(
            odd if me.rank == 1 else usual, kernels[me.rank == 1], shared=(True, True)
        )
        assert_fails(fixture, call, r4d.Mismatch)
        assert set(fixture.target.get()) == set(POISON)
        fixture.close()


def test_ranks_that_disagree_all_get_mismatch(place):
    place.run(disagreements, 3)


def abort_while_waiting(me):
    fixture = Fixture(me)
    call, _ = fixture.prepare(Case("allreduce", "bf16", 100))
    me.barrier()
    if me.rank == 0:
        threading.Timer(0.1, fixture.comm.abort).start()
        assert_fails(fixture, call, r4d.Aborted)
    elif me.rank == 1:
        assert_fails(fixture, call, r4d.PeerFailed, "rank 0 aborted")
    me.barrier()
    with pytest.raises(r4d.Aborted, match="rank 0 could not allocate"):
        fixture.comm.allocate(KIB)
    assert_fails(fixture, call, r4d.Error, "aborted")
    fixture.close()
    Fixture(me).check(Case("allreduce", "bf16", 100))
    me.barrier()


def test_abort_from_another_thread_and_a_new_group_afterwards(place):
    place.run(abort_while_waiting, 3)


def abort_on_every_kernel(me):
    for case, name, _ in every_kernel():
        fixture = Fixture(me, 32 * KIB, timeout=30, max_bytes=64 * KIB)
        call, _ = fixture.prepare(case, name, shared=(True, True))
        me.barrier()
        if me.rank == 0:
            start, aborter = time.monotonic(), threading.Timer(0.02, fixture.comm.abort)
            aborter.start()
            assert_fails(fixture, call, r4d.Aborted, "this rank aborted")
            me.device.synchronize()
            assert time.monotonic() - start < 15
            aborter.join()
        fixture.close()


@pytest.mark.quick
def test_abort_frees_every_kernel(place):
    place.run(abort_on_every_kernel, 2)


def peer_dies(me):
    # The ranks are this process and a child, which the harness would not let die.
    name = f"dies {os.getpid()}"
    rank = 1 if os.fork() == 0 else 0
    comm = r4d.Communicator(rank, 2, "cpu", rendezvous=name, timeout=0.5)
    buffer = comm.allocate(KIB)
    comm.register(buffer)
    if rank == 1:
        os._exit(0)
    with pytest.raises(r4d.PeerFailed, match="rank 1 has left"):
        comm.allocate(KIB)
    with pytest.raises(r4d.PeerFailed, match="rank 1 has left the group: its process has ended"):
        comm.all_reduce(buffer, buffer)
    comm.close()
    os.wait()


@pytest.mark.timeout(60)
def test_closing_returns_when_a_peer_is_dead(cpu):
    cpu.run(peer_dies, 1)


def unequal_registrations(me):
    with connect(me, timeout=1) as comm:
        a, b = comm.allocate(KIB), comm.allocate(KIB)
        with pytest.raises(r4d.Mismatch, match="same array"):
            comm.unregister(a if me.rank else b)
        with pytest.raises(r4d.Mismatch, match="trying to"):
            comm.unregister(a) if me.rank else comm.register(a)
        comm.unregister(a)
        with pytest.raises(r4d.InvalidArgument, match="nothing is registered"):
            comm.unregister(a)
        if me.rank:
            with pytest.raises(r4d.Timeout, match="waiting for rank 0"):
                comm.register(a)
        else:
            time.sleep(0.1)
        me.barrier()


def test_ranks_that_register_unequally_get_errors(place):
    place.run(unequal_registrations, 2)


def test_ranks_killed_at_random_moments():
    assert kill_soak.soak(12, on_gpu=False, deadline=0.25) < 20
