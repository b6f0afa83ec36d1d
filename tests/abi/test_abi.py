"""The ABI only grows: packaging/abi.py, on the real header and library and on altered ones."""

import shutil
import sys

import pytest

from programs import ROOT, attempt, output

HEADER, BASELINE = ROOT / "include/r4d.h", ROOT / "packaging/abi.txt"


def guard(*options):
    return attempt(sys.executable, ROOT / "packaging/abi.py", *options)


def altered_header(folder, *changes):
    text = HEADER.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (folder / "r4d.h").write_text(text)
    return folder / "r4d.h"


def library_with(folder, add=(), remove=(), soname="libr4d.so.1"):
    """Only its symbol table matters."""
    exported = output("nm", "-D", "--defined-only", "--format=just-symbols", ROOT / "build/r4d.so")
    names = {*exported.split(), *add} - {*remove}
    (folder / "names.c").write_text("".join(f"void {name}(void) {{}}\n" for name in names))
    output("cc", "-shared", f"-Wl,-soname,{soname}", "names.c", "-o", "r4d.so", cwd=folder)
    return folder / "r4d.so"


def test_the_abi_keeps_its_baseline():
    done = guard()
    assert done.returncode == 0, done.stderr
    kinds = {line.split()[0] for line in BASELINE.read_text().splitlines()}
    assert kinds >= {"soname", "constant", "typedef", "struct", "field", "function"}


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("R4D_TIMEOUT 3", "R4D_TIMEOUT 33", "constant R4D_TIMEOUT was 3, and is now 33"),
        ("#define R4D_DTYPE_U8 5", "", "constant R4D_DTYPE_U8 is gone"),
        ("#define R4D_ABI_VERSION ", "#define R4D_ABI_VERSION -", "R4D_ABI_VERSION was"),
        ("int32_t r4d_status", "int64_t r4d_status", "typedef r4d_status was int"),
        ("int64_t inexact;", "int32_t inexact;", "field r4d_config.inexact was long at 48"),
        ("int64_t inexact;", "int64_t extra, inexact;", "is now long at 56"),
        ("(*progress)(void *user, ", "(*progress)(", "field r4d_broadcast_options.progress was"),
        ("set_timeout_ms(int64_t", "set_timeout_ms(int", "r4d_ar_set_timeout_ms was"),
        ("r4d_comm_abort(", "r4d_comm_stop(", "function r4d_comm_abort is gone"),
    ],
)
def test_a_changed_header_fails(tmp_path, old, new, complaint):
    done = guard("--header", altered_header(tmp_path, (old, new)))
    assert done.returncode == 1
    assert complaint in done.stderr


def test_a_changed_library_fails_and_cannot_become_the_baseline(tmp_path):
    baseline = shutil.copy(BASELINE, tmp_path)
    library = library_with(tmp_path, remove=["r4d_select"], soname="libr4d.so.2")
    done = guard("--library", library, "--baseline", baseline, "--extend")
    assert done.returncode == 1
    assert "function r4d_select is gone" in done.stderr
    assert "soname was libr4d.so.1, and is now libr4d.so.2" in done.stderr
    assert (tmp_path / "abi.txt").read_text() == BASELINE.read_text()


def test_additions_pass_and_are_then_kept(tmp_path):
    header = altered_header(
        tmp_path,
        ("#define R4D_OK 0", "#define R4D_OK 0\n#define R4D_LATER 99\nr4d_status r4d_later(void);"),
        ("} r4d_config;", "  uint64_t later;\n} r4d_config;"),
        ("#define R4D_ABI_VERSION ", "#define R4D_ABI_VERSION 1 + "),
        ("int64_t milliseconds);", "int64_t respelled);"),
    )
    baseline = shutil.copy(BASELINE, tmp_path)
    library = library_with(tmp_path, add=["r4d_later"])
    done = guard("--header", header, "--library", library, "--baseline", baseline, "--extend")
    assert done.returncode == 0, done.stderr
    complaints = guard("--baseline", baseline).stderr
    for fact in ("constant R4D_LATER", "field r4d_config.later", "function r4d_later"):
        assert f"new: {fact}" in done.stdout
        assert f"{fact} is gone" in complaints
