"""Each of the communicator's kernels, as a function that takes the communicator first."""

import functools
from collections.abc import Callable
from typing import Any

from .communicator import Communicator
from .queries import kernels

# A method has the name of its op, with this one exception.
_METHOD_NAMES = {"allreduce": "all_reduce"}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    kernel["name"]: functools.partial(
        getattr(Communicator, _METHOD_NAMES.get(kernel["op"], kernel["op"])), kernel=kernel["name"]
    )
    for kernel in kernels()
    if kernel["family"] != "oneshot"
}
