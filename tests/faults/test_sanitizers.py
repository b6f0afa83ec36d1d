"""The CPU kernels and the C and C++ programs, under AddressSanitizer, UBSan and ThreadSanitizer.

The Rust code is linked as `make library` compiled it, to kernels that are compiled anew. So it is
not instrumented, though AddressSanitizer does see its allocations, leaks and copies.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from cpp_fixture import CXX, check_vllm_host
from kernel_builds import SPECS, build_kernels
from programs import ROOT, attempt, output

SANITIZERS = {
    "address": ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"],
    # It does not know fences, so here every polled word is released and acquired in their place.
    "thread": [
        "-fsanitize=thread",
        "-Wno-tsan",
        "-D__atomic_load_n(from,order)=__atomic_load_n(from,__ATOMIC_ACQUIRE)",
        "-D__atomic_store_n(to,value,order)=__atomic_store_n(to,value,__ATOMIC_RELEASE)",
    ],
}


@pytest.fixture(scope="module")
def rust(tmp_path_factory):
    """An archive of the crate. Nothing refers to its own kernels, so a link leaves those out."""
    built = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
    source = tmp_path_factory.mktemp("rust") / "whole.rs"
    source.write_text("extern crate r4d;")
    crate = ["--extern", f"r4d={built}/libr4d.rlib", "-L", built / "deps"]
    output("rustc", "--crate-type=staticlib", *crate, source, "-o", source.with_suffix(".a"))
    return source.with_suffix(".a")


@dataclass
class Build:
    name: str
    folder: Path

    def program(self, source, compiler=CXX):
        made = self.folder / Path(source).stem
        if not made.exists():
            linking = [self.folder / "r4d.so", "-ldl", "-o", made]
            output(
                *compiler, *SANITIZERS[self.name], "-I", ROOT / "include", ROOT / source, *linking
            )
        return made

    @property
    def environment(self):
        options = f"halt_on_error=1 suppressions={self.folder}/suppressions"
        return {"R4D_PLATFORM": "host", "TSAN_OPTIONS": options}


@pytest.fixture(scope="module", params=SANITIZERS)
def build(request, rust, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    # Forced inlining would only make the compile many times longer.
    flags = [*SANITIZERS[request.param], "-Dalways_inline="]
    kernels = build_kernels(
        folder / "kernels.so", [*SPECS, "copy_word"], *flags, others=["platform/cpu.cpp"]
    )
    exports = re.findall(r"\b(r4d_\w+)\(", (ROOT / "include/r4d.h").read_text())
    wanted = ["-Wl,--no-as-needed", *(f"-Wl,-u,{name}" for name in exports)]
    output("cc", "-shared", "-Wl,-S", *wanted, kernels, rust, "-lm", "-o", folder / "r4d.so")
    # ThreadSanitizer would see the Rust code's copies, but not its locks.
    (folder / "suppressions").write_text("called_from_lib:r4d.so\n")
    return Build(request.param, folder)


def test_every_kernel_and_both_apis(build):
    assert (
        output(build.program("tests/faults/sanitized_program.cpp"), **build.environment)
        == "passed\n"
    )


def test_the_sanitizer_sees_into_the_kernels(build):
    mistake, report = {
        "address": ("short", "heap-buffer-overflow"),
        "thread": ("same", "data race"),
    }[build.name]
    done = attempt(
        build.program("tests/faults/sanitized_program.cpp"), mistake, **build.environment
    )
    assert done.returncode != 0
    assert report in done.stderr and "kernels.so" in done.stderr, done.stderr


def test_the_c_programs(build):
    probe = build.program("ffi-examples/probe.c", ["cc"])
    printed = output(probe, build.folder / "r4d.so", **build.environment)
    assert "3 ranks: ar_oneshot_3rank_exact" in printed
    assert output(build.program("tests/abi/c_arguments.c", ["cc"]), **build.environment) == ""


# Its ranks are processes of one thread, in which ThreadSanitizer has nothing to find.
@pytest.mark.parametrize("build", ["address"], indirect=True)
def test_the_vllm_host(build):
    host = build.program("ffi-examples/vllm_host/main.cpp")
    check_vllm_host(host, 2, "cpu", "the host's loops", ["fp32", "bf16"], **build.environment)
