"""Seeded damage to all that r4d parses. It must give an answer or an error of a known kind.

R4D_TEST_FUZZ multiplies the number of cases. Each test runs in a process that may crash.
"""

import collections
import ctypes
import os
import random
import re
import struct
import zlib

import pytest

import r4d
import reference
from setup_fixture import create_through, held, outcome

SCALE = int(os.environ.get("R4D_TEST_FUZZ", 1))
EDGES = [
    0,
    1,
    2,
    3,
    16,
    17,
    255,
    2048,
    4096,
    *(2**n + d for n in (31, 32, 38, 63) for d in (-1, 0)),
]
# Variable-length numbers at and past their limits, broken UTF-8, and a NaN.
SPLINTERS = [b"\0", b"\xff" * 4 + b"\x0f", b"\xff" * 9 + b"\1", b"\xff" * 20, b"\xc3", b"\xf8\x7f"]


def damaged(generator, raw, keep_length=False):
    data = bytearray(raw)
    for _ in range(generator.choice([1, 1, 1, 2, 5])):
        at = generator.randrange(len(data) + 1)
        flipped = bytes(byte ^ 1 << generator.randrange(8) for byte in data[at : at + 1])
        piece = generator.choice(
            [flipped, flipped, generator.randbytes(4), generator.choice(SPLINTERS), b""]
        )
        data[at : at + generator.choice([len(piece)] * 4 + [0, 1, len(data)])] = piece
    return bytes(data.ljust(len(raw), b"\0")[: len(raw)] if keep_length else data)


def tally(outcomes):
    """A panic, which is a bug, would come as a plain `Error`."""
    kinds = collections.Counter()
    for kind, message in outcomes:
        assert kind is not r4d.Error and "panic" not in message, message
        kinds[kind] += 1
    print(dict(kinds))
    return kinds


def handles(me):
    """Checksums are made right, as in src/bare/handle.rs, so that the damage gets past them."""
    pointer, handle = r4d.ar_ipc_alloc(4096)
    me.device.write(pointer, b"\x42")
    generator, before = random.Random(1), held()

    def attempt():
        forged = bytearray(damaged(generator, handle, generator.random() < 0.9))
        if len(forged) == len(handle):
            struct.pack_into("Q", forged, generator.randrange(40, 104, 8), generator.choice(EDGES))
            # It names this process, or one that cannot exist.
            struct.pack_into("Q", forged, 72, generator.choice([os.getpid(), 2**40]))
            struct.pack_into("I", forged, 32, 0)
            struct.pack_into("I", forged, 32, zlib.crc32(forged))
        try:
            opened = r4d.ar_ipc_open(forged)
        except r4d.Error as error:
            return type(error), str(error)
        assert me.device.read(opened, 1) == b"\x42", "it opened other memory"
        r4d.ar_ipc_close(opened)
        return None, ""

    kinds = tally(attempt() for _ in range(5000 * SCALE))
    assert held() == before
    assert {None, r4d.InvalidArgument, r4d.Mismatch, r4d.PeerFailed, r4d.Unsupported} <= set(kinds)


def packets(_):
    """It stops before memory is used, since a rank must believe what a peer says of its own."""
    generator, before = random.Random(2), held()

    def attempt():
        target, seed = generator.randrange(20), generator.random()

        def meddle(number, packet, _):
            if b"map the peers" in packet:
                return None
            return damaged(random.Random(seed), packet) if number == target else packet

        return create_through(meddle, 0.05)

    kinds = tally(result for _ in range(200 * SCALE) for result in attempt())
    assert held() == before
    assert None not in kinds and r4d.Mismatch in kinds


def introductions(_):
    generator = random.Random(3)

    def exchange(mine):
        release = mine[0] + 1
        theirs = mine[:release] + b"\1" + mine[release + 1 :]
        used = len(theirs.rstrip(b"\0"))
        return [mine, damaged(generator, theirs[:used], True) + theirs[used:]]

    def create():
        return r4d.Communicator(0, 2, "cpu", exchange=exchange, timeout=0.001)

    kinds = tally(outcome(create) for _ in range(1000 * SCALE))
    assert set(kinds) == {r4d.Mismatch, r4d.Unsupported, r4d.Timeout}


