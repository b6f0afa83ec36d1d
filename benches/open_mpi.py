"""Open MPI through ctypes, and a rank that mpirun has started."""

import ctypes
import pickle
from ctypes import byref, c_void_p
from typing import Any

from r4d.testing.device import Cpu, Gpu

# Open MPI's plugins look its symbols up globally.
library = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
# Open MPI's handles are the addresses of its global objects.
WORLD, BYTE, FLOAT, SUM = (
    ctypes.addressof(ctypes.c_char.in_dll(library, f"ompi_mpi_{name}"))
    for name in ("comm_world", "byte", "float", "op_sum")
)
_MESSAGE_BYTES = 1024


class MpiRank:
    """Like `r4d.testing.ranks.Rank`. An MPI call that fails ends all ranks."""

    def __init__(self) -> None:
        rank, world = ctypes.c_int(), ctypes.c_int()
        library.MPI_Init(None, None)
        library.MPI_Comm_rank(c_void_p(WORLD), byref(rank))
        library.MPI_Comm_size(c_void_p(WORLD), byref(world))
        self.rank, self.world = rank.value, world.value
        self.device: Cpu | Gpu = Cpu()

    def barrier(self) -> None:
        library.MPI_Barrier(c_void_p(WORLD))

    def exchange(self, mine: Any) -> list[Any]:
        message = ctypes.create_string_buffer(pickle.dumps(mine), _MESSAGE_BYTES)
        messages = (type(message) * self.world)()
        layout = _MESSAGE_BYTES, c_void_p(BYTE)
        library.MPI_Allgather(message, *layout, messages, *layout, c_void_p(WORLD))
        return [pickle.loads(theirs.raw) for theirs in messages]


def version() -> str:
    text = ctypes.create_string_buffer(8192)
    library.MPI_Get_library_version(text, byref(ctypes.c_int()))
    return text.value.decode().split(",")[0]
