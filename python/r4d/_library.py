"""r4d.so, and how its statuses become exceptions."""

import ctypes
import functools
import operator
import struct as packing
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _abi, errors
from ._abi import INT, REF, TEXT

_ERRORS = {
    _abi.UNSUPPORTED: errors.Unsupported,
    _abi.INVALID_ARGUMENT: errors.InvalidArgument,
    _abi.TIMEOUT: errors.Timeout,
    _abi.PEER_FAILED: errors.PeerFailed,
    _abi.MISMATCH: errors.Mismatch,
    _abi.ABORTED: errors.Aborted,
    _abi.OUT_OF_MEMORY: errors.OutOfMemory,
}
_LEAST, _MOST = -(1 << 63), (1 << 63) - 1

library = ctypes.CDLL(str(Path(__file__).with_name("r4d.so")))
library.r4d_last_error.restype = TEXT


# By thread, what a signal handler raised while that thread was waiting inside the library.
interrupted_by: dict[int, BaseException] = {}


def failure(status: int) -> BaseException:
    """The exception for a status that this thread has just been given."""
    if (raised := interrupted_by.pop(threading.get_ident(), None)) is not None:
        return raised
    return _ERRORS.get(status, errors.Error)(library.r4d_last_error().decode(errors="replace"))


def bind(name: str) -> Callable[..., None]:
    """The C function `r4d_<name>`, made to raise. It refuses integers that do not fit 64 bits."""
    function = library[f"r4d_{name}"]
    function.argtypes = argtypes = _abi.PROTOTYPES[f"r4d_{name}"][1]
    integers = [index for index, kind in enumerate(argtypes) if kind is INT]

    def call(*arguments: Any) -> None:
        for index in integers:
            if hasattr(number := arguments[index], "__index__") and not _LEAST <= number <= _MOST:
                fitting(f"argument {index + 1} of {name}", number)
        try:
            status = function(*arguments)
        except ctypes.ArgumentError as error:
            raise errors.InvalidArgument(f"{name}: {error}") from None
        if status:
            raise failure(status)

    formats = {INT: "q", ctypes.c_double: "d"}
    if not formats.keys() >= set(argtypes):
        return call
    # The bare launches take only numbers. One `pack` checks them all, and ctypes converts an int
    # to a pointer sooner than to any integer type.
    check = packing.Struct("".join(formats[kind] for kind in argtypes)).pack
    quick = library[f"r4d_{name}"]
    quick.argtypes = [REF if kind is INT else kind for kind in argtypes]

    def call_quickly(*arguments: Any) -> None:
        try:
            check(*arguments)
            status = quick(*arguments)
        except (packing.error, ctypes.ArgumentError, TypeError):
            return call(*arguments)
        if status:
            raise failure(status)
        return None

    return call_quickly


def fitting(name: str, number: Any) -> int:
    """Refuses what is no integer, or one of which ctypes would silently keep the low 64 bits."""
    try:
        whole = operator.index(number)
    except TypeError:
        raise errors.InvalidArgument(f"{name} is {number!r}, not a whole number") from None
    if not _LEAST <= whole <= _MOST:
        raise errors.InvalidArgument(f"{name} is {number}, which does not fit 64 bits")
    return whole


def real(name: str, number: Any) -> float:
    if not hasattr(number, "__float__"):
        raise errors.InvalidArgument(f"{name} is {number!r}, not a number")
    return float(number)


def spelling(value: object) -> bytes:
    """A name for C: of a string, a torch or NumPy dtype, or a type such as `numpy.float32`."""
    text = value.__name__ if isinstance(value, type) else str(value)
    return text.replace("\0", "\\0").encode(errors="backslashreplace")


def sized(kind: Any, **fields: Any) -> Any:
    """One of r4d's structs, which all open with their size."""
    return kind(ctypes.sizeof(kind), **fields)


def fetch(function: Callable[..., None], kind: Any, *arguments: Any) -> Any:
    """The value that `function` gives through its last argument."""
    value = kind()
    function(*arguments, ctypes.byref(value))
    return value.value


@functools.lru_cache(256)
def _parse(function: str, name: bytes) -> int:
    return int(fetch(bind(function), INT, name))


def parse_dtype(dtype: object) -> int:
    return _parse("parse_dtype", spelling(dtype))


def parse_reduce(op: object) -> int:
    return 0 if op.__class__ is str and op == "sum" else _parse("parse_reduce", spelling(op))
