"""Where the AMD tests find their tools. `.ci/install-amd` fetches them."""

import os
import shutil

import pytest

from double_fixture import machine_flags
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
    """Makes `home` a ROCM_PATH whose runtime is the double."""
    (home / "lib").mkdir()
    compile_with_hip(
        7,
        *(ROOT / "tests/doubles/hip/double.cpp", "-o", home / "lib/libamdhip64.so.7"),
        *machine_flags(),
    )
