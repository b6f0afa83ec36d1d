"""What a contender is, and those of this repository: r4d and the floor."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import r4d
from r4d.testing.bare_buffers import BareBuffers

from . import kernels
from .cases import KIB, MIB, Case
from .fixture import Fixture
from .team import CannotRun

Collective = Callable[[Tensor, Tensor], object]
_TIMEOUT_SECONDS = 5


class Contender:
    """All ranks make one together. It lasts until the process ends."""

    in_place = False
    """The all-reduce leaves its result in its input."""
    communicates = True

    def __init__(self, fixture: Fixture) -> None:
        self.fixture = fixture
        self.arrays: tuple[Tensor, Tensor] = fixture.ordinary
        """Bytes for the input and for the output."""

    def collective(self, case: Case, x: Tensor, out: Tensor) -> Collective:
        """A function of arrays like these. A broadcast works on `out` alone, from rank 0."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises if a kernel has failed."""

    def notes(self, case: Case, x: Tensor) -> dict[str, object]:
        """More fields for the record."""
        return {}


class Communicator(Contender):
    def __init__(
        self, fixture: Fixture, is_registered: bool, row: str | None = None, in_place: bool = False
    ) -> None:
        super().__init__(fixture)
        me, self.row, self.in_place = fixture.me, row, in_place
        self.comm = r4d.Communicator(
            me.rank, me.world, me.device.name, exchange=me.exchange, timeout=_TIMEOUT_SECONDS
        )
        if is_registered:
            x, out = (self.comm.empty(fixture.largest, torch.uint8) for _ in range(2))
            self.arrays = x, out

    def collective(self, case: Case, x: Tensor, out: Tensor) -> Collective:
        comm, row = self.comm, self.row
        by_op: dict[str, Collective] = {
            "allreduce": lambda x, out: comm.all_reduce(x, out, kernel=row),
            "reduce_scatter": lambda x, out: comm.reduce_scatter(x, out, kernel=row),
            "all_gather": lambda x, out: comm.all_gather(x, out, kernel=row),
            "broadcast": lambda x, out: comm.broadcast(out),
        }
        return by_op[case.collective]

    def check(self) -> None:
        self.comm.check()

    def notes(self, case: Case, x: Tensor) -> dict[str, object]:
        if self.row:
            return {}
        return {"select": self.comm.select(case.collective, dtype=case.dtype, numel=len(x))}


class Bare(Contender):
    MAX_BYTES = 8 * MIB

    def __init__(self, fixture: Fixture) -> None:
        super().__init__(fixture)
        r4d.ar_set_timeout_ms(_TIMEOUT_SECONDS * 1000)
        self.host = BareBuffers(fixture.me, self.MAX_BYTES)

    def collective(self, case: Case, x: Tensor, out: Tensor) -> Collective:
        dtype = {"bf16": 0, "fp32": 2}[case.dtype]
        hosts_hint = max(4, min(48, case.size // (16 * KIB)))
        return lambda x, out: self.host.all_reduce(
            x.data_ptr(), out.data_ptr(), len(x), dtype, hosts_hint
        )

    def check(self) -> None:
        r4d.ar_check(self.host.flags)


class Floor(Contender):
    """The same sum, of operands that are all local."""

    def __init__(self, fixture: Fixture, threads: int) -> None:
        super().__init__(fixture)
        if fixture.me.world not in kernels.SUM_WORLDS:
            raise CannotRun(f"the floor is compiled for {kernels.SUM_WORLDS} ranks")
        self.threads = threads

    def collective(self, case: Case, x: Tensor, out: Tensor) -> Collective:
        fixture, threads = self.fixture, self.threads
        share = fixture.sms * 2048 // fixture.ranks_per_gpu
        blocks = min(math.ceil(case.size / 16 / threads), share // threads)
        rows = fixture.inputs[case.dtype]
        return lambda x, out: kernels.local_sum(rows, out, blocks, threads, fixture.stream)


class Nothing(Contender):
    """A chain's floor: its consumer reads what its producer wrote."""

    in_place, communicates = True, False

    def collective(self, case: Case, x: Tensor, out: Tensor) -> Collective:
        return lambda x, out: None
