"""The ends of a communicator's life, and what ranks must tell apart: forks, copies and builds."""

import copy
import ctypes
import gc
import hashlib
import os
import shutil
import subprocess
import sys
import threading
import time
import uuid

import numpy as np
import pytest

import r4d
from comm_fixture import KIB, Case, Fixture, connect
from cpp_fixture import CXX
from programs import ROOT, attempt, output
from setup_fixture import address, held, join, outcome, this_build

pytestmark = pytest.mark.timeout(120)
BUILD = ROOT / "build"


def test_nothing_touches_adopted_buffers_once_close_has_returned(tmp_path):
    program, linking = tmp_path / "race", [BUILD / "r4d.so", f"-Wl,-rpath,{BUILD}"]
    output(
        *CXX,
        "-O1",
        "-I",
        ROOT / "include",
        ROOT / "tests/faults/close_race.cpp",
        *linking,
        "-o",
        program,
    )
    assert output(program) == "passed\n"


def closed_during_a_call(me):
    fixture = Fixture(me, 16 * KIB)
    call, _ = fixture.prepare(Case("allreduce", "fp32", 3000))
    unwritten = fixture.target.get()
    if me.rank == 1:
        time.sleep(0.5)
        call()
        fixture.comm.close()
        return fixture.target.get()
    threading.Thread(target=call).start()
    time.sleep(0.1)
    fixture.comm.close()
    assert fixture.target.get() != unwritten
    return fixture.target.get()


def test_close_waits_for_another_threads_call(cpu):
    first, second = cpu.run(closed_during_a_call, 2)
    assert first == second


def closed_by_its_own_callback(me):
    with connect(me) as comm:
        x = np.full(100, me.rank)
        comm.broadcast(x, 1, 80, progress=lambda _: comm.close())
    assert (x == 1).all()


def test_a_callback_may_close_its_communicator(cpu):
    cpu.run(closed_by_its_own_callback, 2)


def dropped(me):
    connect(me).close()
    before = held()
    for _ in range(10):
        with pytest.warns(ResourceWarning, match="was never closed"):
            connect(me).allocate(KIB)
    connect(me).close()
    assert held() == before

    # Copies and bound methods keep it open.
    for keep in copy.copy, copy.deepcopy, lambda comm: comm:
        all_reduce = keep(connect(me)).all_reduce
        gc.collect()
        assert all_reduce(np.arange(3)).tolist() == [0, 2, 4]


def test_dropped_communicators_warn_and_free_their_memory(cpu):
    cpu.run(dropped, 2)


def forked(me):
    fixture = Fixture(me, 16 * KIB, timeout=5)
    call, _ = fixture.prepare(Case("allreduce", "bf16", 3000))

    def leaves_with_an_exception():
        with pytest.raises(KeyError), fixture.comm:
            raise KeyError

    def is_refused():
        for use in call, fixture.comm.abort, fixture.comm.check, lambda: fixture.comm.allocate(KIB):
            with pytest.raises(r4d.InvalidArgument, match="fork"):
                use()

    def drops_it():
        fixture.comm = fixture.buffers = None
        gc.collect()

    def makes_its_own():
        with join(str(uuid.uuid4()), 0, 1) as own:
            assert own.all_reduce(np.arange(3)).tolist() == [0, 1, 2]

    on_cpu = me.device.name == "cpu"
    for action in [leaves_with_an_exception, fixture.comm.close, is_refused, drops_it] + [
        makes_its_own
    ] * on_cpu:
        if me.rank == 0:
            if (child := os.fork()) == 0:
                status = 1
                try:
                    action()
                    status = 0
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0, action
        fixture.check(Case("allreduce", "bf16", 3000), shared=(True, True))
        fixture.comm.allocate(KIB)
    fixture.close()


def test_a_forked_child_does_its_parent_no_harm(processes):
    processes.run(forked, 2)


SUMS = """
import os, sys, numpy, r4d
def run(rank):
    with r4d.Communicator(rank, 2, "cpu", rendezvous=sys.argv[1], timeout=5) as comm:
        x = comm.empty(50_000, "i64")
        x[:] = numpy.arange(50_000) * (rank + 1)
        comm.register(ordinary := x.copy())
        for array in x, ordinary:
            assert (comm.all_reduce(array, array) == numpy.arange(50_000) * 3).all()
        os.write(1, b"%d\\n" % os.getpid())
"""
# Both ranks are process 1, and have inherited whatever r4d knew of their parent.
FORKS = """
import ctypes
r4d.Communicator(0, 1, "cpu", rendezvous=sys.argv[1]).close()
for rank in 0, 1:
    if os.fork() == 0:
        assert ctypes.CDLL(None).unshare(0x20000000) == 0
        os._exit(run(rank) or 0 if os.fork() == 0 else os.wait()[1] != 0)
assert not any(os.wait()[1] for _ in range(2))
"""


