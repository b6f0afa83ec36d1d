"""A communicator with guarded arrays, which checks each call against the reference."""

import itertools
import os
from dataclasses import dataclass, replace

import numpy as np

import r4d
import reference
from guarded import Guarded
from kernel_builds import SPECS

KIB, MIB = 1 << 10, 1 << 20
TABLE = {kernel["name"]: kernel for kernel in r4d.kernels()}
MULTIMEM = [name for name, kernel in TABLE.items() if kernel["family"] == "multimem"]
INEXACT = [name for name, kernel in TABLE.items() if "exact=0" in kernel["constraints"]]


def can_run(name):
    """Whether the process's platform and transport can run a kernel of the communicator."""
    if os.environ.get("R4D_TRANSPORT") == "host":
        return TABLE[name]["family"] not in ("pull", "multimem")
    is_on_amd = os.environ.get("R4D_PLATFORM") == "hip"
    return TABLE[name]["family"] != "host" and not (is_on_amd and name in MULTIMEM)


# By op, the communicator's exact kernels that work on plain arrays.
KERNELS = {}
for _name, _kernel in TABLE.items():
    if _kernel["family"] == "oneshot" or not can_run(_name):
        continue
    if (SPECS[_name]["input"] or SPECS[_name]["even_form"]) and not SPECS[_name]["is_compressed"]:
        KERNELS.setdefault(_kernel["op"], []).append(_name)
# The ops whose input has a shard for each rank, and those whose output has.
SCATTERING = {"reduce_scatter", "reduce_scatterv", "all_to_all"}
GATHERING = {"all_gather", "all_gatherv", "all_to_all"}


def short_deadline(me):
    """Seconds, for a wait that is to fail. Set-up has the same deadline, and while other processes
    create their contexts, a call of the driver can take most of a second."""
    return 0.5 if me.device.name == "cpu" else 2


def connect(me, **options):
    return r4d.Communicator(me.rank, me.world, me.device.name, exchange=me.exchange, **options)


