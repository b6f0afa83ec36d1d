"""The short cut for sums of ordinary tensors, of which a decode step makes a hundred."""

import sys
from collections.abc import Callable
from typing import Any

from ._library import REF, failure, library
from .arrays import CPU, NAMES

_all_reduce = library["r4d_comm_all_reduce"]
# ctypes converts an int to a pointer sooner than to any integer type, and both travel alike.
_all_reduce.argtypes = [REF] * 7


def quick_sum(handle: int, ordinal: int) -> Callable[[Any, Any], Any]:
    """A function of `x` and `out` that gives the result, or None for all but the plainest call."""
    if (torch := sys.modules.get("torch")) is None:
        return lambda x, out: None
    tensor, empty_like, on_gpu = torch.Tensor, torch.empty_like, ordinal != CPU
    codes = {getattr(torch, name): code for code, name in enumerate(NAMES)}
    current_stream = torch._C._cuda_getCurrentRawStream if on_gpu else None

    # The library itself refuses a tensor on another GPU.
    def call(x: Any, out: Any) -> Any:
        if type(x) is not tensor or (code := codes.get(dtype := x.dtype)) is None:
            return None
        if not (x.is_cuda if on_gpu else x.is_cpu) or not x.is_contiguous() or x.is_neg():
            return None
        numel = x.numel()
        if out is None:
            out = empty_like(x)
        elif out is not x and not (
            type(out) is tensor
            and out.dtype is dtype
            and out.numel() == numel
            and (out.is_cuda if on_gpu else out.is_cpu)
            and out.is_contiguous()
            and not out.is_neg()
        ):
            return None
        stream = current_stream(ordinal) if current_stream else 0
        if status := _all_reduce(handle, x.data_ptr(), out.data_ptr(), numel, code, 0, stream):
            raise failure(status)
        return out

    return call
