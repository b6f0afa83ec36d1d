"""The host's side of the bare API: its buffers, and the order of each entry's arguments."""

import r4d

from .ranks import Rank


class BareBuffers:
    def __init__(self, me: Rank, max_bytes: int) -> None:
        self.me, self.slot16 = me, max_bytes // 16
        self.flag_bytes = (me.world - 1) * r4d.AR_MAX_BLOCKS * 4
        self.scratch, self.peer_scratch = self._share((me.world - 1) * 2 * max_bytes)
        self.flags, self.peer_flags = self._share(self.flag_bytes)
        self.seq = me.device.allocate(r4d.AR_MAX_BLOCKS * 4)
        me.barrier()

    def _share(self, size: int) -> tuple[int, list[int]]:
        pointer, handle = r4d.ar_ipc_alloc(size)
        handles = self.me.exchange(handle)
        del handles[self.me.rank]
        return pointer, [r4d.ar_ipc_open(handle) for handle in handles]

    def all_reduce(self, inp: int, out: int, numel: int, dtype: int, nblocks: int = 16) -> None:
        call = (inp, out, numel, dtype, self.me.device.stream, nblocks, 1024, 3, 0)
        scratch, flags = self.peer_scratch, self.peer_flags
        if self.me.world == 2:
            two = scratch[0], self.scratch, flags[0], self.flags
            r4d.ar_oneshot_2rank_exact(*two, self.seq, self.slot16, *call)
        else:
            three = self.scratch, scratch[0], scratch[1], self.flags, flags[0], flags[1]
            r4d.ar_oneshot_3rank_exact(*three, self.seq, self.slot16, self.me.rank, *call)

    def close(self) -> None:
        self.me.device.synchronize()
        self.me.barrier()
        for pointer in self.peer_scratch + self.peer_flags:
            r4d.ar_ipc_close(pointer)
        self.me.barrier()
        r4d.ar_ipc_free(self.scratch)
        r4d.ar_ipc_free(self.flags)
