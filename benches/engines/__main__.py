"""Times vLLM's decode step on r4d and on each stock route. On one GPU, run it under MPS."""

import argparse
import itertools
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .case import ROUTES, Case, EngineFailed
from .model import write_large

_MODES = ("normal", "invariant")
# vLLM has no custom all-reduce for other rank counts.
_CUSTOM_RANKS = (2, 4, 6, 8)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, choices=(2, 3, 4), default=[2, 3, 4])
    parser.add_argument("--modes", nargs="+", type=str.lower, choices=_MODES, default=_MODES)
    parser.add_argument("--compiled", action="store_true", help="with Inductor and the fusions")
    parser.add_argument("--host", action="store_true", help="through host memory")
    parser.add_argument("--own-sms", action="store_true", help="on one GPU, divide its SMs")
    parser.add_argument("--logs", type=Path, default=Path("build/vllm"), help="a folder")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    switches = options.compiled, options.host, options.own_sms
    cases = [
        Case("vllm", ranks, route, mode == "invariant", *switches)
        for mode, ranks, route in itertools.product(options.modes, options.ranks, ROUTES)
        if route != "custom" or (ranks in _CUSTOM_RANKS and not options.host)
    ]

    print("| microseconds | step, batch 1 | batch 16 | graph, batch 1 | batch 16 |")
    print("|---|---|---|---|---|", flush=True)
    status = 0
    # While one engine is timed, the next has imported its modules and waits for its turn.
    with tempfile.TemporaryDirectory() as model, ThreadPoolExecutor(2) as pool:
        write_large(Path(model))
        arguments = "time", Path(model), options.logs.resolve()
        for case, running in [(case, pool.submit(case.run, *arguments)) for case in cases]:
            try:
                times = [us for by_batch in running.result().values() for us in by_batch.values()]
                print(f"| {case} |", *(f"{us:.0f} |" for us in times), flush=True)
            except EngineFailed as error:
                print(error, file=sys.stderr)
                status = 1
    return status


sys.exit(main())
