"""Links between AMD cards, on hip/double.cpp: their probes, and how an abort crosses them."""

import os
import time

import pytest

import comm_fixture
import r4d
from comm_fixture import KIB
from hip_fixture import double
from r4d.testing.device import cuda, cuda_make
from r4d.testing.ranks import run_ranks

UNCACHED = 3


def run(machine, body, *arguments, threads=False, **more):
    return run_ranks(body, 2, *arguments, on_gpu=True, threads=threads, environment=machine | more)


def moved_copies():
    return double().double_count(b"moved-copy")


def adopt(me):
    """Such a communicator has no sockets, so an abort must travel through the peer's memory."""
    size = r4d.workspace_bytes(2, max_bytes=64 * KIB)
    mine = cuda_make("hipExtMallocWithFlags", size, UNCACHED)
    cuda("cuMemsetD8Async", mine, 0, size, me.device.stream)
    me.device.synchronize()
    r4d.ar_ipc_enable_peer(1 - me.rank)
    return r4d.Communicator(me.rank, 2, buffers=me.exchange(mine), max_bytes=64 * KIB)


def wait_on_the_null_stream(me, comm):
    """Launches a kernel that waits for the peer, which makes no such call."""
    x = r4d.Array.at(me.device.allocate(64), 16, "fp32", me.rank)
    comm.all_reduce(x, x, stream=0)


def copy_to_a_busy_peer(me):
    comm, places = comm_fixture.connect(me, timeout=1), me.exchange(me.device.allocate(8))
    start = time.monotonic()
    if me.rank == 1:
        wait_on_the_null_stream(me, comm)
    me.barrier()
    if me.rank == 0:
        me.device.write(places[1], bytes(8))
        assert moved_copies() == 1 and time.monotonic() - start > 0.5
    me.barrier()


def test_the_double_queues_a_copy_to_another_card_behind_that_cards_kernel(machine):
    run(machine, copy_to_a_busy_peer, threads=True)


def abort_a_busy_peer(me, has_sockets):
    comm = comm_fixture.connect(me) if has_sockets else adopt(me)
    # Without sockets, the bootstrap's own messages are copies.
    before = 0 if has_sockets else max(me.exchange(moved_copies()))
    if me.rank == 1:
        wait_on_the_null_stream(me, comm)
    me.barrier()
    if me.rank == 0:
        comm.abort()
    else:
        cuda("cuStreamSynchronize", 0)
        # Had the abort queued behind the kernel, this would be `Timeout`.
        with pytest.raises(r4d.PeerFailed, match=r"rank 0 .*abort"):
            comm.check()
    me.barrier()
    return moved_copies() - before


@pytest.mark.parametrize("has_sockets", [True, False])
def test_neither_the_probe_nor_an_abort_copies_to_another_card(machine, has_sockets):
    assert run(machine, abort_a_busy_peer, has_sockets, threads=True) == [0, 0]


def open_the_peers_buffer(me, quirk):
    handles = me.exchange(r4d.ar_ipc_alloc(4096)[1])
    os.environ["DOUBLE_QUIRKS"] = quirk
    try:
        r4d.ar_ipc_open(handles[1 - me.rank])
    except r4d.Unsupported as refusal:
        return str(refusal)
    finally:
        me.barrier()
    return moved_copies()


def test_the_bare_probe_copies_nothing_to_another_card(machine):
    assert run(machine, open_the_peers_buffer, "", threads=True) == [0, 0]


@pytest.mark.parametrize(
    ("quirk", "threads", "words"),
    [
        ("no-peers", True, "no peer access"),
        ("no-peers", False, "hipIpcOpenMemHandle failed"),
        ("lost-writes", False, "misreads the peer's memory"),
        ("read-only-link", False, "writes to the peer are lost"),
    ],
)
def test_ar_ipc_open_refuses_a_faulty_link(machine, quirk, threads, words):
    for refusal in run(machine, open_the_peers_buffer, quirk, threads=threads):
        assert words in refusal


def share_a_queue(me):
    with pytest.raises(r4d.Unsupported) as refusal:
        comm_fixture.connect(me, timeout=1)
    return str(refusal.value)


def test_ranks_that_share_a_queue_are_told_of_amds_setting(machine, targets):
    one_queue = {"DOUBLE_CARDS": targets[0], "GPU_MAX_HW_QUEUES": "1"}
    for refusal in run(machine, share_a_queue, threads=True, **one_queue):
        assert "GPU_MAX_HW_QUEUES=32" in refusal and "CUDA" not in refusal
