"""A communicator's failures: each gives an error on every rank, and no plausible result."""

import os
import threading
import time

import pytest

import r4d
from comm_rig import KIB, ROWS, Case, Rig, connect
from guarded import POISON


def assert_fails(rig, call, kind, words=None):
    with pytest.raises(kind, match=words):
        call()
        rig.me.device.synchronize()
        rig.comm.check()


def missing_rank(me):
    for op, rows in ROWS.items():
        for kernel in rows:
            rig = Rig(me, 256 * KIB, timeout=0.5, max_bytes=256 * KIB)
            case = Case(op, "bf16", 9000, root=2)
            rig.check(case, kernel, shared=(True, True))
            call, _ = rig.prepare(case, kernel, shared=(True, True))
            before = rig.target.get()
            me.barrier()
            if me.rank != 2:
                assert_fails(rig, call, r4d.Timeout, "waiting for rank 2")
                # A broadcast may raise from its agreement, before it has launched a chunk.
                assert rig.target.get() in (POISON * len(before), op == "broadcast" and before)
                assert_fails(rig, call, r4d.Timeout)
            me.barrier()
            if me.rank == 2:
                assert_fails(rig, call, r4d.PeerFailed, "gave up waiting for this rank")
            rig.close()


def test_a_missing_rank_on_every_row(place):
    place.run(missing_rank, 3)


def disagreements(me):
    usual = Case("allreduce", "fp32", 600)
    for odd, kernels in [
        (Case("allreduce", "fp32", 604), [None, None]),
        (Case("allreduce", "i32", 600), ["allreduce_twoshot"] * 2),
        (Case("allreduce", "fp32", 600, "max"), ["allreduce_flag"] * 2),
        (usual, ["allreduce_flag", "allreduce_lamport"]),
        (Case("all_gather", "fp32", 600), [None, None]),
    ]:
        rig = Rig(me, 16 * KIB)
        call, _ = rig.prepare(
            odd if me.rank == 1 else usual, kernels[me.rank == 1], shared=(True, True)
        )
        assert_fails(rig, call, r4d.Mismatch)
        assert set(rig.target.get()) == set(POISON)
        rig.close()


def test_ranks_that_disagree_all_get_mismatch(place):
    place.run(disagreements, 3)


def abort_while_waiting(me):
    rig = Rig(me)
    call, _ = rig.prepare(Case("allreduce", "bf16", 100))
    me.barrier()
    if me.rank == 0:
        threading.Timer(0.1, rig.comm.abort).start()
        assert_fails(rig, call, r4d.Aborted)
    elif me.rank == 1:
        assert_fails(rig, call, r4d.PeerFailed, "rank 0 aborted")
    me.barrier()
    with pytest.raises(r4d.Aborted, match="rank 0 could not allocate"):
        rig.comm.allocate(KIB)
    assert_fails(rig, call, r4d.Error, "aborted")
    rig.close()
    Rig(me).check(Case("allreduce", "bf16", 100))
    me.barrier()


def test_abort_from_another_thread_and_a_new_group_afterwards(place):
    place.run(abort_while_waiting, 3)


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
    with pytest.raises(r4d.Timeout):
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
