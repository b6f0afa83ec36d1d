"""Finds kernels in r4d's own table, so that tools need no list of names."""

from typing import Any

import r4d

# With this tuning, a communicator declines no kernel for being slower than the fallback.
NEVER_DECLINE = "fallback_us=inf"


def offered(comm: r4d.Communicator, op: str, **geometry: Any) -> list[str]:
    """The kernels with which `comm` can serve this call, in the order of `r4d.kernels()`."""
    usable = {answer["name"] for answer in comm.explain(op, **geometry) if answer["ok"]}
    return [kernel["name"] for kernel in r4d.kernels() if kernel["name"] in usable]
