"""The three ways in, and what every rank hears when they go wrong."""

import operator
import os
import struct
import time
import uuid

import pytest

import r4d
from comm_fixture import KERNELS, KIB, MIB, Case, Fixture, connect
from kernel_builds import SPECS
from setup_fixture import held, outcome, resident_bytes


def try_every_kernel(fixture):
    for op, names in KERNELS.items():
        for kernel in names:
            fixture.check(Case(op, "bf16", 3001), kernel, shared=(True, True))
    fixture.close()


def by_name(me, name):
    for _ in range(3):
        time.sleep(0.02 * (me.rank == 0))
        comm = r4d.Communicator(
            me.rank, me.world, f" {me.device.name.upper()} ", rendezvous=name, exact=False
        )
        assert (comm.rank, comm.world_size, comm.device) == (me.rank, me.world, me.device.name)
        try_every_kernel(Fixture(me, comm=comm))


def test_a_rendezvous_name_is_any_text_and_can_be_used_again(every_place):
    every_place.run(by_name, 3, f"../my job; $(é)\0 {uuid.uuid4()}" * 20)


def mapped_buffers(me, size):
    mine, handle = r4d.ar_ipc_alloc(size)
    return [
        mine if rank == me.rank else r4d.ar_ipc_open(h)
        for rank, h in enumerate(me.exchange(handle))
    ]


def on_buffers(me):
    size = r4d.workspace_bytes(me.world, me.device.name, MIB)
    buffers = mapped_buffers(me, size)

    def adopt(buffers):
        return r4d.Communicator(
            me.rank, me.world, me.device.name, buffers=buffers, max_bytes=MIB, exact=False
        )

    with pytest.raises(r4d.Unsupported, match="overlap"):
        adopt([buffers[me.rank]] * me.world)
    with pytest.raises(r4d.InvalidArgument, match="null"):
        adopt([0, *buffers[1:]])
    fixture = Fixture(me, comm=adopt(buffers))
    assert fixture.comm.workspace_bytes == size

    # A staging copy would leave its mark on the scratch, at the workspace's end.
    def scratch_after(**options):
        me.barrier()
        me.device.write(buffers[me.rank] + size // 2, bytes(size // 2))
        me.barrier()
        for op in (op for op in KERNELS if not op.endswith("v")):
            kernel = next(
                name
                for name in KERNELS[op]
                if SPECS[name]["zero_copy"] not in ("Never", "InputUnlessInPlace")
            )
            fixture.check(Case(op, "fp32", 20_000), kernel, **options)
        # Most kernels discard what they have read, which may then read as zero again. A broadcast
        # does not, and every rank receives one of these in the workspace's second half.
        for root in (1, 2):
            case = Case("broadcast", "fp32", 20_000, root=root)
            fixture.check(case, "broadcast_chunked", **options)
        return set(me.device.read(buffers[me.rank] + size // 2, size // 2))

    assert scratch_after(shared=(True, True)) == {0}
    assert scratch_after() != {0}
    try_every_kernel(fixture)
    with pytest.raises(r4d.InvalidArgument, match="not zeroed"):
        adopt(buffers)
    me.barrier()


def test_adopted_buffers_and_that_shared_arrays_skip_the_copy(every_place):
    every_place.run(on_buffers, 3)


def one_rank_differs(me, name):
    def attempt(way, **odd):
        arguments = {
            "rank": me.rank,
            "world_size": 3,
            "device": me.device.name,
            **(odd if me.rank == 1 else {}),
        }
        me.barrier()
        return outcome(lambda: r4d.Communicator(**way, **arguments))

    named = {"rendezvous": name}
    return [
        attempt(named, max_bytes=KIB),
        attempt(named, exact=False),
        attempt(named, tuning="Flag_GBps = 3"),
        attempt(named, tuning="flag_gbps=fast"),
        attempt(named, world_size=4),
        attempt(named, rank=2),
        attempt(named, rank=0),
        attempt({"exchange": me.exchange}, rank=2),
        attempt({"exchange": me.exchange}, max_bytes=2**40),
        attempt(named, timeout=77),
    ]


def test_all_ranks_hear_the_same_when_one_differs(place):
    first, *others = place.run(one_rank_differs, 3, str(uuid.uuid4()))
    assert others == [first, first]
    expected = [
        (r4d.Mismatch, "max_bytes: 1024"),
        (r4d.Mismatch, "exact: false"),
        (r4d.Mismatch, "cost model"),
        (r4d.InvalidArgument, "rank 1 could not agree on the cost model"),
        (r4d.Mismatch, "world_size 4"),
        (r4d.Mismatch, "two callers are rank 2"),
        (r4d.Mismatch, "two callers are rank 0"),
        (r4d.Mismatch, "holds rank 2"),
        (r4d.InvalidArgument, "rank 1 could not agree on their settings: max_bytes"),
        (None, "it worked"),
    ]
    for (kind, message), (expected_kind, words) in zip(first, expected, strict=True):
        assert kind is expected_kind and words in message, message


def one_rank_has_no_device(me):
    device = "cuda:99" if me.rank == 1 else "cuda"
    return outcome(lambda: r4d.Communicator(me.rank, me.world, device, exchange=me.exchange))


@pytest.mark.gpu
def test_all_ranks_hear_that_one_has_no_device(gpu):
    [(kind, message)] = set(gpu.run(one_rank_has_no_device, 2))
    assert kind is r4d.InvalidArgument
    assert "rank 1 could not prepare its device: there is no device 99" in message


def one_rank_never_comes(me, name, absent):
    me.barrier()
    if me.rank != absent:
        timeout = 0.3 if me.rank == 1 else 0.6
        return outcome(
            lambda: r4d.Communicator(me.rank, 3, "cpu", rendezvous=name, timeout=timeout)
        )
    return None


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_comes_is_named(cpu, absent):
    [(kind, message)] = set(cpu.run(one_rank_never_comes, 3, str(uuid.uuid4()), absent)) - {None}
    assert kind is r4d.Timeout
    assert f"waiting for rank {absent};" in message


def on_two_machines(me):
    os.environ["R4D_HOST_ID"] = f"machine {me.rank // 2}"
    return outcome(lambda: connect(me))


def test_ranks_on_different_machines_are_unsupported(cpu):
    [(kind, message)] = set(cpu.run(on_two_machines, 4))
    assert kind is r4d.Unsupported
    assert "ranks 0 and 2 are on different machines" in message


def test_a_failing_exchange():
    def broken(_):
        raise KeyError("the store is down")

    with pytest.raises(KeyError, match="the store is down"):
        r4d.Communicator(0, 2, "cpu", exchange=broken)
    with pytest.raises(r4d.InvalidArgument, match="from each of 2 ranks"):
        r4d.Communicator(0, 2, "cpu", exchange=lambda mine: [mine])
    with pytest.raises(r4d.Mismatch):
        r4d.Communicator(0, 2, "cpu", exchange=lambda mine: [mine, b"\xff" * len(mine)])


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"world_size": 17}, r4d.Unsupported, "limit is 16"),
        ({"world_size": 0}, r4d.InvalidArgument, "world_size"),
        ({"rank": 1}, r4d.InvalidArgument, "rank is 1"),
        ({"rank": -1}, r4d.InvalidArgument, "rank is -1"),
        ({"rank": "0"}, r4d.InvalidArgument, "whole number"),
        ({"device": "tpu"}, r4d.InvalidArgument, "device"),
        ({"max_bytes": 0}, r4d.InvalidArgument, "max_bytes"),
        ({"max_bytes": 2**40}, r4d.InvalidArgument, "max_bytes"),
        ({"timeout": float("nan")}, r4d.InvalidArgument, "timeout"),
        ({"rendezvous": ""}, r4d.InvalidArgument, "empty"),
        ({"rendezvous": None}, r4d.InvalidArgument, "exactly one"),
        ({"tuning": "speed=11"}, r4d.InvalidArgument, "speed"),
    ],
)
def test_bad_settings(arguments, kind, words):
    good = {"rank": 0, "world_size": 1, "device": "cpu", "rendezvous": str(uuid.uuid4())}
    with pytest.raises(kind, match=words):
        r4d.Communicator(**{**good, **arguments})


