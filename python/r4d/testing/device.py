"""Memory, a stream and graphs, on the CPU or a GPU, without torch."""

import ctypes
import functools
import mmap
from collections.abc import Callable
from typing import Any

from ..errors import Error
from ..queries import survey

_ADDRESS = ctypes.c_uint64
_NON_BLOCKING = 1
_CAPTURE_THREAD_LOCAL = 1
# HIP's counterparts of the CUDA driver's functions. They take the same arguments.
HIP_NAMES = {
    "cuInit": "hipInit",
    "cuDeviceGetCount": "hipGetDeviceCount",
    "cuStreamCreate": "hipStreamCreateWithFlags",
    "cuStreamDestroy_v2": "hipStreamDestroy",
    "cuLaunchHostFunc": "hipLaunchHostFunc",
    "cuStreamSynchronize": "hipStreamSynchronize",
    "cuMemAlloc_v2": "hipMalloc",
    "cuMemsetD8Async": "hipMemsetD8Async",
    "cuMemcpyHtoDAsync_v2": "hipMemcpyHtoDAsync",
    "cuMemcpyDtoHAsync_v2": "hipMemcpyDtoHAsync",
    "cuStreamBeginCapture_v2": "hipStreamBeginCapture",
    "cuStreamEndCapture": "hipStreamEndCapture",
    "cuGraphInstantiateWithFlags": "hipGraphInstantiateWithFlags",
    "cuGraphUpload": "hipGraphUpload",
    "cuGraphLaunch": "hipGraphLaunch",
}


class Cpu:
    name = "cpu"
    stream = 0

    def __init__(self) -> None:
        self._maps: list[mmap.mmap] = []

    def allocate(self, size: int) -> int:
        """Zeroed memory that lasts as long as this object."""
        self._maps.append(mmap.mmap(-1, size))
        return ctypes.addressof(ctypes.c_char.from_buffer(self._maps[-1]))

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def synchronize(self) -> None:
        """Calls are synchronous here."""

    def capture(self, calls: Callable[[], object]) -> Callable[[], object]:
        """Gives a function that replays `calls`. The CPU has no graphs, so it repeats them."""
        return calls


@functools.cache
def hip_runtime() -> str | None:
    """The file of the HIP runtime that r4d uses, or None if its GPUs are not AMD's."""
    hip = survey()["hip"]
    return hip["runtime"] if hip["chosen"] else None


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(hip_runtime() or "libcuda.so.1")


def cuda(name: str, *arguments: Any) -> None:
    """Calls the CUDA driver, or its counterpart in HIP. Plain ints go as 64-bit values."""
    widened = [_ADDRESS(a) if isinstance(a, int) else a for a in arguments]
    if hip_runtime():
        name = HIP_NAMES.get(name, name)
    if code := getattr(_driver(), name)(*widened):
        raise Error(f"{name} failed with {'HIP' if hip_runtime() else 'CUDA'} error {code}")


def cuda_make(name: str, *arguments: Any) -> int:
    """The value that a driver function gives through its first argument."""
    made = _ADDRESS()
    cuda(name, ctypes.byref(made), *arguments)
    return made.value


def gpu_count() -> int:
    try:
        cuda("cuInit", 0)
    except (OSError, Error):
        return 0
    return cuda_make("cuDeviceGetCount")


class Gpu:
    """Like `Cpu`. It makes a device current on this thread, and works on a stream of its own."""

    def __init__(self, ordinal: int) -> None:
        self.name = f"cuda:{ordinal}"
        cuda("cuInit", 0)
        if hip_runtime():
            cuda("hipSetDevice", ordinal)
        else:
            device = cuda_make("cuDeviceGet", ordinal)
            cuda("cuCtxSetCurrent", cuda_make("cuDevicePrimaryCtxRetain", device))
        self.stream = cuda_make("cuStreamCreate", _NON_BLOCKING)

    def allocate(self, size: int) -> int:
        address = cuda_make("cuMemAlloc_v2", size)
        cuda("cuMemsetD8Async", address, 0, size, self.stream)
        self.synchronize()
        return address

    # A copy that waits inside the driver can hold up other threads' launches, so wait outside.
    def write(self, address: int, data: bytes) -> None:
        self.synchronize()
        cuda("cuMemcpyHtoDAsync_v2", address, data, len(data), self.stream)
        self.synchronize()

    def read(self, address: int, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        self.synchronize()
        cuda("cuMemcpyDtoHAsync_v2", data, address, size, self.stream)
        self.synchronize()
        return data.raw

    def synchronize(self) -> None:
        cuda("cuStreamSynchronize", self.stream)

    def capture(self, calls: Callable[[], object]) -> Callable[[], object]:
        graph = _ADDRESS()
        cuda("cuStreamBeginCapture_v2", self.stream, _CAPTURE_THREAD_LOCAL)
        try:
            calls()
        finally:
            cuda("cuStreamEndCapture", self.stream, ctypes.byref(graph))
        runnable = cuda_make("cuGraphInstantiateWithFlags", graph, 0)
        cuda("cuGraphUpload", runnable, self.stream)
        self.synchronize()
        return lambda: cuda("cuGraphLaunch", runnable, self.stream)
