"""Lets Ctrl-C, and any signal handler that raises, end r4d's waits."""

import atexit
import os
import signal
import threading
from collections.abc import Iterator

from ._abi import r4d_interrupt_check
from ._library import bind, interrupted_by

_on_sigint = bind("interrupt_on_sigint")
_set_check = bind("set_interrupt_check")


def _run_signal_handlers() -> Iterator[int]:
    """Each step gives 1 if a handler has raised, and otherwise 0.

    Python runs pending handlers as soon as it enters any code. A function would get the exception
    before its `try`, and ctypes would drop it. A generator resumes inside its `try`.
    """
    stops = 0
    while True:
        try:
            while True:
                answer, stops = stops, 0
                yield answer
        except GeneratorExit:
            return
        except BaseException as raised:
            interrupted_by[threading.get_ident()], stops = raised, 1


_steps = _run_signal_handlers()
next(_steps)
_check = r4d_interrupt_check(_steps.__next__)


def watch_main_thread() -> None:
    """Python runs signal handlers only on the main thread, so only that thread needs to ask."""
    if threading.current_thread() is threading.main_thread():
        _set_check(_check)


def watch_sigint() -> None:
    """For the other threads' waits, and for kernels that hold up a synchronisation in the driver.

    Those must end before Python can run its handler. That is right only if the handler will raise.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _on_sigint()


watch_main_thread()
os.register_at_fork(after_in_child=watch_main_thread)
atexit.register(_set_check, r4d_interrupt_check())
