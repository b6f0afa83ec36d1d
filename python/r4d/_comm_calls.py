"""The communicator's functions and structs in C."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ._library import INT, REF, TEXT, bind, struct
from .errors import InvalidArgument
from .queries import kernels

Config = struct(
    rank=INT, world_size=INT, device=TEXT, max_bytes=INT, timeout_ms=INT, inexact=INT, tuning=TEXT
)
Info = struct(rank=INT, world_size=INT, device=INT, workspace_bytes=INT, link=TEXT, multimem=INT)
Work = struct(enqueued=INT, finished=INT, captured=INT)
Counts = struct(completed_elements=INT, total_elements=INT, completed_chunks=INT, total_chunks=INT)
Exchange = ctypes.CFUNCTYPE(ctypes.c_int32, REF, REF, INT, REF)
Reporter = ctypes.CFUNCTYPE(ctypes.c_int32, REF, ctypes.POINTER(Counts))
BroadcastOptions = struct(
    max_chunk_bytes=INT, start_element=INT, element_bytes=INT, progress=Reporter, user=REF
)

create = bind("comm_create", REF, TEXT, REF)
create_by_exchange = bind("comm_create_by_exchange", REF, Exchange, REF, REF)
create_on_buffers = bind("comm_create_on_buffers", REF, REF, INT, INT, REF)
workspace_bytes = bind("workspace_bytes", REF, REF)
close = bind("comm_close", INT)
check = bind("comm_check", INT)
synchronize = bind("comm_synchronize", INT)
poll = bind("comm_poll", INT, REF)
abort = bind("comm_abort", INT)
info = bind("comm_info", INT, REF)
select = bind("comm_select", INT, TEXT, REF, INT, REF)
explain = bind("comm_explain", INT, TEXT, REF, INT, REF, REF)
alloc = bind("comm_alloc", INT, INT, REF, REF)
buffer_free = bind("buffer_free", INT)
register = bind("comm_register", INT, INT, INT)
unregister = bind("comm_unregister", INT, INT)
barrier = bind("comm_barrier", INT, INT)
broadcast = bind("comm_broadcast", INT, INT, INT, INT, INT, INT, INT)


class Collective:
    """The C functions of one op: its own, and one for each of its rows."""

    def __init__(self, op: str, function: str, arguments: int) -> None:
        rows = (row["name"] for row in kernels() if row["op"] == op and row["family"] != "oneshot")
        self._rows = {name: bind(name, *[INT] * arguments) for name in rows}
        self._chosen = bind(function, *[INT] * arguments)

    def __getitem__(self, kernel: str | None) -> Callable[..., None]:
        if kernel is None:
            return self._chosen
        if row := self._rows.get(str(kernel).strip().lower()):
            return row
        raise InvalidArgument(f"kernel {kernel!r} is none of {', '.join(self._rows)}")


all_reduce = Collective("allreduce", "comm_all_reduce", 7)
reduce_scatter = Collective("reduce_scatter", "comm_reduce_scatter", 7)
all_gather = Collective("all_gather", "comm_all_gather", 6)


@dataclass
class Relay:
    """Carries a callback's exception across C, which would otherwise print and drop it."""

    callback: Callable[..., None]
    raised: BaseException | None = None

    def __call__(self, *arguments: Any) -> int:
        try:
            self.callback(*arguments)
        except BaseException as error:
            self.raised = error
        return self.raised is not None

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *_: object) -> None:
        if self.raised is not None:
            raise self.raised from None
