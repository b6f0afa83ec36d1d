"""A communicator's handle and device, against which a call's arrays are checked."""

import math
import sys
from typing import Any

from . import arrays
from ._library import fitting
from .arrays import Array
from .errors import InvalidArgument


class Seat:
    device: str
    _handle: int
    _ordinal: int

    def _stream(self, stream: Any) -> int:
        if stream is None:
            return arrays.current_stream(self._ordinal)
        return fitting("stream", getattr(stream, "cuda_stream", stream))

    def _view(self, name: str, x: Any, stream: int, written: bool = False) -> Array:
        array = arrays.view(name, x, stream)
        if array.device != self._ordinal:
            where = "the CPU" if array.device == arrays.CPU else f"cuda:{array.device}"
            raise InvalidArgument(f"{name} is on {where}, but this rank is on {self.device}")
        if written and not array.writable:
            raise InvalidArgument(f"{name} is read-only")
        return array

    def _result(
        self, name: str, out: Any, like: Any, dtypes: list[str], shape: tuple[int, ...], stream: int
    ) -> tuple[Any, int]:
        """`out`, or else a new array of the kind of `like`; and its address. Any shape will do."""
        if out is None:
            out = arrays.new_like(_of_dtype(like, dtypes), shape, stream)
        target = self._view(name, out, stream, written=True)
        if target.dtype not in dtypes or target.numel != math.prod(shape):
            raise InvalidArgument(
                f"{name} is {target.dtype} {target.shape}, but the result is {dtypes[0]} {shape}"
            )
        return out, target.address

    def _input(
        self, name: str, x: Any, dtypes: list[str], shape: tuple[int, ...], stream: int
    ) -> Array:
        return self._expect(name, self._view(name, x, stream), dtypes, shape)

    def _expect(self, name: str, array: Array, dtypes: list[str], shape: tuple[int, ...]) -> Array:
        if array.dtype not in dtypes or array.shape != shape:
            raise InvalidArgument(f"{name} is {array.dtype} {array.shape}, not {dtypes[0]} {shape}")
        return array

    def _strided(self, name: str, x: Any, dimensions: int, stream: int) -> tuple[Array, int]:
        """An array whose rows may lie anywhere, and the elements from one to the next."""
        is_tensor = arrays.is_tensor(x) and not x.is_sparse
        if (is_tensor or arrays._is_numpy(x)) and x.ndim == dimensions:
            array = self._view(f"a row of {name}", x[:1], stream)
            array.shape = tuple(x.shape)
            stride, odd = (x.stride(0), 0) if is_tensor else divmod(x.strides[0], x.itemsize)
            if odd:
                raise InvalidArgument(f"the rows of {name} are not whole elements apart")
            return array, stride
        array = self._view(name, x, stream)
        if len(array.shape) != dimensions:
            raise InvalidArgument(f"{name} has shape {array.shape}, not {dimensions} dimensions")
        return array, math.prod(array.shape[1:])


def _of_dtype(x: Any, dtypes: list[str]) -> Any:
    """An array of the kind of `x`: of its dtype if that is listed, or else the first to exist."""
    if str(getattr(x, "dtype", None)).removeprefix("torch.") in dtypes:
        return x
    if arrays.is_tensor(x):
        return x.new_empty(0, dtype=getattr(sys.modules["torch"], dtypes[0]))
    if arrays._is_numpy(x):
        numpy = sys.modules["numpy"]
        return numpy.empty(0, next(name for name in dtypes if hasattr(numpy, name)))
    return x
