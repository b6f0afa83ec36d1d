"""Builds the double of the CUDA driver and NVML, and reaches it from a rank."""

import ctypes
import functools
import os
from pathlib import Path

import pytest

from double_fixture import machine_flags
from programs import ROOT, output
from r4d.testing.ranks import run_ranks


def build_cuda_double(folder):
    """Gives the environment of a process that is to find the double in `folder`."""
    if not os.environ.get("NVCC"):
        pytest.skip("needs NVCC, which `make test` sets")
    headers = Path(ROOT, os.environ["NVCC"]).resolve().parents[1] / "include"
    sources = sorted(ROOT.glob("tests/doubles/cuda/*.cpp"))
    driver = folder / "libcuda.so.1"
    flags = "-std=c++17", "-ffp-contract=off", "-isystem", headers, "-Wl,-soname,libcuda.so.1"
    output("c++", *flags, "-Wno-attributes", *sources, "-o", driver, *machine_flags())
    # This one is empty, and finds its functions in the driver.
    nvml = "-shared", "-Wl,-soname,libnvidia-ml.so.1", "-Wl,--no-as-needed", driver
    output("c++", *nvml, "-o", folder / "libnvidia-ml.so.1")
    return {"DOUBLE_FOLDER": str(folder), "LD_LIBRARY_PATH": str(folder), "R4D_PLATFORM": "cuda"}


@functools.cache
def double():
    """The loader read its path before the rank's was set, so the rank loads both files itself."""
    folder = Path(os.environ["DOUBLE_FOLDER"])
    driver = ctypes.CDLL(folder / "libcuda.so.1")
    ctypes.CDLL(folder / "libnvidia-ml.so.1")
    driver.double_calls.restype = driver.double_last_launch.restype = ctypes.c_char_p
    return driver


def last_launch():
    """The symbol, the grid and `Launch::options`."""
    symbol, *numbers = double().double_last_launch().decode().split()
    return symbol, *map(int, numbers)


def count(name):
    return double().double_count(name.encode())


def live_objects():
    """Less r4d's pool, which is never freed: one device allocation for each pinned one."""
    return double().double_held() - double().double_pinned()


def _loaded(body):
    double()
    return body


class _OnDouble:
    """A rank's body that loads the double as it is unpickled, before the rank picks its GPU."""

    def __init__(self, body):
        self.body = body

    def __reduce__(self):
        return _loaded, (self.body,)


def run_on_double(driver, body, world, *arguments, threads=False, victim=None, **settings):
    """By default each rank has an H100 of its own, on NVSwitch."""
    environment = {**driver, "DOUBLE_CARDS": "90 " * world, **settings}
    options = {"threads": threads, "victim": victim, "environment": environment}
    return run_ranks(_OnDouble(body), world, *arguments, on_gpu=True, **options)
