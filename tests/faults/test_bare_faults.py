"""A wait that fails gives an error and a poisoned output: no hang, and no stale sum."""

import contextlib
import itertools
import time

import pytest

import r4d
from bare_fixture import Fixture, lamport_limit
from guarded import POISON
from two_streams import TwoStreams

worlds = pytest.mark.parametrize("world", [2, 3])


def failure_of(fixture, call):
    """The CPU raises from the call itself, and a GPU at the next check."""
    with pytest.raises(r4d.Error) as raised:
        call()
        fixture.me.device.synchronize()
        r4d.ar_check(fixture.flags)
    assert set(fixture.out.get()) == set(POISON)
    return raised.value


def start_afresh(fixture):
    fixture.me.device.synchronize()
    fixture.me.barrier()
    r4d.ar_ipc_memzero(fixture.flags, fixture.flag_bytes)
    fixture.me.device.write(fixture.seq, bytes(4 * r4d.AR_MAX_BLOCKS))
    r4d.ar_set_timeout_ms(20_000)
    fixture.me.barrier()


def missing_peer(me):
    fixture, absent = Fixture(me), me.world - 1
    for numel in (200, lamport_limit(me) // 2 + 500):
        # Both parities now hold data that a careless kernel could sum again.
        fixture.check("bf16", numel)
        fixture.check("bf16", numel)
        call, _ = fixture.prepare("bf16", numel)
        r4d.ar_set_timeout_ms(200)
        start = time.monotonic()
        me.barrier()
        if me.rank != absent:
            error = failure_of(fixture, call)
            assert time.monotonic() - start >= 0.2
            assert isinstance(error, r4d.Timeout)
            flag_kernel = "flag" if me.world == 2 else "twoshot"
            assert f"call 3 (allreduce_{'lamport' if numel == 200 else flag_kernel})" in str(error)
            assert ("the peer" if me.world == 2 else "waiting for rank 2") in str(error)
            with pytest.raises(r4d.Timeout):
                call()
        me.barrier()
        if me.rank == absent:
            assert isinstance(failure_of(fixture, call), r4d.PeerFailed)
        start_afresh(fixture)
    fixture.check("bf16", 500)
    fixture.close()


@worlds
@pytest.mark.sanitized
def test_a_missing_peer(every_place, world):
    every_place.run(missing_peer, world)


def failing_replay(me):
    fixture = Fixture(me)
    call, _ = fixture.prepare("fp32", 300)
    replay = me.device.capture(lambda: [call() for _ in range(1000)])
    me.barrier()
    if me.rank == 0:
        # Set after the capture. If each queued call waited in turn, they would take five minutes.
        r4d.ar_set_timeout_ms(300)
        assert isinstance(failure_of(fixture, replay), r4d.Timeout)
    me.barrier()


@pytest.mark.timeout(120)
def test_calls_queued_behind_a_failure_do_not_wait(place):
    place.run(failing_replay, 2)


def disagreement(me):
    fixture, large = Fixture(me), lamport_limit(me) // 2 + 512
    for usual, odd in [
        (("bf16", 512), ("bf16", 520)),
        (("bf16", 512), ("fp16", 512)),
        (("bf16", 512), ("bf16", large)),
        (("bf16", large), ("fp16", large)),
        (("bf16", large + 8), ("bf16", large)),
    ]:
        call, _ = fixture.prepare(*(odd if me.rank == 1 else usual))
        assert isinstance(failure_of(fixture, call), r4d.Mismatch)
        start_afresh(fixture)
    fixture.slot16 -= 1024 * (me.rank == 1)
    assert isinstance(failure_of(fixture, fixture.prepare("bf16", large)[0]), r4d.Mismatch)


@worlds
def test_ranks_that_disagree_all_get_mismatch(place, world):
    place.run(disagreement, world)


def writes_vanish(me):
    fixture = Fixture(me)
    decoy, _ = r4d.ar_ipc_alloc(fixture.flag_bytes)
    real = fixture.peer_flags[0]
    for numel in (200, lamport_limit(me) // 2 + 500):
        # What rank 1 writes never reaches rank 0.
        fixture.peer_flags[0] = decoy if me.rank == 1 else real
        call, _ = fixture.prepare("bf16", numel)
        r4d.ar_set_timeout_ms(200 if me.rank == 0 else 20_000)
        me.barrier()
        if me.rank == 0:
            assert isinstance(failure_of(fixture, call), r4d.Timeout)
        else:
            # It may have all that its first call needs, but not its second.
            with pytest.raises(r4d.PeerFailed):
                call(), call(), me.device.synchronize(), r4d.ar_check(fixture.flags)
        start_afresh(fixture)


def test_writes_that_vanish_in_one_direction_time_out(processes):
    processes.run(writes_vanish, 2)


def two_streams(me):
    fixture, streams = Fixture(me), TwoStreams(me)
    for numel, in_graphs in itertools.product((500, lamport_limit(me) // 2 + 500), (False, True)):
        call, _ = fixture.prepare("bf16", numel)
        streams.overlap(call, lambda: r4d.ar_check(fixture.flags), in_graphs)
        assert set(fixture.out.get()) == set(POISON)
        start_afresh(fixture)
        fixture.check("bf16", numel)


def test_two_streams_that_share_the_buffers(place):
    place.run(two_streams, 2)


def timeout_setting(me):
    with contextlib.suppress(r4d.InvalidArgument):
        return r4d.ar_get_timeout_ms()
    with pytest.raises(r4d.InvalidArgument, match="R4D_TIMEOUT_MS"):
        r4d.ar_ipc_alloc(2048)
    return None


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("", 600_000), (" 250 ", 250), ("1500 MS", 1500), ("1e3", 1000), ("0", None), ("soon", None)],
)
def test_the_timeout_variable(cpu, typed, meant):
    assert cpu.run(timeout_setting, 1, R4D_TIMEOUT_MS=typed) == [meant]
