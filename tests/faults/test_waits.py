"""Every wait ends soon after an abort, Ctrl-C, or a peer's close or death."""

import os
import signal
import subprocess
import sys
import threading
import time
import uuid

import pytest

import r4d
from comm_fixture import KIB, Case, Fixture, connect
from gate import SOON, ends_soon
from programs import ROOT

pytestmark = pytest.mark.timeout(180)
DELAY = 0.2


def waits(fixture):
    """Calls that wait for the peers: in a kernel, or on the bootstrap socket."""
    comm, buffer = fixture.comm, fixture.buffers[0]

    def collective(op, kernel=None):
        call, _ = fixture.prepare(Case(op, "bf16", 3000), kernel, shared=(True, True))
        call(), fixture.me.device.synchronize(), comm.check()

    return {
        "lamport": lambda: collective("allreduce", "allreduce_lamport"),
        "flag": lambda: collective("all_gather", "all_gather_direct"),
        "progress": lambda: comm.broadcast(buffer, progress=len),
        "empty": lambda: comm.allocate(KIB),
        "register": lambda: comm.register(buffer),
        "unregister": lambda: comm.unregister(buffer),
    }


def stopped(me, stop):
    """One rank waits, one stops it, and the third stays away. Rank 0 takes each part in turn."""
    names = ["lamport", "flag", "progress", "empty", "register", "unregister"]
    for turn, name in enumerate(names):
        fixture = Fixture(me, 16 * KIB, timeout=10, max_bytes=64 * KIB)
        waiter, stopper = turn % 3, (turn + (stop != "own abort")) % 3
        me.barrier()
        timer = threading.Timer(
            DELAY, fixture.comm.close if stop == "close" else fixture.comm.abort
        )
        if me.rank == stopper:
            timer.start()
        if me.rank == waiter:
            kind = r4d.Aborted if stop == "own abort" else r4d.PeerFailed
            with ends_soon(kind, "aborted|has left the group", after=DELAY):
                waits(fixture)[name]()
        if me.rank == stopper:
            timer.join()
        fixture.close()


@pytest.mark.parametrize("stop", ["own abort", "abort", "close"])
def test_an_abort_or_a_peers_close_ends_every_kind_of_wait(all_processes, stop):
    all_processes.run(stopped, 3, stop)


def adopted(me, has_sockets):
    """Ranks that differ in their machine's id cannot count on each other's sockets."""
    if not has_sockets:
        os.environ["R4D_HOST_ID"] = str(me.rank)
    for stop in ["abort", "close"]:
        mine, handle = r4d.ar_ipc_alloc(r4d.workspace_bytes(2, "cpu", KIB))
        buffers = [r4d.ar_ipc_open(h) if h != handle else mine for h in me.exchange(handle)]
        comm = r4d.Communicator(me.rank, 2, "cpu", buffers=buffers, max_bytes=KIB, timeout=10)
        fixture = Fixture(me, 16 * KIB, comm)
        fixture.check(Case("allreduce", "bf16", 3000))
        if me.rank == 0:
            time.sleep(DELAY)
            getattr(comm, stop)()
        else:
            with ends_soon((r4d.PeerFailed, r4d.Mismatch), "rank 0", after=DELAY):
                waits(fixture)["lamport" if has_sockets else "empty"]()
        fixture.close()


@pytest.mark.parametrize("has_sockets", [True, False])
def test_likewise_on_adopted_buffers(cpu, has_sockets):
    cpu.run(adopted, 2, has_sockets)


def finished_first(me):
    for turn in range(30):
        fixture = Fixture(me, 256 * KIB, max_bytes=16 * KIB)
        call, verify = fixture.prepare(Case("allreduce", "fp32", 60_000), "allreduce_twoshot")
        call()
        if me.rank != turn % me.world:
            time.sleep(0.01)
            verify()
        fixture.comm.close()


def test_a_peer_that_only_finished_first_is_no_fault(cpu):
    cpu.run(finished_first, 3)


RANK = """
import os, signal, sys
from concurrent.futures import ThreadPoolExecutor
import r4d
from r4d.testing.device import Cpu, Gpu
rank, world, name = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
device = Cpu() if os.environ["R4D_PLATFORM"] == "host" else Gpu(0)
signal.signal(signal.SIGINT, signal.default_int_handler)
def join():
    global comm, x
    comm = r4d.Communicator(rank, world, device.name, rendezvous=name, timeout=20)
    x = r4d.Array.at(device.allocate(4096), 1024, "fp32", comm.allocate(4).device)
def collective():
    comm.all_reduce(x, x, stream=device.stream), device.synchronize(), comm.check()
def bare():
    a, b, c, d = (r4d.ar_ipc_alloc(size)[0] for size in (8192, 8192, 2048, 2048))
    seq = device.allocate(2048)
    r4d.ar_oneshot_2rank_exact(a, b, c, d, seq, 256, x.address, x.address, 8, 2, *[0] * 5)
def in_thread(call):
    with ThreadPoolExecutor() as threads:
        future = threads.submit(call)
        future.add_done_callback(lambda _: say(type(future.exception()).__name__))
        future.result()
def raises(*_):
    raise LookupError
def say(word):
    print(word, flush=True)
try:
    exec(sys.argv[4])
except BaseException as error:
    say(f"{type(error).__name__}: {error}")
"""


