"""r4d.so and its header, as a C programmer meets them, and the examples."""

import re
import sys
from pathlib import Path

import pytest

import r4d
from programs import output

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++17")])
def test_the_header_compiles_cleanly(root, language, standard):
    output(
        "cc", "-x", language, f"-std={standard}", *STRICT, "-fsyntax-only", root / "include/r4d.h"
    )


def test_it_exports_what_the_header_declares_and_nothing_else(root):
    exported = output("nm", "-D", "--defined-only", "--format=just-symbols", r4d.library_path())
    declared = re.findall(r"^[^/#\n]*\b(r4d_\w+)\(", (root / "include/r4d.h").read_text(), re.M)
    assert set(exported.split()) == set(declared)


def test_it_links_no_vendor_library_and_no_libstdcxx():
    needed = re.findall(r"NEEDED.*\[(\w+)", output("readelf", "-d", r4d.library_path()))
    assert "libc" in needed
    assert set(needed) <= {"libc", "libm", "libdl", "libpthread", "librt", "libgcc_s", "ld"}


def test_importing_needs_neither_numpy_nor_torch():
    loaded = output(sys.executable, "-c", "import r4d, sys; print(*sys.modules)").split()
    assert "r4d" in loaded
    assert not {"numpy", "torch"} & set(loaded)


def test_constants_and_versions(root):
    assert (r4d.AR_MAX_BLOCKS, r4d.AR_WHT6_GROUP, r4d.AR_WHT6_BITS) == (512, 64, 6)
    assert f'version = "{r4d.__version__}"' in (root / "Cargo.toml").read_text()
    assert Path(r4d.library_path()).samefile(Path(r4d.__file__).with_name("r4d.so"))


def test_bad_arguments_from_c(root, tmp_path):
    source, program = root / "tests/abi/c_arguments.c", tmp_path / "program"
    output(
        "cc", "-std=c99", *STRICT, "-I", root / "include", source, r4d.library_path(), "-o", program
    )
    assert output(program, R4D_PLATFORM="host", LD_PRELOAD=r4d.library_path()) == ""


def test_the_c_example(root, tmp_path):
    source, probe = root / "ffi-examples/probe.c", tmp_path / "probe"
    output("cc", "-std=c99", *STRICT, "-I", root / "include", source, "-ldl", "-o", probe)
    lines = output(probe, r4d.library_path(), R4D_PLATFORM="host").splitlines()
    assert lines[0] == f"r4d {r4d.__version__}, ABI {r4d.abi_version()}"
    assert lines[1:3] == ["2 ranks: ar_oneshot_2rank_exact", "3 ranks: ar_oneshot_3rank_exact"]
    assert lines[3].startswith("4 ranks: fall back (")


def test_the_ctypes_example(root):
    printed = output(sys.executable, root / "ffi-examples/plain_ctypes.py", r4d.library_path())
    assert printed.splitlines() == [f"rank {rank}: [11.0, 22.0, 33.0, 44.0]" for rank in (0, 1)]


@pytest.mark.parametrize(
    ("platform", "says"), [("host", "CPU platform"), pytest.param("", "GPU", marks=pytest.mark.gpu)]
)
def test_the_demo(platform, says):
    printed = output(sys.executable, "-m", "r4d", "demo", R4D_PLATFORM=platform)
    assert says in printed
    assert ("CPU platform" in printed) == (platform == "host")
    assert "ar_oneshot_3rank_exact" in printed
    assert "bit-exact" in printed
