"""Streams as numbers, and the streams on which the array libraries work."""

import sys
from typing import Any

from ._library import fitting
from .errors import InvalidArgument

CPU = -1
# The CUDA array interface and DLPack call the default stream 1. The driver takes either number.
_LEGACY = 1


def number_of(stream: Any) -> int:
    """Of a number, an object with `__cuda_stream__`, or an older stream of torch's or CuPy's."""
    if hasattr(stream, "cuda_stream"):
        stream = stream.cuda_stream
    elif (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        # Early adopters of the protocol made it an attribute.
        version, stream = protocol() if callable(protocol) else protocol
        if version != 0:
            raise InvalidArgument(f"the stream has version {version!r} of __cuda_stream__, not 0")
    elif hasattr(stream, "ptr"):
        stream = stream.ptr
    number = fitting("stream", stream)
    return 0 if number == _LEGACY else number


def of_torch(device: int) -> int:
    """Torch's current stream, if the application uses torch on a GPU; or else the default one."""
    torch = sys.modules.get("torch")
    if device == CPU or torch is None or not torch.cuda.is_initialized():
        return 0
    return int(torch._C._cuda_getCurrentRawStream(device))


def of_exporter(x: Any) -> int | None:
    """The stream on which the library of an array such as CuPy's is working, if it says."""
    try:
        stream = x.__cuda_array_interface__["stream"]
    except Exception:
        return None  # Libraries refuse the interface for some dtypes, each in its own way.
    return None if stream is None else number_of(stream)


def is_torch_capturing() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def as_torch_stream(stream: int, device: int) -> Any:
    cuda = sys.modules["torch"].cuda
    return cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)


def follow_torch(stream: int, device: int) -> None:
    """Makes `stream` wait for the work on torch's current stream."""
    cuda, follower = sys.modules["torch"].cuda, as_torch_stream(stream, device)
    with cuda.stream(follower):
        is_captured = cuda.is_current_stream_capturing()
    with cuda.device(device):
        # A graph cannot wait for work outside it.
        if not is_captured or cuda.is_current_stream_capturing():
            follower.wait_stream(cuda.current_stream())


def keep_for(tensor: Any, stream: Any) -> bool:
    """Tells torch's allocator that `stream` uses a tensor. False if that would not protect it.

    The allocator knows only its own memory. It also uses the stream when the tensor is freed, and
    only torch's own streams are sure to exist by then.
    """
    is_torchs = type(stream) is sys.modules["torch"].cuda.Stream
    if is_torchs and tensor.untyped_storage().resizable():
        tensor.record_stream(stream)
        return True
    return False
