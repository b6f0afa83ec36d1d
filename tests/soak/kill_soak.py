"""Kills ranks at random moments, from set-up on, and times how soon the survivors report it.

    PYTHONPATH=python:tests/support python tests/soak/kill_soak.py [--gpu] KILLS

Survivors check every result until then. Afterwards they close, and make a group of their own.
"""

import argparse
import collections
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import bare_fixture
import r4d
from comm_fixture import KERNELS, KIB, MIB, Case, Fixture
from r4d.testing.ranks import Rank, run_ranks

OPS = list(KERNELS)
# Seconds for any step that should not wait at all.
PATIENCE = 60


@dataclass
class Scenario:
    seed: int
    on_gpu: bool
    deadline: float

    def __post_init__(self) -> None:
        generator = random.Random(self.seed)
        self.name, self.is_bare = str(uuid.uuid4()), self.seed % 3 == 2
        self.world = generator.choice([2, 3] if self.is_bare else [2, 3, 4])
        self.victim = generator.randrange(self.world)
        # Short lives are likelier, so that some end within a communicator's creation. That
        # takes much longer where processes take turns on one GPU.
        self.lifetime = 3 * generator.random() if self.on_gpu else 0.1 * generator.random() ** 3


Action = Callable[[], object]


def repeat(me: Rank, call: Action, check: Action, verify: Action) -> None:
    # Several calls at once keep the ranks inside calls, and on a GPU keep more calls queued.
    for _ in range(8):
        call()
    me.device.synchronize()
    check()
    verify()


def bare_calls(me: Rank, fixture: bare_fixture.Fixture, generator: random.Random) -> None:
    while True:
        numel = generator.choice(
            [500, bare_fixture.lamport_limit(me) // 2 + generator.randrange(1, 50_000)]
        )
        call, verify = fixture.prepare("bf16", numel)
        repeat(me, call, lambda: r4d.ar_check(fixture.flags), verify)


def collectives(me: Rank, comm: r4d.Communicator, generator: random.Random) -> None:
    fixture = Fixture(me, 512 * KIB, comm)
    while True:
        case = Case(generator.choice(OPS), "bf16", int(50_000 ** generator.random()))
        shared = [generator.random() < 0.5] * 2
        call, verify = fixture.prepare(case, generator.choice(KERNELS[case.op]), shared=shared)
        repeat(me, call, comm.check, verify)


def schedule_death(me: Rank, scenario: Scenario) -> float:
    """The time at which the victim will die. The ranks use no barrier or exchange after this."""
    death = max(me.exchange(time.monotonic())) + scenario.lifetime
    if me.rank == scenario.victim:
        # SIGALRM has no handler here, so like SIGKILL it ends the process wherever it is.
        signal.setitimer(signal.ITIMER_REAL, max(death - time.monotonic(), 1e-6))
    return death


def live(me: Rank, scenario: Scenario) -> tuple[float, float, str]:
    """The seconds from the kill to this rank's error and to its close, and the error."""

    def connect(rank: int, world: int, name: str, timeout: float) -> r4d.Communicator:
        options = {"rendezvous": name, "timeout": timeout, "max_bytes": 256 * KIB, "exact": False}
        return r4d.Communicator(rank, world, me.device.name, **options)

    # Loading the kernels is no part of any wait.
    connect(0, 1, f"{scenario.name} {me.rank}", PATIENCE).close()
    r4d.ar_set_timeout_ms(int(scenario.deadline * 1000))
    bare = bare_fixture.Fixture(me, 2 * MIB) if scenario.is_bare else None
    comm, generator = None, random.Random(scenario.seed)
    killed = schedule_death(me, scenario)
    try:
        if bare:
            bare_calls(me, bare, generator)
        comm = connect(me.rank, me.world, scenario.name, scenario.deadline)
        collectives(me, comm, generator)
    except (r4d.Timeout, r4d.PeerFailed, r4d.Unsupported) as error:
        told, phase = time.monotonic(), "bare calls" if bare else "calls" if comm else "creation"
        cause = f"{type(error).__name__} in {phase}"
    if me.rank == scenario.victim:
        threading.Event().wait(PATIENCE)
    if comm:
        comm.close()
    for pointer in bare.peer_scratch + bare.peer_flags if bare else []:
        r4d.ar_ipc_close(pointer)
    closed = time.monotonic()

    me.rank, me.world = me.rank - (me.rank > scenario.victim), me.world - 1
    with connect(me.rank, me.world, f"{scenario.name} again", PATIENCE) as comm:
        Fixture(me, 16 * KIB, comm).check(Case("allreduce", "bf16", 5000))
    return told - killed, closed - killed, cause


def soak(kills: int, on_gpu: bool, deadline: float) -> float:
    """The longest time from a kill to a survivor's error."""
    if on_gpu and os.environ.get("CUDA_MPS_PIPE_DIRECTORY"):
        raise RuntimeError("this soak kills ranks, which is not safe under MPS")
    reports = []
    for seed in range(kills):
        scenario = Scenario(seed, on_gpu, deadline)
        results = run_ranks(
            live, scenario.world, scenario, on_gpu=on_gpu, patience=PATIENCE, victim=scenario.victim
        )
        assert results.pop(scenario.victim) is None, f"the victim of {scenario} survived"
        reports += results
    errors, closes, causes = zip(*reports, strict=True)
    print(f"{kills} ranks killed, {len(reports)} survivors, a deadline of {deadline} s")
    print(f"from the kill: the slowest error {max(errors):.3f} s, close {max(closes):.3f} s")
    print(f"errors that came before their kill: {sum(seconds < 0 for seconds in errors)}")
    for cause, count in sorted(collections.Counter(causes).items()):
        print(f"{count:5} {cause}")
    return max(errors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kills", type=int)
    parser.add_argument("--gpu", action="store_true", help="never under MPS")
    arguments = parser.parse_args()
    multiprocessing.set_forkserver_preload(["numpy", "r4d"])
    seconds = 2.0 if arguments.gpu else 0.5
    if soak(arguments.kills, arguments.gpu, seconds) > seconds + 1:
        sys.exit("a survivor took longer than its deadline plus a second")
