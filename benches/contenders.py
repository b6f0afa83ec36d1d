"""What a contender is, and those of this repository: r4d and the baseline kernels."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

import r4d
from r4d.testing.bare_buffers import BareBuffers, share

from . import kernels
from .cases import COLLECTIVE_OPS, KIB, MIB, Case
from .fixture import TORCH_DTYPES, Fixture
from .group import CannotRun

Collective = Callable[[Tensor, Tensor], object]
BARE_DTYPES = {"bf16": 0, "fp32": 2}
_TIMEOUT_SECONDS = 5


def _engines_nblocks(size: int) -> int:
    """What engines pass to the bare entries, with 1024 threads."""
    return max(4, min(48, size // (16 * KIB)))


class Contender:
    """All ranks create a contender together. It lasts until the process ends."""

    in_place = False
    """The all-reduce leaves its result in its input."""
    communicates = True

    def __init__(self, fixture: Fixture) -> None:
        self.fixture = fixture
        self.arrays: tuple[Tensor, Tensor] = fixture.ordinary
        """Bytes for the input and for the output."""

    def views(self, case: Case) -> tuple[Tensor, Tensor]:
        """The input and the output of a case. Shards are whole multiples of 16 bytes."""
        world = self.fixture.me.world
        shard = case.size // (16 * world) * 16
        sizes = {"reduce_scatter": (shard * world, shard), "all_gather": (shard, shard * world)}
        x, out = (
            memory[:size].view(TORCH_DTYPES[case.dtype])
            for memory, size in zip(self.arrays, sizes.get(case.op, [case.size] * 2), strict=True)
        )
        return x, out

    def collective(self, case: Case, x: Tensor, out: Tensor) -> Collective:
        """A function of arrays like these. A broadcast works on `out` alone, from rank 0."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises if a kernel has failed."""

    def notes(self, case: Case) -> dict[str, object]:
        """More fields for the record."""
        return {}


class Communicator(Contender):
    def __init__(
        self,
        fixture: Fixture,
        is_registered: bool,
        kernel: str | None = None,
        in_place: bool = False,
    ) -> None:
        super().__init__(fixture)
        me, self.kernel, self.in_place = fixture.me, kernel, in_place
        me.device.synchronize()
        me.barrier()
        start = time.perf_counter()
        self.comm = r4d.Communicator(
            me.rank, me.world, me.device.name, exchange=me.exchange, timeout=_TIMEOUT_SECONDS
        )
        # A process has only one first creation, so this time cannot be sampled.
        self.create_ms = round(max(me.exchange(time.perf_counter() - start)) * 1e3, 1)
        if is_registered:
            x, out = (self.comm.empty(fixture.largest, torch.uint8) for _ in range(2))
            self.arrays = x, out

    def collective(self, case: Case, x: Tensor, out: Tensor) -> Collective:
        comm, kernel = self.comm, self.kernel
        by_op: dict[str, Collective] = {
            "allreduce": lambda x, out: comm.all_reduce(x, out, kernel=kernel),
            "reduce_scatter": lambda x, out: comm.reduce_scatter(x, out, kernel=kernel),
            "all_gather": lambda x, out: comm.all_gather(x, out, kernel=kernel),
            "broadcast": lambda x, out: comm.broadcast(out, kernel=kernel),
        }
        return by_op[case.collective]

    def check(self) -> None:
        self.comm.check()

    def notes(self, case: Case) -> dict[str, object]:
        if case.op == "norm":
            shape = {"dtype": case.dtype, "rows": case.size, "cols": kernels.NORM_COLS}
            chosen = self.comm.select("allreduce_rmsnorm", **shape)
            return {"link": self.comm.link, "select": chosen}
        if self.kernel or case.op not in COLLECTIVE_OPS:
            return {"link": self.comm.link}
        numel = len(self.views(case)[0])
        chosen = self.comm.select(case.collective, dtype=case.dtype, numel=numel)
        return {"link": self.comm.link, "select": chosen, "create_ms": self.create_ms}


class Bare(Contender):
    MAX_BYTES = 8 * MIB

    def __init__(self, fixture: Fixture) -> None:
        super().__init__(fixture)
        r4d.ar_set_timeout_ms(_TIMEOUT_SECONDS * 1000)
        self.buffers = BareBuffers(fixture.me, self.MAX_BYTES)

    def collective(self, case: Case, x: Tensor, out: Tensor) -> Collective:
        dtype, nblocks = BARE_DTYPES[case.dtype], _engines_nblocks(case.size)
        return lambda x, out: self.buffers.all_reduce(
            x.data_ptr(), out.data_ptr(), len(x), dtype, nblocks
        )

    def check(self) -> None:
        r4d.ar_check(self.buffers.flags)


class FlagPush(Contender):
    """The usual one-shot kernel, on the engines' grid or on a grid fitted to the size."""

    _MAX_BLOCKS, _FLAG_BYTES = 128, 32

    def __init__(self, fixture: Fixture, is_fitted: bool) -> None:
        super().__init__(fixture)
        me, self.is_fitted = fixture.me, is_fitted
        self.buffers = kernels.FlagPushBuffers(
            inboxes=share(me, 2 * me.world * Bare.MAX_BYTES),
            flags=share(me, self._MAX_BLOCKS * me.world * self._FLAG_BYTES),
            rounds=me.device.allocate(self._MAX_BLOCKS * 4),
        )

    def collective(self, case: Case, x: Tensor, out: Tensor) -> Collective:
        me, stream = self.fixture.me, self.fixture.stream
        fitted = min(math.ceil(case.size / 16 / 512), self._MAX_BLOCKS // me.world)
        grid = (fitted, 512) if self.is_fitted else (_engines_nblocks(case.size), 1024)
        return lambda x, out: kernels.flag_push(me.rank, self.buffers, x, out, *grid, stream)


class Floor(Contender):
    """The same sum, of operands that are all local."""

    def __init__(self, fixture: Fixture, threads: int) -> None:
        super().__init__(fixture)
        if fixture.me.world not in kernels.SUM_WORLDS:
            raise CannotRun(f"the floor is compiled for {kernels.SUM_WORLDS} ranks")
        self.threads = threads

    def collective(self, case: Case, x: Tensor, out: Tensor) -> Collective:
        fixture, threads = self.fixture, self.threads
        resident = fixture.sms * 2048 // fixture.ranks_per_gpu
        blocks = min(math.ceil(case.size / 16 / threads), resident // threads)
        rows = fixture.inputs[case.dtype]
        return lambda x, out: kernels.local_sum(rows, out, blocks, threads, fixture.stream)


class Nothing(Contender):
    """A chain's floor: its consumer reads what its producer wrote."""

    in_place, communicates = True, False

    def collective(self, case: Case, x: Tensor, out: Tensor) -> Collective:
        return lambda x, out: None
