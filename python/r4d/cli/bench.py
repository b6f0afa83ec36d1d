"""Times r4d beside torch.distributed on this machine's GPUs, and finds the crossovers."""

import argparse
import importlib.util
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import r4d

from ..testing.device import gpu_count
from ..testing.ranks import run_ranks
from . import bench_report, crossovers

OPS = ("allreduce", "reduce_scatter", "all_gather", "broadcast")


def _size(text: str) -> int:
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmg]?)i?b?\s*", text.lower())
    size = int(float(found[1]) * 1024 ** " kmg".index(found[2] or " ")) if found else 0
    if not 1 <= size <= 4 << 30:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size from 1 to 4G, such as 512, 16K or 8MiB"
        )
    return size


def _op(text: str) -> str:
    return {op.replace("_", ""): op for op in OPS}.get(re.sub(r"[-_\s]", "", text.lower()), text)


def _word(text: str) -> str:
    return text.strip().lower()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--ranks",
        type=int,
        choices=range(2, 17),
        metavar="N",
        help="2 to 16; default: one for each GPU",
    )
    add("--device", type=_word, choices=("cuda", "cpu"), help="default: cuda if there is a GPU")
    add("--op", type=_op, choices=OPS, action="append", help="may be repeated; default: all")
    add("--dtype", type=_word, choices=("bf16", "fp16", "fp32"), default="bf16")
    add("--min-bytes", type=_size, default=1 << 10, metavar="SIZE", help="default: 1K")
    add(
        "--max-bytes",
        type=_size,
        default=16 << 20,
        metavar="SIZE",
        help="default: 16M; sizes grow fourfold",
    )
    add(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write JSON; without FILE, print it in place of the table",
    )
    add(
        "--plot",
        metavar="FILE",
        help="draw times against sizes (.png, .svg or .pdf); needs matplotlib",
    )


def _check(arguments: argparse.Namespace) -> None:
    """Refuses now what would otherwise fail after the measurements."""
    if arguments.min_bytes > arguments.max_bytes:
        raise r4d.InvalidArgument("--min-bytes is above --max-bytes")
    for module in ["torch", *(["matplotlib"] if arguments.plot else [])]:
        if not importlib.util.find_spec(module):
            raise r4d.Error(f"this needs {module}: pip install {module}")
    if arguments.plot and Path(arguments.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise r4d.InvalidArgument("the name for --plot must end in .png, .svg or .pdf")
    for path in [
        Path(name) for name in (arguments.json, arguments.plot) if name not in (None, "-")
    ]:
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise r4d.InvalidArgument(f"cannot write {str(path)!r}")


def main(arguments: argparse.Namespace) -> None:
    _check(arguments)
    from . import bench_rank

    gpus = 0 if arguments.device == "cpu" else gpu_count()
    if arguments.device == "cuda" and not gpus:
        raise r4d.Error("there is no GPU; `python -m r4d doctor` says more")
    world = arguments.ranks or min(max(gpus, 2), 16)
    if 0 < gpus < world:
        print(
            "r4d: ranks share a GPU, so these times say nothing of a real link, "
            "and without MPS they show time-slicing",
            file=sys.stderr,
        )
    sizes = [size for k in range(17) if (size := arguments.min_bytes * 4**k) <= arguments.max_bytes]
    with tempfile.TemporaryDirectory() as folder:
        job = folder, arguments.op or OPS, sizes, arguments.dtype
        report = run_ranks(bench_rank.run, world, *job, on_gpu=gpus > 0, patience=None)[0]

    rows = report["rows"] + report["closer_rows"]
    is_wrong = any(
        side["wrong"]
        for row in rows
        for side in (row["r4d"], row["fallback"], *row["kernels"].values())
    )
    found = report["crossovers"] = {} if is_wrong else crossovers.find(rows)
    present = os.environ.get("R4D_TUNING", "")
    report["tuning"] = None if is_wrong else crossovers.tuning(found, world, present)
    report["noise"] = crossovers.noise(rows)

    as_json = json.dumps(report, indent=2)
    print(as_json if arguments.json == "-" else bench_report.tables(report))
    if not is_wrong:
        print(bench_report.advice(report), file=sys.stderr if arguments.json == "-" else sys.stdout)
    if arguments.json not in (None, "-"):
        Path(arguments.json).write_text(as_json + "\n")
    if arguments.plot:
        bench_report.plot(report, arguments.plot)
    if is_wrong:
        forced = {name for row in rows for name, side in row["kernels"].items() if side["wrong"]}
        culprits = f", among them those of {', '.join(sorted(forced))}" if forced else ""
        raise r4d.Error(f"some results were WRONG{culprits}")
