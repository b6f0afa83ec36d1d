"""Times the contenders, a process to a rank, and appends a record for each case to a file."""

import argparse
import multiprocessing
import sys
import tempfile
from typing import Any

import r4d
from r4d.testing.ranks import Rank, run_ranks

from .cases import CONTENDERS, DTYPES, KIB, OPS, cases


def _rank(me: Rank, *arguments: Any) -> bool:
    # Imported here, so that the parent need not import torch.
    from .rank import run

    return run(me, *arguments)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", help="a JSON-lines file")
    parser.add_argument("--ranks", nargs="+", type=int, choices=range(2, 17), default=[2, 3, 4, 8])
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--kib", nargs="+", type=int, help="sizes of the larger array")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument(
        "--kernels", action="store_true", help="time each of r4d's kernels, and no other library"
    )
    options = parser.parse_args()
    if options.kib and min(options.kib) < 1:
        parser.error("sizes start at 1 KiB")
    chosen = cases(options.ops, options.dtypes, options.kib and [n * KIB for n in options.kib])
    open(options.records, "a").close()

    # The ranks are forked from a server, which imports these once and never starts CUDA.
    multiprocessing.set_forkserver_preload(["torch", "torch.distributed._symmetric_memory"])
    went_well = True
    for world in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            job = options.records, chosen, options.contenders, options.kernels, folder
            try:
                # A time limit would kill ranks, which is not safe under MPS.
                went_well &= all(run_ranks(_rank, world, *job, on_gpu=True, patience=None))
            except r4d.Error as error:
                print(f"{world} ranks: {error}", file=sys.stderr)
                went_well = False
    return 0 if went_well else 1


if __name__ == "__main__":
    sys.exit(main())