def mailboxes(me):
    """Rank 1's first message is rank 0's own, damaged, in a slot of src/bootstrap/mailboxes.rs."""
    generator, slot = random.Random(4), 1024
    buffers = [me.device.allocate(r4d.workspace_bytes(2, "cpu", 1024)) for _ in range(2)]

    def attempt(message):
        ctypes.memset(buffers[0], 0, 32 * slot)
        length = generator.choice([len(message)] * 9 + [0, 1001, 2**32 - 1])
        body = struct.pack("I", length) + struct.pack("Q1008s", 1, message)
        me.device.write(buffers[0] + 17 * slot, struct.pack("I", zlib.crc32(body)) + body)
        return outcome(
            lambda: r4d.Communicator(0, 2, "cpu", buffers=buffers, max_bytes=1024, timeout=0.001)
        )

    attempt(b"")
    first = me.device.read(buffers[1] + 16 * slot, slot)
    message = first[16 : 16 + struct.unpack_from("I", first, 4)[0]]
    assert b"agree on their settings" in message
    kinds = tally(attempt(damaged(generator, message)) for _ in range(2000 * SCALE))
    assert None not in kinds and {r4d.Mismatch, r4d.Timeout} <= set(kinds)


def queries(_):
    generator, rows = random.Random(5), {row["name"]: row["op"] for row in r4d.kernels()}
    usual = {
        "world_size": [1, 2, 2, 3, 8, 16],
        "dtype": [*reference.TYPES, "torch.bfloat16"],
        "numel": [4096, *EDGES],
        "rows": [1, 4, 512, 513, *EDGES],
        "cols": [8, 5120, 16384, *EDGES],
        "reduce": reference.OPS,
        "exact": [0, 1, "False"],
        "comm": [0, 1, True],
        "min_abi": [0, 1],
    }
    odd = [
        *EDGES,
        -1,
        -(2**63),
        2**200,
        1.5,
        float("nan"),
        None,
        "",
        b"\xff",
        "\ud800",
        [],
        "İ" * 999,
    ]

    def bent(text):
        if generator.random() < 0.95:
            return text
        return damaged(generator, str(text).encode()).decode(errors="surrogateescape")

    answers = set()
    for _ in range(5000 * SCALE):
        op = generator.choice(list(rows.values()))
        query = {
            bent(key): bent(generator.choice(values))
            if generator.random() < 0.93
            else generator.choice(odd)
            for key, values in usual.items()
            if key == "world_size" or generator.random() < 0.6
        }
        os.environ["R4D_TUNING"] = generator.choice(
            ["", "", "", repr(damaged(generator, b"link=pcie, flag_gbps=2.5e1"))[2:-1]]
        )
        asked = bent(op)
        answer, verdicts = r4d.select(asked, **query), r4d.explain(asked, **query)
        assert answer == next((row["name"] for row in verdicts if row["ok"]), None), query
        assert all(row["ok"] != bool(row["reason"]) for row in verdicts), query
        answers.add(answer)
    assert len(answers) > 8 and answers <= {None, *rows}
    assert len(r4d.selections()) == 256


def tunings(_):
    generator, kinds = random.Random(6), collections.Counter()
    whole = (
        "link=pcie, flag_gbps=2.5e1; allreduce@4: model <1 KiB, multimem/lamport <=64K, "
        "twoshot <1.5M, fallback/flag; all_gather@2: direct"
    )
    words = [*re.findall(r"\w+|.", whole), *map(str, EDGES), "nan", "inf", "≤", "İ"]
    for _ in range(2000 * SCALE):
        shuffled = re.findall(r"\w+|.", whole)
        at = generator.randrange(len(shuffled))
        shuffled[at : at + generator.choice([0, 1, 1, 99])] = generator.sample(
            words, generator.randrange(3)
        )
        broken = (
            damaged(generator, whole.encode()).replace(b"\0", b"").decode(errors="surrogateescape")
        )
        os.environ["R4D_TUNING"] = text = generator.choice(["".join(shuffled), broken])
        query = {"world_size": 4, "comm": 1, "exact": 0, "numel": 1 << generator.randrange(24)}
        answer, verdicts = r4d.select("allreduce", **query), r4d.explain("allreduce", **query)
        assert answer == next((row["name"] for row in verdicts if row["ok"]), None), text
        assert answer != "allreduce_multimem", text
        kinds[answer or any("R4D_TUNING" in row["reason"] for row in verdicts)] += 1
    assert {"allreduce_lamport", "allreduce_twoshot", True, False} <= set(kinds)


@pytest.mark.parametrize("target", [handles, packets, introductions, mailboxes, queries, tunings])
def test_fuzzing(cpu, target):
    cpu.run(target, 1)
