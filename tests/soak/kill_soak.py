"""Kills ranks at random moments, from set-up on, and times how soon the survivors report it.

    PYTHONPATH=python:tests/support python tests/soak/kill_soak.py [--gpu] KILLS

Survivors check every result until then. Afterwards they close, and make a group of their own.
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import random
import sys
import threading
import time
import traceback
import uuid
from dataclasses import dataclass
from multiprocessing.connection import Connection

import bare_fixture
import r4d
from comm_fixture import KIB, MIB, ROWS, Case, Fixture
from r4d.testing.device import Cpu, Gpu, gpu_count

OPS = ["allreduce", "reduce_scatter", "all_gather", "broadcast"]
# Seconds for any step that should not wait at all.
PATIENCE = 60


@dataclass
class Trial:
    seed: int
    on_gpu: bool
    deadline: float

    def __post_init__(self):
        dice = random.Random(self.seed)
        self.name, self.is_bare = str(uuid.uuid4()), self.seed % 3 == 2
        self.world = dice.choice([2, 3] if self.is_bare else [2, 3, 4])
        self.victim = dice.randrange(self.world)
        # Short lives are likelier, so that some end within a communicator's creation. That
        # takes much longer where processes take turns on one GPU.
        self.lifetime = 3 * dice.random() if self.on_gpu else 0.1 * dice.random() ** 3


@dataclass
class Member:
    """A rank that meets the others through the parent. A killed one could keep a shared lock."""

    rank: int
    world: int
    device: Cpu | Gpu
    parent: Connection

    def exchange(self, mine):
        self.parent.send(mine)
        return self.parent.recv()

    def barrier(self):
        self.exchange(None)


def repeat(me, call, check, verify):
    # So that the ranks spend their time inside calls, and on a GPU, with more queued behind.
    for _ in range(8):
        call()
    me.device.synchronize()
    check()
    verify()


def bare_calls(me, fixture, dice):
    while True:
        numel = dice.choice([500, bare_fixture.lamport_limit(me) // 2 + dice.randrange(1, 50_000)])
        call, verify = fixture.prepare("bf16", numel)
        repeat(me, call, lambda: r4d.ar_check(fixture.flags), verify)


def collectives(me, comm, dice):
    fixture = Fixture(me, 512 * KIB, comm)
    while True:
        case = Case(dice.choice(OPS), "bf16", int(50_000 ** dice.random()))
        shared = [dice.random() < 0.5] * 2
        call, verify = fixture.prepare(case, dice.choice(ROWS[case.op]), shared=shared)
        repeat(me, call, comm.check, verify)


def live(me, trial):
    """When this rank learnt of the death, from what, and when it had closed."""

    def connect(rank, world, name, timeout):
        options = {"rendezvous": name, "timeout": timeout, "max_bytes": 256 * KIB, "exact": False}
        return r4d.Communicator(rank, world, me.device.name, **options)

    # Loading the kernels is no part of any wait.
    connect(0, 1, f"{trial.name} {me.rank}", PATIENCE).close()
    r4d.ar_set_timeout_ms(int(trial.deadline * 1000))
    bare, comm, dice = (
        trial.is_bare and bare_fixture.Fixture(me, 2 * MIB),
        None,
        random.Random(trial.seed),
    )
    me.exchange("ready")
    try:
        if bare:
            bare_calls(me, bare, dice)
        comm = connect(me.rank, me.world, trial.name, trial.deadline)
        collectives(me, comm, dice)
    except (r4d.Timeout, r4d.PeerFailed, r4d.Unsupported) as error:
        told, phase = time.monotonic(), "bare calls" if bare else "calls" if comm else "creation"
        cause = f"{type(error).__name__} in {phase}"
    if me.rank == trial.victim:
        threading.Event().wait(PATIENCE)
    if comm:
        comm.close()
    for pointer in bare.peer_scratch + bare.peer_flags if bare else []:
        r4d.ar_ipc_close(pointer)
    closed = time.monotonic()

    me.rank, me.world = me.rank - (me.rank > trial.victim), me.world - 1
    with connect(me.rank, me.world, f"{trial.name} again", PATIENCE) as comm:
        Fixture(me, 16 * KIB, comm).check(Case("allreduce", "bf16", 5000))
    return told, cause, closed


def run_rank(rank, trial, parent):
    os.environ["R4D_PLATFORM"] = "gpu" if trial.on_gpu else "host"
    try:
        device = Gpu(rank % gpu_count()) if trial.on_gpu else Cpu()
        parent.send(live(Member(rank, trial.world, device, parent), trial))
    except Exception:
        parent.send(RuntimeError(f"rank {rank} of {trial}: {traceback.format_exc()}"))


def hear(pipe):
    if not pipe.poll(PATIENCE):
        raise RuntimeError("a rank hangs")
    if isinstance(message := pipe.recv(), Exception):
        raise message
    return message


def kill_one(trial):
    """For each survivor, the seconds from the kill to its error and to its close, and the error."""
    pipes, ranks, context = [], [], multiprocessing.get_context("forkserver")
    with contextlib.ExitStack() as cleanup:
        for rank in range(trial.world):
            ours, theirs = context.Pipe()
            pipes.append(cleanup.enter_context(ours))
            ranks.append(context.Process(target=run_rank, args=(rank, trial, theirs)))
            with theirs:
                ranks[-1].start()
            cleanup.callback(ranks[-1].join)
            cleanup.callback(ranks[-1].kill)
        messages = []
        while "ready" not in messages:
            messages = [hear(pipe) for pipe in pipes]
            for pipe in pipes:
                pipe.send(messages)
        time.sleep(trial.lifetime)
        killed = time.monotonic()
        ranks[trial.victim].kill()
        reports = [hear(pipe) for rank, pipe in enumerate(pipes) if rank != trial.victim]
        for rank in ranks:
            rank.join(PATIENCE)
    return [(told - killed, closed - killed, cause) for told, cause, closed in reports]


def soak(kills, on_gpu, deadline):
    """The longest time from a kill to a survivor's error."""
    reports = [one for seed in range(kills) for one in kill_one(Trial(seed, on_gpu, deadline))]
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