def test_the_default_workspace_takes_at_most_64_mib():
    assert all(r4d.workspace_bytes(world, "cuda") <= 64 * MIB for world in range(1, 17))


def cycles(me):
    on_cpu = me.device.name == "cpu"
    mine = struct.pack("4f", 1, 2, 3, 4 + me.rank)

    def cycle(number):
        with connect(me, max_bytes=KIB) as comm:
            # Other users change a GPU's free memory, so there a leak must show by filling it.
            x = comm.allocate(16 if on_cpu else 4096 * MIB)
            me.device.write(x.address, mine)
            floats = r4d.Array.at(x.address, 4, "fp32", x.device)
            comm.all_reduce(floats, floats, stream=me.device.stream)
            assert me.device.read(x.address, 16) == struct.pack("4f", 2, 4, 6, 9)
        if number % 10 == 0:
            assert outcome(lambda: connect(me, max_bytes=1 + me.rank))[0] is r4d.Mismatch

    for number in range(20 if on_cpu else 2):
        cycle(number)
    before, resident = held(), resident_bytes()
    for number in range(1000 if on_cpu else 20):
        cycle(number)
    # A helper thread releases GPU memory, and the descriptors that go with it.
    deadline = time.monotonic() + 10
    while any(map(operator.gt, held(), before)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(operator.gt, held(), before)), (held(), before)
    assert resident_bytes() - resident < (256 * KIB if on_cpu else 32 * MIB)


def test_nothing_leaks_whether_creation_works_or_fails(processes):
    processes.run(cycles, 2)
