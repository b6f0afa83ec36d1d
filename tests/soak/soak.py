"""Millions of mixed calls with random skew, all checked; then the time that abort() takes.

PYTHONPATH=python benches/with-mps python3 tests/soak/soak.py [CALLS [RANKS...]]
"""

import argparse
import math
import sys

import library_ranks

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("calls", nargs="?", type=float, default=1e7, help="over all rank counts")
    parser.add_argument("ranks", nargs="*", type=int, default=[2, 3, 4], help="2 to 16")
    parser.add_argument(
        "--own-gpu",
        action="store_true",
        help="on one GPU, plan for a GPU to each rank, and have MPS confine each to its share",
    )
    options = parser.parse_args()
    if not 1 <= options.calls < 1e18 or not all(2 <= ranks <= 16 for ranks in options.ranks):
        parser.error("it takes at least one call, and 2 to 16 ranks")
    calls = math.ceil(options.calls / len(options.ranks))
    sys.exit(library_ranks.run("test_soak.so", options.ranks, calls, options.own_gpu))
