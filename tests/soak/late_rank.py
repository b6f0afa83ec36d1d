"""Checks that a late rank can run a kernel while its peers wait for it on the same GPU.

PYTHONPATH=python benches/with-mps python3 tests/soak/late_rank.py [RANKS...]
"""

import argparse
import sys

import library_ranks

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ranks", nargs="*", type=int, default=[2, 3, 4], help="2 to 16")
    options = parser.parse_args()
    if not all(2 <= ranks <= 16 for ranks in options.ranks):
        parser.error("it takes 2 to 16 ranks")
    sys.exit(library_ranks.run("test_late_rank.so", options.ranks, calls=20))
