"""A communicator orders its calls across streams, and waits for its own work and no other."""

import gc
import threading

import pytest

import r4d
import reference
from comm_fixture import KIB, MIB, Case, Fixture, connect
from gate import Gate, ends_soon, new_stream
from r4d.testing.device import cuda, cuda_make, hip_runtime

pytestmark = pytest.mark.timeout(120)
UNCACHED = 3


class Chain:
    """Collectives that each read the last one's output."""

    def __init__(self, me, comm, numel=6000):
        self.me, self.comm, self.size = me, comm, 4 * numel
        self.ordinal = int(me.device.name.split(":")[1])
        self.x, self.y, self.z = (self.array(numel) for _ in range(3))
        self.shard, self.seed = self.array(numel // me.world), 0

    def array(self, numel):
        return r4d.Array.at(self.me.device.allocate(4 * numel), numel, "i32", self.ordinal)

    def load(self):
        self.seed += 1
        inputs = reference.random_inputs(self.seed, self.me.world, "i32", self.x.numel)
        self.me.device.write(self.x.address, inputs[self.me.rank])
        for poisoned in self.y, self.z:
            self.me.device.write(poisoned.address, b"\xfe" * self.size)
        total = reference.reduce(inputs, "i32")
        self.expected = reference.reduce([total] * self.me.world, "i32")

    def enqueue(self, streams):
        first, second, third, fourth = streams
        self.comm.all_reduce(self.x, self.y, stream=first)
        self.comm.reduce_scatter(self.y, self.shard, stream=second)
        self.comm.all_gather(self.shard, self.z, stream=third)
        self.comm.broadcast(self.z, 1, stream=fourth)

    def verify(self):
        reference.assert_same(self.me.device.read(self.z.address, self.size), self.expected, "z")


def across_streams(me):
    with connect(me) as comm:
        chain, a, b = Chain(me, comm), new_stream(), new_stream()
        for order in [a, b, a, me.device.stream], [b, a, a, me.device.stream]:
            chain.load()
            gate = Gate(order[0])
            chain.enqueue(order)
            threading.Timer(0.1, gate.open).start()
            chain.verify()

        # The driver may give the next stream the same handle.
        for _ in range(3):
            chain.load()
            doomed = new_stream()
            gate = Gate(doomed, 0.1)
            comm.all_reduce(chain.x, chain.y, stream=doomed)
            cuda("cuStreamDestroy_v2", doomed)
            successor = new_stream()
            comm.all_reduce(chain.y, chain.z, stream=successor)
            cuda("cuStreamSynchronize", successor)
            cuda("cuStreamDestroy_v2", successor)
            chain.verify()

        # What the application queues behind a call does not hold up the next.
        chain.load()
        comm.all_reduce(chain.x, chain.y, stream=a)
        gate = Gate(a)
        comm.all_reduce(chain.y, chain.z, stream=me.device.stream)
        chain.verify()
        assert not gate.is_open
        gate.open()


@pytest.mark.quick
def test_calls_on_other_streams_follow_in_order(streams):
    streams.run(across_streams, 2)


def beside_other_work(me):
    fixture = Fixture(me, 64 * KIB)
    case, ordinary = Case("allreduce", "fp32", 5000), fixture.arrays[0]
    registered = [r4d.Array.at(array.base, 64 * KIB, "u8", fixture.ordinal) for array in ordinary]
    for array in registered:
        fixture.comm.register(array)
    fixture.check(case, "allreduce_twoshot")
    call, _ = fixture.prepare(case)
    # On AMD, a communicator that has been captured waits for the device.
    if not hip_runtime():
        me.device.capture(call)()
    call()
    gate = Gate(new_stream(), 10)
    fixture.comm.unregister(registered[0])
    fixture.comm.unregister(fixture.buffers.pop())
    fixture.comm.allocate(KIB)
    fixture.comm.close()
    assert not gate.is_open
    gate.open()
    cuda("cuStreamSynchronize", gate.stream)
    me.barrier()


def test_close_and_unregister_do_not_wait_for_other_work(streams):
    streams.run(beside_other_work, 2)


def queued_at_close(me):
    for in_graph in False, True:
        comm = connect(me)
        chain = Chain(me, comm)
        chain.load()

        def run(chain=chain):
            chain.enqueue([me.device.stream] * 4)

        run = me.device.capture(run) if in_graph else run
        gate = Gate(me.device.stream, 0.2 * (1 + me.rank))
        run()
        comm.close()
        assert gate.is_open
        chain.verify()


@pytest.mark.parametrize("event_nodes", ["", " Off "])
def test_close_waits_for_queued_calls_and_replays(streams, event_nodes):
    streams.run(queued_at_close, 2, R4D_GRAPH_EVENTS=event_nodes)


def unchecked(me):
    def disagree(comm, in_graph):
        x = Chain(me, comm).array(4 + me.rank)

        def call():
            comm.all_reduce(x, x, stream=me.device.stream)

        call = me.device.capture(call) if in_graph else call
        Gate(me.device.stream, 0.05)
        call()

    for in_graph in False, True:
        with pytest.raises(r4d.Mismatch), connect(me) as comm:
            disagree(comm, in_graph)
        with pytest.raises(r4d.InvalidArgument, match="closed"):
            comm.check()

    # An error that has been raised once is not raised again, and an exception is not replaced.
    with connect(me) as comm:
        disagree(comm, False)
        with pytest.raises(r4d.Mismatch):
            comm.synchronize()
    with pytest.raises(KeyError), connect(me) as comm:
        disagree(comm, False)
        me.barrier()
        raise KeyError

    disagree(connect(me), False)
    me.device.synchronize()
    with pytest.warns(RuntimeWarning, match="had failed.*differ|had failed.*another call"):
        connect(me).close()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_error_that_nobody_checked_is_raised_by_close(streams):
    streams.run(unchecked, 2)


def blocked_in_close(me):
    fixture = Fixture(me, KIB, timeout=30)
    if me.rank == 0:
        fixture.prepare(Case("allreduce", "bf16", 100))[0]()
        closers = [threading.Thread(target=fixture.comm.close, daemon=True) for _ in range(2)]
        for closer in closers:
            closer.start()
            closer.join(0.2)
            assert closer.is_alive()
        with ends_soon(r4d.InvalidArgument, "closed"):
            fixture.comm.abort()
            for closer in closers:
                closer.join()
            fixture.comm.abort()
    me.barrier()
    fixture.comm.close()


def test_abort_ends_a_close_that_is_blocked(streams):
    streams.run(blocked_in_close, 2)


def freed_while_registered(me):
    def allocate():
        if hip_runtime():
            return cuda_make("hipExtMallocWithFlags", 4 * MIB, UNCACHED)
        return cuda_make("cuMemAlloc_v2", 4 * MIB)

    fixture, first = Fixture(me, KIB), allocate()
    fixture.comm.register(r4d.Array.at(first, 4 * MIB, "u8", fixture.ordinal))
    case = Case("allreduce", "fp32", 5000)
    for array, offset in zip(fixture.arrays[1], (0, MIB), strict=True):
        array.base = first + offset
    fixture.check(case, "allreduce_twoshot", shared=(True, True))
    me.barrier()
    cuda("hipFree" if hip_runtime() else "cuMemFree_v2", first)
    assert first in (allocate() for _ in range(50)), "no allocation took the freed address"
    for op, kernel in [
        ("allreduce", "allreduce_twoshot"),
        ("allreduce", "allreduce_flag"),
        ("reduce_scatter", "reduce_scatter_direct"),
        ("all_gather", "all_gather_direct"),
        ("broadcast", None),
    ]:
        fixture.check(Case(op, "fp32", 5000), kernel, shared=(True, True))
    fixture.close()


def test_memory_that_takes_a_registered_address_is_not_taken_for_it(streams):
    streams.run(freed_while_registered, 2)


def dropped(me):
    # A leak must show by filling the GPU, since other users change its free memory.
    size, count = (KIB, 10) if hip_runtime() else (8192 * MIB, 12)
    for _ in range(count):
        comm = connect(me)
        comm.allocate(size)
        with pytest.warns(ResourceWarning, match="rank . of 2 .* was never closed"):
            del comm
            gc.collect()

    # Its graph must go on working.
    chain = Chain(me, connect(me))
    replay = me.device.capture(lambda: chain.enqueue([me.device.stream] * 4))
    with pytest.warns(ResourceWarning):
        chain.comm = None
    connect(me).close()
    chain.load()
    replay()
    chain.verify()
    me.barrier()


def test_dropped_communicators_warn_and_go_at_the_next_creation(streams):
    streams.run(dropped, 2)
