"""Where the AMD tests find their tools. `.ci/install-amd` fetches them."""

import os
import shutil
from pathlib import Path

import pytest

from programs import ROOT, output

FETCHED = ROOT / ".tools/hip"


def needs(found, what):
    """A builder who requires the platform wants its tests to run."""
    if not found:
        required = "hip" in os.environ.get("R4D_REQUIRE", "").lower()
        (pytest.fail if required and "CI" in os.environ else pytest.skip)(f"needs {what}")
    return found


def fetched(name):
    needs((FETCHED / name).exists(), f"{name} in .tools/hip, from .ci/install-amd")
    return FETCHED / name


def llvm(tool):
    rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
    names = [f"{rocm}/llvm/bin/{tool}", *(f"{tool}-{version}" for version in range(30, 18, -1))]
    return needs(next(filter(shutil.which, names), None), tool)


def compile_with_hip(release, *arguments):
    headers = fetched(f"include-{release}")
    output("c++", "-std=c++17", "-D__HIP_PLATFORM_AMD__", "-isystem", headers, *arguments)


def build_double(home):
    """Makes `home` a ROCM_PATH whose runtime is the double, with the kernels that cargo built."""
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
    archives = list(target.glob("release/build/r4d-*/out/libr4d_cpu_kernels.a"))
    kernels = max(needs(archives, "cargo's build folder"), key=os.path.getmtime)
    (home / "lib").mkdir()
    compile_with_hip(
        7,
        *("-shared", "-fPIC", "-Wall", "-Werror", "-I", ROOT / "kernels"),
        *(ROOT / "tests/doubles/hip/double.cpp", "-o", home / "lib/libamdhip64.so.7"),
        *("-Wl,--whole-archive", kernels, "-Wl,--no-whole-archive"),
    )
