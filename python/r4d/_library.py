"""r4d.so, and how its statuses become exceptions."""

import ctypes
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


def fitting(name: str, number: int) -> int:
    """Refuses a count of which ctypes would silently keep the low 64 bits."""
    if isinstance(number, int) and not -(1 << 63) <= number < 1 << 63:
        raise errors.InvalidArgument(f"{name} is {number}, which does not fit 64 bits")
    return number


def fetch(function: Callable[..., None], kind: Any, *arguments: Any) -> Any:
    """The value that `function` gives through its last argument."""
    value = kind()
    function(*arguments, ctypes.byref(value))
    return value.value
