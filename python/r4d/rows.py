"""The communicator's rows of the kernel table, as functions that take it first."""

import functools
from collections.abc import Callable
from typing import Any

from .communicator import Communicator
from .queries import kernels

_METHODS: dict[str, Callable[..., Any]] = {
    "allreduce": Communicator.all_reduce,
    "reduce_scatter": Communicator.reduce_scatter,
    "all_gather": Communicator.all_gather,
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "broadcast_chunked": Communicator.broadcast,
    "allreduce_rmsnorm_lamport": Communicator.allreduce_rmsnorm,
    "sample_top32_lamport": Communicator.sample_top32,
    **{
        row["name"]: functools.partial(_METHODS[row["op"]], kernel=row["name"])
        for row in kernels()
        if row["op"] in _METHODS and row["family"] != "oneshot"
    },
}
