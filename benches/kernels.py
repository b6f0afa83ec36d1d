"""The functions of kernels.cu, on tensors."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_size_t, c_void_p
from typing import Any, NamedTuple

from torch import Tensor

from .repeat import built_library

SUM_WORLDS = (2, 3, 4, 8)
NORM_COLS = 5120


class FlagPushBuffers(NamedTuple):
    inboxes: list[int]
    flags: list[int]
    rounds: int


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(built_library("bench_kernels.so"), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {code}")


def _launch(name: str, typed: Tensor, *arguments: Any) -> None:
    _call(name, typed.itemsize == 4, *arguments)


def _pointers(addresses: Sequence[int]) -> Any:
    return (c_void_p * len(addresses))(*addresses)


def _chain_kernel(name: str, source: Tensor, target: Tensor, factor: float, stream: int) -> None:
    arrays = c_void_p(source.data_ptr()), c_void_p(target.data_ptr())
    _launch(name, source, *arrays, source.nbytes // 16, c_float(factor), c_void_p(stream))


def produce(source: Tensor, x: Tensor, factor: float, stream: int) -> None:
    """`x = source * factor`."""
    _chain_kernel("bench_produce", source, x, factor, stream)


def consume(out: Tensor, totals: Tensor, factor: float, stream: int) -> None:
    """`totals += out * factor`, in fp32."""
    _chain_kernel("bench_consume", out, totals, factor, stream)


def local_sum(rows: Tensor, out: Tensor, blocks: int, threads: int, stream: int) -> None:
    """`out` becomes the sum of the rows' first elements."""
    inputs = len(rows), c_void_p(rows.data_ptr()), c_size_t(rows.stride(0) * rows.itemsize)
    output = c_void_p(out.data_ptr()), out.nbytes // 16
    _launch("bench_local_sum", out, *inputs, *output, blocks, threads, c_void_p(stream))


def flag_push(
    rank: int,
    buffers: FlagPushBuffers,
    x: Tensor,
    out: Tensor,
    blocks: int,
    threads: int,
    stream: int,
) -> None:
    """An all-reduce among two or three ranks."""
    shared = _pointers(buffers.inboxes), _pointers(buffers.flags), c_void_p(buffers.rounds)
    message = c_void_p(x.data_ptr()), c_void_p(out.data_ptr()), out.nbytes // 16
    launch = blocks, threads, c_void_p(stream)
    _launch("bench_flag_push", out, len(buffers.inboxes), rank, *shared, *message, *launch)


def norm(arrays: Sequence[Tensor], eps: float, stream: int) -> None:
    """RMSNorm to fp8, from a sum, a residual and a weight to q, a scale and a new residual."""
    pointers = (c_void_p(array.data_ptr()) for array in arrays)
    _call("bench_norm", *pointers, arrays[0].numel() // NORM_COLS, c_float(eps), c_void_p(stream))


def empty_kernel() -> int:
    """The `CUfunction` of a kernel that takes one pointer and does nothing."""
    function = c_void_p()
    _call("bench_empty_kernel", ctypes.byref(function))
    return function.value or 0