@dataclass
class Case:
    op: str
    dtype: str
    numel: int
    """In a shard, if the op has shards. Uneven ones are `quarters` of that."""
    reduce: str = "sum"
    root: int = 0
    quarters: tuple = ()
    outer: int = 1
    """Above 1, an op on uneven shards stands for its even form along a later dimension."""

    def kernels(self, world=2):
        return [
            name
            for name in KERNELS[self.op]
            if self.dtype in TABLE[name]["dtypes"]
            and SPECS[name]["world_mask"] >> world & 1
            and (self.reduce == "sum" or "reduce sum" not in TABLE[name]["constraints"])
        ]

    def shards(self, world):
        """The elements in each rank's shard, of each run."""
        if not self.op.endswith("v") or self.outer > 1:
            return [self.numel] * world
        return [rows * self.cols for rows in self.rows(world)]

    @property
    def cols(self):
        """If the length allows, a row of an uneven call is a whole pack."""
        per_pack = 16 // reference.size(self.dtype)
        return 1 if self.numel % per_pack else per_pack

    def rows(self, world):
        quarters = self.quarters or itertools.cycle([4, 1, 3, 2, 0])
        return [self.numel // self.cols * k // 4 for k in itertools.islice(quarters, world)]

    def input_numel(self, rank, world):
        shards = self.shards(world)
        return self.outer * (sum(shards) if self.op in SCATTERING else shards[rank])

    def inputs(self, seed, world):
        lengths = (self.input_numel(rank, world) for rank in range(world))
        return [reference.random_input(seed, r, self.dtype, n) for r, n in enumerate(lengths)]

    def expected(self, inputs, rank):
        if self.op == "broadcast":
            return inputs[self.root]
        runs = [
            np.frombuffer(x, np.uint8).reshape(self.outer, len(x) // self.outer) for x in inputs
        ]
        if self.op in SCATTERING:
            first, end = self.own_bytes(rank, len(inputs))
            runs = [x[:, first:end] for x in runs]
        if self.op in GATHERING:
            return np.hstack(runs).tobytes()
        return reference.reduce([x.tobytes() for x in runs], self.dtype, self.reduce)

    def own_bytes(self, rank, world):
        """Where a rank's shard begins and ends, in a run of an array that has all the shards."""
        shards, width = self.shards(world), reference.size(self.dtype)
        return sum(shards[:rank]) * width, sum(shards[: rank + 1]) * width

    def call(self, comm, x, out, **options):
        """`x` and `out` are flat."""
        op, kind = self.op, {} if self.op in GATHERING else {"op": self.reduce}
        if op == "broadcast":
            return comm.broadcast(x, self.root, **options)
        if self.outer > 1:
            x, op = replace(x, shape=(self.outer, x.numel // self.outer)), op.removesuffix("v")
            options["dim"] = -1
        elif op.endswith("v"):
            x = replace(x, shape=(x.numel // self.cols, self.cols))
            options["sizes"] = self.rows(comm.world_size)
        return getattr(comm, op.replace("allr", "all_r"))(x, out=out, **kind, **options)


class Fixture:
    """Each rank has a pair of ordinary arrays, and a pair that its peers can reach."""

    def __init__(self, me, capacity=MIB, comm=None, **options):
        self.me, self.seed = me, 0
        ordinary = [Guarded(me.device, capacity) for _ in range(2)]
        self.comm = comm or connect(me, **{"exact": False, **options})
        self.buffers = [self.comm.allocate(capacity + KIB) for _ in range(2)]
        shared = [Guarded(me.device, capacity, buffer.address) for buffer in self.buffers]
        self.arrays = [ordinary, shared]
        self.ordinal = self.buffers[0].device

    def array(self, address, size, dtype):
        return r4d.Array.at(address, size // reference.size(dtype), dtype, self.ordinal)

    def prepare(
        self, case, kernel=None, inputs=None, offsets=(0, 0), in_place=False, shared=(False, False)
    ):
        """Loads data. Gives a function that makes the call, and one that checks its result."""
        rank, width = self.me.rank, reference.size(case.dtype)
        self.seed += 1
        inputs = inputs or case.inputs(self.seed, self.me.world)
        mine, expected = inputs[rank], case.expected(inputs, rank)
        source, self.target = self.arrays[shared[0]][0], self.arrays[shared[1]][1]
        # Where, in the larger of the two arrays, the smaller lies if they are one.
        part = case.own_bytes(rank, self.me.world)[0] if case.op in SCATTERING | GATHERING else 0
        has_such_a_form = case.op != "all_to_all" and case.outer == 1
        in_place = case.op == "broadcast" or (in_place and has_such_a_form)
        if not in_place:
            inp, out = (
                source.put(mine, offsets[0] * width),
                self.target.blank(len(expected), offsets[1] * width),
            )
            afterwards = expected
        elif case.op in GATHERING:
            out = self.target.blank(len(expected), offsets[1] * width)
            inp, afterwards = out + part, expected
            self.me.device.write(inp, mine)
        else:
            inp = self.target.put(mine, offsets[1] * width)
            out, afterwards = inp + part, mine[:part] + expected + mine[part + len(expected) :]
        x, y = self.array(inp, len(mine), case.dtype), self.array(out, len(expected), case.dtype)
        target = self.target

        def call(**options):
            case.call(self.comm, x, y, kernel=kernel, **options | {"stream": self.me.device.stream})

        def verify():
            about = f"{case} by {kernel}, offsets {offsets}, in place {in_place}, shared {shared}"
            got = target.get()
            self.comm.check()
            if kernel in INEXACT and self.comm.multimem:
                assert_close(got, afterwards, inputs, case.dtype, about)
            else:
                reference.assert_same(got, afterwards, about)
            assert in_place or source.get() == mine, "the input was changed"

        return call, verify

    def check(self, *case, **options):
        call, verify = self.prepare(*case, **options)
        call()
        verify()

    def close(self):
        self.me.device.synchronize()
        self.me.barrier()
        self.comm.close()


def assert_close(got, expected, inputs, dtype, about):
    """A real switch adds in its own order. Only the loop that stands in for it gives our bits."""
    got, expected = reference.widen(got, dtype), reference.widen(expected, dtype)
    with np.errstate(all="ignore"):
        tame = np.abs(expected) < 4 * len(inputs)
        close = np.abs(got - expected) <= 2**-7 * (1 + np.abs(expected))
    # Huge operands that cancel are rare in our data, and may come out anywhere.
    assert (tame & ~close).sum() <= len(got) // 100, about
