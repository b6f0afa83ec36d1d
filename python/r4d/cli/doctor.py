"""Says what r4d can do on this machine, and tries it."""

import argparse
import json
import os
import platform
import random
import sys
from array import array
from typing import Any

import r4d

from .. import queries
from ..testing.ranks import Rank, run_ranks

_WORLDS = (1, 2, 3, 4, 5, 6, 7, 8, 16)
_SIZES = {"16 KiB": 16 << 10, "8 MiB": 8 << 20}
_TEST_NUMEL = 4096
_VARIABLES = (
    "R4D_",
    "CUDA_VISIBLE",
    "CUDA_DEVICE",
    "HIP_VISIBLE",
    "ROCR_VISIBLE",
    "HSA_",
    "GPU_MAX",
)
_AMD_NOTICE = (
    "the AMD kernels are compiled and inspected, but have never run on a card; "
    "to qualify yours, run `make qualify-amd` in r4d's source tree"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for a bug report")


def _checked_sum(me: Rank) -> dict[str, Any]:
    """Creating the communicator self-tests every kernel. One sum of random data follows."""
    inputs = [
        array("i", random.Random(r).choices(range(1 << 20), k=_TEST_NUMEL)) for r in range(me.world)
    ]
    try:
        with r4d.Communicator(
            me.rank, me.world, me.device.name, exchange=me.exchange, timeout=30, exact=False
        ) as comm:
            raw = comm.allocate(4 * _TEST_NUMEL)
            x = r4d.Array.at(raw.address, _TEST_NUMEL, "i32", raw.device)
            me.device.write(x.address, inputs[me.rank].tobytes())
            comm.all_reduce(x, x, stream=me.device.stream)
            got = me.device.read(x.address, 4 * _TEST_NUMEL)
            comm.check()
    except r4d.Error as error:
        return {"ok": False, "problem": str(error)}
    if got != array("i", map(sum, zip(*inputs, strict=True))).tobytes():
        return {"ok": False, "problem": f"rank {me.rank} got a wrong sum"}
    return {"ok": True, "link": comm.link, "multimem": comm.multimem}


def _self_test(name: str, world: int) -> dict[str, Any]:
    try:
        outcomes = run_ranks(_checked_sum, world, on_gpu=name != "host", patience=120)
    except r4d.Error as error:
        outcomes = [{"ok": False, "problem": str(error)}]
    return {"platform": name, "ranks": world, **min(outcomes, key=lambda outcome: outcome["ok"])}


def _choices() -> list[dict[str, Any]]:
    def answer(op: str, world: int, size: int, comm: int) -> dict[str, Any]:
        # A reduce-scatter needs equal shards, and the fused norm whole 16-byte vectors.
        numel = size // 2 - size // 2 % (8 * world)
        kernel = r4d.select(op, world_size=world, dtype="bf16", numel=numel, comm=comm)
        return {
            "op": op,
            "door": "communicator" if comm else "bare",
            "ranks": world,
            "bytes": size,
            "kernel": kernel,
            "reason": r4d.selections()[-1]["reason"],
        }

    questions = [
        ("allreduce", 0),
        *((op, 1) for op in dict.fromkeys(kernel["op"] for kernel in r4d.kernels())),
    ]
    return [
        answer(op, world, size, comm)
        for op, comm in questions
        for world in _WORLDS
        for size in _SIZES.values()
    ]


def _examine() -> dict[str, Any]:
    platforms = queries.survey()
    platforms["hip"]["notice"] = _AMD_NOTICE
    tests = [("host", 2)]
    for name, about in platforms.items():
        if about.get("chosen") and about["usable"]:
            gpus = sum(not gpu["problem"] for gpu in about["devices"])
            tests.append((name, min(max(gpus, 2), 16)))
    return {
        "version": r4d.__version__,
        "abi": r4d.abi_version(),
        "library": r4d.library_path(),
        "python": platform.python_version(),
        "system": platform.platform(),
        "environment": {k: v for k, v in os.environ.items() if k.startswith(_VARIABLES)},
        "platforms": platforms,
        "self_tests": [_self_test(*test) for test in tests],
        "choices": _choices(),
    }


def _show_gpus(name: str, about: dict[str, Any]) -> None:
    if about["problem"]:
        print(f"{name.upper()} GPUs cannot be used: {about['problem']}")
    for ordinal, gpu in enumerate(about["devices"]):
        architecture = f"{'sm_' if name == 'cuda' else ''}{gpu.get('architecture')}"
        print(f"{name}:{ordinal}: {gpu.get('name')}, {architecture}; {gpu['problem'] or 'usable'}")
        multicast = f"; multicast: {gpu.get('multicast_problem') or 'yes'}" * (name == "cuda")
        print(f"  links: {' '.join(gpu.get('links', []))}{multicast}")


def _show(report: dict[str, Any]) -> None:
    cuda, hip = report["platforms"]["cuda"], report["platforms"]["hip"]
    code = " ".join(f"sm_{sm}" for sm in cuda["architectures"])
    print(f"r4d {report['version']}, ABI {report['abi']}: {report['library']}")
    built = [
        "the CPU platform",
        f"CUDA {cuda['toolkit']} for {code} and compute_{cuda['ptx']} PTX"
        if cuda["toolkit"]
        else "no CUDA code",
        f"HIP for {' '.join(hip['architectures'])}" if hip["architectures"] else "no HIP code",
    ]
    print(f"compiled in: {'; '.join(built)}")
    if hip["architectures"]:
        print(f"note: {hip['notice']}")
    drivers = [f"CUDA {cuda['driver']}"] * bool(cuda["driver"])
    drivers += [f"HIP {hip['driver'] or 'with no device'} ({hip['runtime']})"] * bool(
        hip["runtime"]
    )
    print(f"driver: {'; '.join(drivers) or 'none'}")
    # Whoever has GPUs of one vendor need not hear that the other's are missing.
    for name, about in ("cuda", cuda), ("hip", hip):
        if about["devices"] or about["chosen"] or not (cuda["devices"] or hip["devices"]):
            _show_gpus(name, about)
    for name, value in report["environment"].items():
        print(f"{name}={value!r}")
    for test in report["self_tests"]:
        outcome = (
            f"passed (link {test['link']}, multimem {'on' if test['multimem'] else 'off'})"
            if test["ok"]
            else f"FAILED: {test['problem']}"
        )
        print(f"self-test, {test['ranks']} processes on {test['platform']}: {outcome}")

    print("\nwhat select answers for bf16:")
    groups: dict[tuple[str, int, str], list[int]] = {}
    for choice in report["choices"]:
        title = choice["op"] + (" (bare)" if choice["door"] == "bare" else "")
        answer = choice["kernel"] or "none: " + choice["reason"].removeprefix(
            f"no {choice['op']} kernel serves this: "
        )
        groups.setdefault((title, choice["bytes"], answer), []).append(choice["ranks"])
    labels = {size: label for label, size in _SIZES.items()}
    for (title, size, answer), worlds in sorted(groups.items(), key=lambda group: group[0][:2]):
        print(f"  {title:17} {labels[size]:>6}  ranks {','.join(map(str, worlds)):19} {answer}")


def main(arguments: argparse.Namespace) -> None:
    report = _examine()
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
    if not all(test["ok"] for test in report["self_tests"]):
        sys.exit(1)
