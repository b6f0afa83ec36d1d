"""The application's side of the bare API: its buffers, and the order of each entry's arguments."""

from collections.abc import Sequence
from typing import Any

import r4d

from .ranks import Rank

# nthreads, drain and acq, as engines pass them.
_HINTS = 1024, 3, 0


def share(me: Rank, size: int) -> list[int]:
    """Zeroed memory on every rank, at this rank's addresses. All ranks call together."""
    mine, handle = r4d.ar_ipc_alloc(size)
    handles = enumerate(me.exchange(handle))
    return [mine if rank == me.rank else r4d.ar_ipc_open(handle) for rank, handle in handles]


class BareBuffers:
    def __init__(self, me: Rank, max_bytes: int) -> None:
        self.me, self.slot16 = me, max_bytes // 16
        self.flag_bytes = (me.world - 1) * r4d.AR_MAX_BLOCKS * 4
        self.peer_scratch = share(me, (me.world - 1) * 2 * max_bytes)
        self.peer_flags = share(me, self.flag_bytes)
        self.scratch, self.flags = self.peer_scratch.pop(me.rank), self.peer_flags.pop(me.rank)
        self.seq = me.device.allocate(r4d.AR_MAX_BLOCKS * 4)
        me.barrier()

    def _two_rank_buffers(self) -> tuple[int, int, int, int, int]:
        return self.peer_scratch[0], self.scratch, self.peer_flags[0], self.flags, self.seq

    def all_reduce_call(
        self, inp: int, out: int, numel: int, dtype: int, nblocks: int = 16
    ) -> tuple[str, Sequence[int]]:
        """The name of the entry for this rank count, and its arguments."""
        call = inp, out, numel, dtype, self.me.device.stream, nblocks, *_HINTS
        if self.me.world == 2:
            return "ar_oneshot_2rank_exact", (*self._two_rank_buffers(), self.slot16, *call)
        buffers = self.scratch, *self.peer_scratch, self.flags, *self.peer_flags, self.seq
        return "ar_oneshot_3rank_exact", (*buffers, self.slot16, self.me.rank, *call)

    def all_reduce(self, inp: int, out: int, numel: int, dtype: int, nblocks: int = 16) -> None:
        entry, arguments = self.all_reduce_call(inp, out, numel, dtype, nblocks)
        getattr(r4d, entry)(*arguments)

    def compressed_all_reduce(self, inp: int, out: int, numel: int, dtype: int) -> None:
        layout = 0, self.slot16 * 16, self.slot16 * 8
        call = inp, out, numel, dtype, self.me.device.stream, 48, *_HINTS
        r4d.ar_oneshot_2rank_wht6(*self._two_rank_buffers(), *layout, *call)

    def allreduce_rmsnorm(self, arrays: Sequence[int], rows: int, cols: int, eps: float) -> None:
        """`arrays` are inp, residual, weight, q_out, scale_out and residual_out."""
        call: list[Any] = [*arrays, rows, cols, eps, self.me.device.stream, *_HINTS[1:]]
        r4d.ar_oneshot_2rank_exact_nq(*self._two_rank_buffers(), self.slot16, *call)

    def close(self) -> None:
        self.me.device.synchronize()
        self.me.barrier()
        for pointer in self.peer_scratch + self.peer_flags:
            r4d.ar_ipc_close(pointer)
        self.me.barrier()
        r4d.ar_ipc_free(self.scratch)
        r4d.ar_ipc_free(self.flags)