@pytest.fixture
def start(request):
    """Starts ranks that each run a line of Python, and ends them after the test."""
    name, ranks = str(uuid.uuid4()), []

    def start(place, *lines, world=None):
        environment = {"R4D_PLATFORM": "auto" if place.on_gpu else "host", **place.environment}
        for rank, line in enumerate(lines):
            command = [sys.executable, "-c", RANK, str(rank), str(world or len(lines)), name, line]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            ranks.append(subprocess.Popen(command, env=os.environ | environment, cwd=ROOT, **pipes))
        return ranks

    yield start
    for rank in ranks:
        rank.kill()
        rank.stdin.close(), rank.stdout.close(), rank.wait()


def answer(rank, disturb):
    """What a rank that is about to wait says once it has been disturbed."""
    assert rank.stdout.readline() == "ready\n"
    time.sleep(2 * DELAY)
    began = time.monotonic()
    disturb()
    said = rank.stdout.readline()
    print(f"the wait ended after {time.monotonic() - began:.3f} s")
    assert time.monotonic() - began < SOON, said
    return said


@pytest.mark.parametrize(
    "call",
    [
        "comm.allocate(4)",
        "collective()",
        "comm.all_reduce(x, x), comm.close()",
        "comm.broadcast(x, progress=len)",
    ],
)
def test_ctrl_c(start, all_processes, call):
    waiter, _ = start(all_processes, f"join(), say('ready'), {call}", "join(), input()")
    assert answer(waiter, lambda: waiter.send_signal(signal.SIGINT)) == "KeyboardInterrupt: \n"


@pytest.mark.parametrize(
    "line",
    [
        "say('ready'), join()",
        "rank = 1; say('ready'), join()",
        "world = 1; join(), say('ready'), bare()",
    ],
)
def test_ctrl_c_in_creation_and_in_a_bare_call(start, cpu, line):
    [waiter] = start(cpu, line, world=2)
    assert answer(waiter, lambda: waiter.send_signal(signal.SIGINT)) == "KeyboardInterrupt: \n"


@pytest.mark.parametrize("call", ["collective", "lambda: comm.allocate(4)"])
def test_ctrl_c_ends_the_waits_of_other_threads(start, cpu, call):
    waiter, _ = start(cpu, f"join(), say('ready'), in_thread({call})", "join(), input()")
    assert answer(waiter, lambda: waiter.send_signal(signal.SIGINT)) == "Aborted\n"
    assert waiter.stdout.readline() == "KeyboardInterrupt: \n"


@pytest.mark.parametrize("call", ["collective()", "comm.allocate(4)"])
@pytest.mark.parametrize(
    ("handler", "words"),
    [
        ("raises", "LookupError"),
        ("lambda *_: (comm.close(), sys.exit(3))", "SystemExit: 3"),
        ("lambda *_: say('noted')", "noted"),
    ],
)
def test_a_handler_of_the_applications_ends_a_wait_only_if_it_raises(
    start, cpu, call, handler, words
):
    line = f"join(), signal.signal(signal.SIGINT, {handler}), say('ready'), {call}, say('done')"
    waiter, peer = start(cpu, line, f"join(), input(), {call}, say('done')")
    assert answer(waiter, lambda: waiter.send_signal(signal.SIGINT)).startswith(words)
    if words == "noted":
        print(file=peer.stdin, flush=True)
        assert waiter.stdout.readline() == peer.stdout.readline() == "done\n"


@pytest.mark.parametrize(
    ("victim", "waiter", "call"),
    [("input()", 1, "collective()"), ("collective()", 1, "collective()"), ("input()", 2, "")],
)
def test_a_death_is_reported_at_once(start, all_processes, victim, waiter, call):
    """A third rank stays away, and a forked child of the victim lives on."""
    lines = ["join(), input()"] * 3
    lines[waiter] = f"join(), say('ready'), {call or 'comm.allocate(4)'}"
    dies = 2 if waiter == 1 else 0
    lines[dies] = f"join(), os.fork() or (sys.stdin.read(), os._exit(0)), {victim}"
    ranks = start(all_processes, *lines)
    said = answer(ranks[waiter], ranks[dies].kill)
    assert said.startswith("PeerFailed") and f"rank {dies} has left the group" in said


def exception_in_with(me):
    with pytest.raises(KeyError if me.rank else r4d.PeerFailed), connect(me, timeout=10) as comm:
        if me.rank:
            raise KeyError
        comm.allocate(KIB)


def test_an_exception_that_leaves_a_with_block_frees_the_peers(cpu):
    cpu.run(exception_in_with, 2)
