"""One call's stream and arrays: checked against the communicator, ordered, and kept alive.

An array's library orders its own work, and reuses its memory, on its current stream. A call on that
stream needs nothing more. A call on another first waits for that stream, and keeps the array alive
until its kernels have finished. If r4d chose that other stream, nobody else will wait for it, so
the call blocks.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

from . import _comm_calls as c
from . import _streams, arrays
from ._lifetime import Resources
from .arrays import CPU, Array
from .errors import InvalidArgument


class Call:
    __slots__ = (
        "_foreign",
        "_given",
        "_ordinal",
        "_quick_view",
        "_resources",
        "_tensors",
        "stream",
    )

    def __init__(self, resources: Resources, stream: Any, first: Any = None) -> None:
        """Without a `stream`, the library of the array `first` has the say."""
        self._resources, self._ordinal, self._given = resources, resources.ordinal, stream
        # The tensors and the other arrays whose libraries are working on another stream.
        self._tensors: list[Any] = []
        self._foreign: list[Any] = []
        # It is for tensors on the call's own stream, which need no ordering.
        self._quick_view: Callable[[Any], Array | None] | None = resources.quick_view
        if stream is not None:
            self.stream = _streams.number_of(stream)
            if self._ordinal != CPU and self.stream != _streams.of_torch(self._ordinal):
                self._quick_view = None
        elif self._ordinal == CPU:
            self.stream = 0
        elif type(first) is resources.tensor_type and first.is_cuda:
            self.stream = sys.modules["torch"]._C._cuda_getCurrentRawStream(self._ordinal)
        elif arrays.is_exporter(first) and not _streams.is_torch_capturing():
            self.stream = _streams.of_exporter(first) or _streams.of_torch(self._ordinal)
            self._quick_view = None
        else:
            self.stream = _streams.of_torch(self._ordinal)

    def view(self, name: str, x: Any, written: bool = False) -> Array:
        if self._quick_view and (array := self._quick_view(x)):
            return array
        array = arrays.view(name, x, self.stream)
        if array.device != self._ordinal:
            where, here = (arrays.place(device) for device in (array.device, self._ordinal))
            raise InvalidArgument(f"{name} is on {where}, but this rank is on {here}")
        if written and not array.writable:
            raise InvalidArgument(f"{name} is read-only")
        if array is x or self._ordinal == CPU:
            return array
        if arrays.is_tensor(x):
            if self.stream != sys.modules["torch"]._C._cuda_getCurrentRawStream(self._ordinal):
                self._tensors.append(array.owner)
        elif self.stream != _streams.of_exporter(x):
            # DLPack has made the stream wait already.
            self._foreign += [x, array.owner]
        return array

    def result(
        self, name: str, out: Any, like: Any, dtypes: list[str], shape: tuple[int, ...]
    ) -> tuple[Any, int]:
        """`out`, or else a new array of the kind of `like`; and its address. Any shape will do."""
        if out is None:
            out = arrays.new_like(_of_dtype(like, dtypes), shape, self.stream)
        target = self.view(name, out, True)
        if target.dtype not in dtypes or (
            target.shape != shape and target.numel != math.prod(shape)
        ):
            raise InvalidArgument(
                f"{name} is {target.dtype} {target.shape}, but the result is {dtypes[0]} {shape}"
            )
        return out, target.address

    def input(self, name: str, x: Any, dtypes: list[str], shape: tuple[int, ...]) -> Array:
        return expect(name, self.view(name, x), dtypes, shape)

    def strided(self, name: str, x: Any, dimensions: int) -> tuple[Array, int]:
        """An array whose rows may lie anywhere, and the elements from one to the next."""
        if is_tensor := arrays.is_tensor(x):
            x = arrays.dense(name, x)
        if (is_tensor or arrays.is_numpy(x)) and x.ndim == dimensions:
            array = self.view(f"a row of {name}", x[:1])
            array.shape = tuple(x.shape)
            stride, odd = (x.stride(0), 0) if is_tensor else divmod(x.strides[0], x.itemsize)
            if odd:
                raise InvalidArgument(f"the rows of {name} are not whole elements apart")
            return array, stride
        array = self.view(name, x)
        if len(array.shape) != dimensions:
            raise InvalidArgument(f"{name} has shape {array.shape}, not {dimensions} dimensions")
        return array, math.prod(array.shape[1:])

    def run(self, *fields: Any) -> None:
        """Enqueues the call. `fields` are those of `_comm_calls.enqueue`, from `op` on."""
        resources = self._resources
        if not (self._tensors or self._foreign):
            return c.enqueue(resources.handle, self.stream, *fields)
        held = self._foreign
        if self._tensors:
            _streams.follow_torch(self.stream, self._ordinal)
            # A storage keeps its memory when its tensor is given another.
            unkept = (x for x in self._tensors if not _streams.keep_for(x, self._given))
            held += [x.untyped_storage() for x in unkept]
        if not held:
            return c.enqueue(resources.handle, self.stream, *fields)
        before = resources.poll()
        try:
            c.enqueue(resources.handle, self.stream, *fields)
        finally:
            # Even a call that fails may have launched some of its kernels.
            resources.hold(held, before)
        if self._given is None and resources.poll().enqueued > before.enqueued:
            c.synchronize(resources.handle)
            resources.let_go_of_finished()
        return None


def expect(name: str, array: Array, dtypes: list[str], shape: tuple[int, ...]) -> Array:
    if array.dtype not in dtypes or array.shape != shape:
        raise InvalidArgument(f"{name} is {array.dtype} {array.shape}, not {dtypes[0]} {shape}")
    return array


def _of_dtype(x: Any, dtypes: list[str]) -> Any:
    """An array of the kind of `x`: of its dtype if that is listed, or else the first to exist."""
    if arrays.dtype_name(getattr(x, "dtype", None)) in dtypes:
        return x
    if arrays.is_tensor(x):
        return x.new_empty(0, dtype=getattr(sys.modules["torch"], dtypes[0]))
    if arrays.is_numpy(x):
        numpy = sys.modules["numpy"]
        return numpy.empty(0, next(name for name in dtypes if hasattr(numpy, name)))
    return x
