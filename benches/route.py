"""The host time of "r4d or the fallback?" from C: the typed route, beside `r4d_comm_select`."""

import ctypes
import itertools
from ctypes import addressof, c_char_p, sizeof

import r4d
from r4d import _abi
from r4d.testing.ranks import Rank, run_ranks
from r4d.testing.timing import HostClock, Workload, measure

from .repeat import r4d_function, repeated

_CALLS, _SAMPLES, _NUMEL = 2000, 41, 8192


def _run(me: Rank) -> list[float]:
    with r4d.Communicator(me.rank, me.world, "cpu", exchange=me.exchange) as comm:
        call = _abi.r4d_call(sizeof(_abi.r4d_call), _abi.OP_ALLREDUCE, numel=_NUMEL)
        keywords = (_abi.r4d_keyword * 2)(
            _abi.r4d_keyword(sizeof(_abi.r4d_keyword), b"numel", None, _NUMEL),
            _abi.r4d_keyword(sizeof(_abi.r4d_keyword), b"all_kernels", None, 1),
        )
        op, answers = ctypes.create_string_buffer(b"allreduce"), (c_char_p(), c_char_p())
        questions = {
            "comm_route": [addressof(call)],
            "comm_select": [addressof(op), addressof(keywords), 2],
        }
        expected = str(comm.select("allreduce", numel=_NUMEL)).encode()

        def workload(name: str, answer: c_char_p) -> Workload:
            arguments = [comm._handle, *questions[name], addressof(answer)]
            return Workload(
                1,
                repeated(r4d_function(name), arguments, _CALLS),
                lambda: setattr(answer, "value", None),
                lambda: answer.value != expected,
                steps=_CALLS,
            )

        workloads = [*itertools.starmap(workload, zip(questions, answers, strict=True))]
        timings = measure(me, workloads, HostClock(), _SAMPLES)
    if any(any(timing.errors) for timing in timings):
        raise r4d.Error("the two functions gave different answers")
    return [timing.microseconds * 1e3 for timing in timings]


if __name__ == "__main__":
    ((route, select),) = run_ranks(_run, 1, on_gpu=False)
    print(f"A repeated question: r4d_comm_route {route:.0f} ns, r4d_comm_select {select:.0f} ns.")
