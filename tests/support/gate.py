"""Work of the application's own that holds up a stream, and waits that must end soon."""

import contextlib
import ctypes
import threading
import time

import pytest

from r4d.testing.device import cuda, cuda_make

_LIBC = ctypes.CDLL(None)
# A wait must end within a second. This leaves room for a busy machine, far below any deadline.
SOON = 3


def new_stream():
    return cuda_make("cuStreamCreate", 1)


class Gate:
    """Holds back `stream` until it is opened, or else for `seconds`."""

    def __init__(self, stream, seconds=5):
        self.stream, self.is_open = stream, False
        self._semaphore = ctypes.create_string_buffer(64)
        _LIBC.sem_init(self._semaphore, 0, 0)
        cuda("cuLaunchHostFunc", stream, _LIBC.sem_wait, self._semaphore)
        self._timer = threading.Timer(seconds, self.open)
        self._timer.start()

    def open(self):
        self.is_open = True
        self._timer.cancel()
        _LIBC.sem_post(self._semaphore)


@contextlib.contextmanager
def ends_soon(kind, words=None, after=0.0):
    """The body raises `kind`, soon after something that happens in `after` seconds."""
    start = time.monotonic()
    with pytest.raises(kind, match=words):
        yield
    print(f"the wait ended after {time.monotonic() - start - after:.3f} s")
    assert time.monotonic() - start < after + SOON
