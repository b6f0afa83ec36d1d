"""Bad arguments give an error that names the cause, and launch nothing."""

import ctypes
import os

import pytest

import r4d
from bare_fixture import KIB, Fixture
from guarded import UNWRITTEN


def refused(words, function, *arguments, kind=r4d.InvalidArgument):
    with pytest.raises(kind, match=words):
        function(*arguments)


def bad_calls(me):
    flags_for_three, _ = r4d.ar_ipc_alloc(2 * r4d.AR_MAX_BLOCKS * 4)
    fixture = Fixture(me, 64 * KIB)
    inp, out = fixture.inp.put(bytes(64)), fixture.out.blank(64)
    good = {
        "peer_scratch": fixture.peer_scratch[0], "my_scratch": fixture.scratch,
        "peer_flags": fixture.peer_flags[0], "my_flags": fixture.flags, "seq": fixture.seq,
        "slot16": fixture.slot16, "inp": inp, "out": out, "numel": 16, "dtype": 2,
    }  # fmt: skip

    def call(change):
        r4d.ar_oneshot_2rank_exact(*{**good, **change}.values(), me.device.stream, 4, 1024, 3, 0)

    for name in ("peer_scratch", "my_scratch", "peer_flags", "my_flags", "seq", "inp", "out"):
        refused(name, call, {name: 0})
    for words, change in [
        ("dtype is 3", {"dtype": 3}),
        ("dtype is -1", {"dtype": -1}),
        ("numel is -1", {"numel": -1}),
        ("64 bits", {"numel": 2**64 + 16}),
        ("slot16 is 0", {"slot16": 0}),
        ("my_scratch has 131072 bytes", {"slot16": fixture.slot16 + 1}),
        ("my_scratch has", {"slot16": 2**62}),
        ("inp .* not aligned", {"inp": inp + 2}),
        ("overlap", {"out": inp + 4}),
        ("out overlaps my_scratch", {"out": fixture.scratch + 16}),
        ("out overlaps seq", {"out": fixture.seq}),
        ("size for 3 ranks", {"my_flags": flags_for_three}),
        ("same buffer", {"peer_flags": fixture.flags}),
        ("my_flags .* not a live pointer", {"my_flags": fixture.flags + 4}),
        ("argument 7", {"inp": "x"}),
    ]:
        refused(words, call, change)
    for numel in (16 * KIB + 1, 2**29, 2**30 + 4, 2**63 - 1):
        refused("do not fit a slot", call, {"numel": numel}, kind=r4d.Unsupported)
    if me.device.name != "cpu":
        on_host = ctypes.create_string_buffer(64)
        refused("inp .* not GPU memory", call, {"inp": ctypes.addressof(on_host)})

    def three(rank):
        buffers = (
            fixture.scratch,
            *fixture.peer_scratch * 2,
            fixture.flags,
            *fixture.peer_flags * 2,
            fixture.seq,
        )
        r4d.ar_oneshot_3rank_exact(*buffers, 16, rank, inp, out, 16, 2, 0, 4, 1024, 3, 0)

    refused("size for 2 ranks", three, 0)
    refused("rank is 3", three, 3)

    assert fixture.out.get() == UNWRITTEN * 64
    assert me.device.read(fixture.seq, 4) == bytes(4)
    for hints in [(0, 0, 0, 0), (-1, 2**40, 99, 1)][:: 1 - 2 * me.rank]:
        fixture.out.blank(64)
        r4d.ar_oneshot_2rank_exact(*good.values(), me.device.stream, *hints)
        assert fixture.out.get() == bytes(64)
    fixture.check("fp32", 16)


def test_bad_calls(place):
    place.run(bad_calls, 2)


def buffer_lifetimes(me):
    for size in (0, -1, 2**41):
        refused("size", r4d.ar_ipc_alloc, size)
    refused("memory", r4d.ar_ipc_alloc, 2**40, kind=r4d.OutOfMemory)
    pointer, handle = r4d.ar_ipc_alloc(1000, finegrained=False)
    assert len(handle) <= 256
    assert me.device.read(pointer, 1000) == bytes(1000)

    for length in range(len(handle)):
        refused("handle", r4d.ar_ipc_open, handle[:length])
    for at in range(len(handle)):
        damaged = handle[:at] + bytes([handle[at] ^ 4]) + handle[at + 1 :]
        refused("handle|release", r4d.ar_ipc_open, damaged, kind=r4d.Error)
    refused("not bytes", r4d.ar_ipc_open, 7)

    opened = r4d.ar_ipc_open(bytearray(handle))
    me.device.write(opened, b"\7" * 1000)
    r4d.ar_ipc_memzero(pointer + 10, 980)
    assert me.device.read(pointer, 1000) == b"\7" * 10 + bytes(980) + b"\7" * 10
    refused("ends after 990", r4d.ar_ipc_memzero, pointer + 10, 991)
    refused("no buffer", r4d.ar_ipc_memzero, 16, 1)
    refused("no size of flags", r4d.ar_check, pointer)

    r4d.ar_ipc_free(pointer)
    assert me.device.read(opened, 1) == b"\7"
    refused("freed already", r4d.ar_ipc_free, pointer)
    refused("has been freed", r4d.ar_ipc_open, handle)
    r4d.ar_ipc_close(opened)
    refused("closed already", r4d.ar_ipc_close, opened)
    r4d.ar_ipc_close(0)
    r4d.ar_ipc_free(0)

    r4d.ar_ipc_enable_peer(0)
    refused("no device -1", r4d.ar_ipc_enable_peer, -1)
    refused("timeout", r4d.ar_set_timeout_ms, 0)


def test_buffer_lifetimes(place):
    place.run(buffer_lifetimes, 1)


def export_and_leave(me):
    return r4d.ar_ipc_alloc(4096)[1]


def open_stale(me, handle):
    refused("must be alive", r4d.ar_ipc_open, handle, kind=r4d.PeerFailed)


def test_the_handle_of_a_process_that_has_ended(cpu):
    cpu.run(open_stale, 1, *cpu.run(export_and_leave, 1))


def cycles(me):
    def held():
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("memfd:r4d")

    before = held()
    for _ in range(50):
        fixture = Fixture(me, 4 * KIB)
        fixture.check("fp32", 100)
        fixture.close()
    assert held() == before


def test_nothing_leaks(cpu):
    cpu.run(cycles, 2)
