"""r4d.so, and how its statuses become exceptions."""

import ctypes
import functools
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import errors

UNSUPPORTED = 1
_ERRORS = {
    UNSUPPORTED: errors.Unsupported,
    2: errors.InvalidArgument,
    3: errors.Timeout,
    4: errors.PeerFailed,
    5: errors.Mismatch,
    6: errors.Aborted,
    7: errors.OutOfMemory,
}

# Numbers and addresses. Unlike c_void_p, this takes NumPy's integers and refuses strings.
INT = ctypes.c_int64
REF = ctypes.c_void_p
TEXT = ctypes.c_char_p

library = ctypes.CDLL(str(Path(__file__).with_name("r4d.so")))
library.r4d_last_error.restype = TEXT


def failure(status: int) -> errors.Error:
    """The exception for a status that this thread has just been given."""
    return _ERRORS.get(status, errors.Error)(library.r4d_last_error().decode(errors="replace"))


def bind(name: str, *argtypes: Any) -> Callable[..., None]:
    """The C function `r4d_<name>`, made to raise."""
    function = library[f"r4d_{name}"]
    function.argtypes = argtypes

    def call(*arguments: Any) -> None:
        try:
            status = function(*arguments)
        except ctypes.ArgumentError as error:
            raise errors.InvalidArgument(f"{name}: {error}") from None
        if status:
            raise failure(status)

    return call


def fitting(name: str, number: Any) -> int:
    """Refuses what is no integer, or one of which ctypes would silently keep the low 64 bits."""
    try:
        whole = operator.index(number)
    except TypeError:
        raise errors.InvalidArgument(f"{name} is {number!r}, not a whole number") from None
    if not -(1 << 63) <= whole < 1 << 63:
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


def struct(**fields: Any) -> Any:
    """One of r4d's structs, which all open with their size."""
    return type("Struct", (ctypes.Structure,), {"_fields_": [("size", INT), *fields.items()]})


def sized(kind: Any, **fields: Any) -> Any:
    return kind(ctypes.sizeof(kind), **fields)


def fetch(function: Callable[..., None], kind: Any, *arguments: Any) -> Any:
    """The value that `function` gives through its last argument."""
    value = kind()
    function(*arguments, ctypes.byref(value))
    return value.value


@functools.lru_cache(256)
def _parse(function: str, name: bytes) -> int:
    return int(fetch(bind(function, TEXT, REF), INT, name))


def parse_dtype(dtype: object) -> int:
    return _parse("parse_dtype", spelling(dtype))


def parse_reduce(op: object) -> int:
    return _parse("parse_reduce", spelling(op))