def together(*commands, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    running = [subprocess.Popen(command, **pipes, **options) for command in commands]
    return [process.communicate()[0] for process in running]


def test_ranks_in_pid_namespaces_of_their_own_meet():
    unshare = ["unshare", "--pid", "--fork"]
    if attempt(*unshare, "true").returncode:
        pytest.skip("needs the right to make a PID namespace")
    name = str(uuid.uuid4())
    ranks = [[*unshare, sys.executable, "-c", f"{SUMS}run({rank})", name] for rank in (0, 1)]
    assert together(*ranks) == ["1\n", "1\n"]
    assert output(sys.executable, "-c", SUMS + FORKS, name, OPENBLAS_NUM_THREADS="1") == "1\n1\n"


STRANGER = """
import os, socket, sys
name = "\\0" + sys.argv[1]
os.setuid(4321)
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
    listener.bind(name), listener.listen(), print(flush=True), sys.stdin.read()
"""


@pytest.mark.parametrize("prefix", [[], ["unshare", "--pid", "--fork"]])
def test_another_user_is_refused(prefix):
    if os.geteuid() != 0 or attempt(*prefix, "true").returncode:
        pytest.skip("needs the right to be another user")
    name = str(uuid.uuid4())
    command = [*prefix, sys.executable, "-c", STRANGER, address(name)[1:]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stranger:
        stranger.stdout.readline()
        assert "another user's process" in outcome(lambda: join(name, 1))[1]


def test_the_build_is_named_by_a_hash_of_the_sources():
    digest = hashlib.sha1()
    for folder in "kernels", "src":
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".rs", ".h", ".cu", ".cpp"):
                digest.update(f"../{path.relative_to(ROOT)}".encode() + path.read_bytes())
    assert this_build().decode() == f"{r4d.__version__}+{digest.hexdigest()[:12]}"


MEETS = """
import sys, r4d
rank = int(sys.argv[2])
try:
    r4d.Communicator(rank, 2, "cpu", rendezvous=sys.argv[1], timeout=20).close()
except r4d.Mismatch as error:
    print(error)
print(r4d.ar_ipc_alloc(64)[1].hex())
"""


def test_builds_of_other_sources_do_not_meet(tmp_path, monkeypatch):
    monkeypatch.setenv("R4D_PLATFORM", "host")
    library = shutil.copytree(ROOT / "python/r4d", tmp_path / "r4d") / "r4d.so"
    library.write_bytes(library.read_bytes().replace(this_build()[-12:], b"0" * 12))
    name = str(uuid.uuid4())
    # Only the second rank finds the other build, which lies in the working folder.
    ours, theirs = together(
        [sys.executable, "-c", f"import sys; del sys.path[0]\n{MEETS}", name, "0"],
        [sys.executable, "-c", MEETS, name, "1"],
        cwd=tmp_path,
    )
    for printed in ours, theirs:
        assert "+000000000000" in printed and "built from the same sources" in printed
    with pytest.raises(r4d.Mismatch, match="built from the same sources"):
        r4d.ar_ipc_open(bytes.fromhex(theirs.split()[-1]))


def two_copies(_, folder):
    class Config(ctypes.Structure):
        _fields_ = [("words", ctypes.c_int64 * 3), ("device", ctypes.c_char_p)]
        _fields_ += [("defaults", ctypes.c_int64 * 4)]

    copies = [ctypes.CDLL(shutil.copy(r4d.library_path(), f"{folder}/{k}.so")) for k in (0, 1)]
    config, handles = Config((64, 0, 1), b"cpu"), [ctypes.c_void_p() for _ in copies]
    for library, handle in zip(copies, handles, strict=True):
        name = str(uuid.uuid4()).encode()
        assert library.r4d_comm_create(ctypes.byref(config), name, ctypes.byref(handle)) == 0
    for function in "r4d_comm_check", "r4d_comm_abort", "r4d_comm_close":
        assert [copies[k][function](handles[1 - k]) for k in (0, 1)] == [2, 2]
    assert [copies[k].r4d_comm_check(handles[k]) for k in (0, 1)] == [0, 0]


def test_a_copy_of_the_library_refuses_anothers_handles(cpu, tmp_path):
    cpu.run(two_copies, 1, tmp_path)
