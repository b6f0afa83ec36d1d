"""The compilers that `pip install` chooses."""

import importlib.metadata
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from programs import ROOT

setuptools = pytest.importorskip("setuptools")


@pytest.fixture
def settings(monkeypatch):
    """Gives the environment in which setup.py would run cargo."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(setuptools, "setup", lambda **_: None)
    package = SimpleNamespace(locate_file=lambda _: "site")
    monkeypatch.setattr(importlib.metadata, "distribution", lambda _: package)
    for name in ("NVCC", "CUDA_HOME", "R4D_SPARE_NVCC", "R4D_REQUIRE"):
        monkeypatch.delenv(name, raising=False)
    return runpy.run_path("setup.py")["build_settings"]


def test_the_kernels_come_from_cuda_12_unless_the_builder_names_a_toolkit(settings, monkeypatch):
    assert settings()["NVCC"] == "toolchains/nvrtc.py"
    monkeypatch.setenv("CUDA_HOME", "/opt/cuda")
    assert "NVCC" not in settings()
    monkeypatch.setenv("NVCC", "my nvcc")
    assert settings()["NVCC"] == "my nvcc"


@pytest.mark.parametrize(("has_amd", "required"), [(False, "cuda"), (True, "cuda,hip")])
def test_an_amd_machine_requires_the_amd_kernels(settings, monkeypatch, has_amd, required):
    monkeypatch.setattr(Path, "exists", lambda path: has_amd and str(path) == "/dev/kfd")
    assert settings()["R4D_REQUIRE"] == required
