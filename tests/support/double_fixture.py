"""What the tests on the doubles of CUDA and HIP have in common."""

import os
from pathlib import Path

import pytest

from programs import ROOT


def machine_flags():
    """Makes a shared library of the doubles' machine, and the CPU kernels that cargo built."""
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
    archives = list(target.glob("release/build/r4d-*/out/libr4d_cpu_kernels.a"))
    if not archives:
        pytest.skip("needs cargo's build folder")
    return [
        *("-shared", "-fPIC", "-Wall", "-Werror", "-I", ROOT / "kernels"),
        ROOT / "tests/doubles/machine.cpp",
        *("-Wl,--whole-archive", max(archives, key=os.path.getmtime), "-Wl,--no-whole-archive"),
    ]
