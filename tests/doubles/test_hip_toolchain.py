"""What build.rs says when it cannot build for AMD. Each case ends before it compiles a kernel."""

import os
import platform
from pathlib import Path

import pytest

from programs import ROOT, attempt


@pytest.fixture
def complaint(tmp_path):
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
    scripts = list(target.glob("release/build/r4d-" + "?" * 16 + "/build-script-build"))
    if not scripts:
        pytest.skip("needs cargo's build folder")
    triple = f"{platform.machine()}-unknown-linux-gnu"
    cargo = {"OUT_DIR": str(tmp_path), "TARGET": triple, "HOST": triple, "OPT_LEVEL": "0"}

    def complaint(**settings):
        script = max(scripts, key=os.path.getmtime)
        done = attempt(script, cwd=ROOT, R4D_REQUIRE="hip", **cargo, **settings)
        assert done.returncode != 0
        return done.stderr

    return complaint


def test_without_a_compiler_it_names_the_packages(complaint):
    # No compiler knows this target.
    assert "install clang-19 and lld-19" in complaint(R4D_HIP_ARCHS="gfx1199", R4D_CLANG="")
    assert "R4D_CLANG is set" in complaint(R4D_HIP_ARCHS="gfx1100", R4D_CLANG="false")


@pytest.mark.parametrize("target", ["gfx1030", "gfx908", "gfx906"])
def test_targets_with_another_memory_model_are_refused(complaint, target):
    assert f'R4D_HIP_ARCHS names "{target}"' in complaint(R4D_HIP_ARCHS=f"gfx1100 {target}")
