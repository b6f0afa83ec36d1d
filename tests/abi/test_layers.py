"""Dependencies point down the layers of docs/architecture.md, and never up."""

import graphlib
import re

from kernel_builds import SPECS
from programs import ROOT

# From the top.
RUST = [
    *("ffi", "comm", "bare", "select", "ops", "launch", "transport", "bootstrap"),
    *("identity", "settings", "platform", "abi", "interrupt", "fork", "dtype", "error"),
]
KERNEL_FOLDERS = ["fused", "collectives", "epilogue", "codec", "sync", "core", "platform"]


def code_of(path):
    return re.sub(r"//.*", "", path.read_text())


def test_rust_modules_import_only_from_below():
    for path in (ROOT / "src").rglob("*.rs"):
        own = path.relative_to(ROOT / "src").parts[0].removesuffix(".rs")
        if own == "lib":
            continue
        used = " ".join(re.findall(r"crate::(\w+|\{[^}]*\})", code_of(path)))
        above = set(re.findall(r"\w+", used)) & set(RUST[: RUST.index(own)])
        assert not above, f"{path} uses {above}"


def test_the_platforms_files_have_no_import_cycle():
    home, graph = ROOT / "src/platform", {}
    for path in home.rglob("*.rs"):
        graph[path] = set()
        for start, names in re.findall(
            r"(?<!\$)(super|crate::platform)::(\w+|\{[^}]*\})", code_of(path)
        ):
            folder = path.parent if start == "super" else home
            for name in re.findall(r"\w+", names):
                files = folder / f"{name}.rs", folder / name / "mod.rs", folder / "mod.rs"
                graph[path].add(next(file for file in files if file.exists()))
        if path.name == "mod.rs":
            graph[path] = {*path.parent.glob("*.rs"), *path.parent.glob("*/mod.rs")}
        graph[path].discard(path)
    # Each file's own tests import from it as `super`.
    for path in graph:
        if "mod tests" in code_of(path):
            graph[path].discard(path.parent / "mod.rs")
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 25


def test_kernel_headers_include_only_from_below():
    for path in (ROOT / "kernels").glob("*/**/*.*"):
        own = path.relative_to(ROOT / "kernels").parts[0]
        included = set(re.findall(r'#include "(\w+)/', path.read_text()))
        assert included <= set(KERNEL_FOLDERS[KERNEL_FOLDERS.index(own) :]), path


def test_only_specs_and_released_entry_points_name_a_kernel():
    names = re.compile(rf"\b({'|'.join(SPECS)})\b", re.I)
    may_name = ("src/ops/", "src/bare/", "src/ffi/named_kernels.rs")
    tests = ("properties.rs", "published.rs")
    sources = [*ROOT.glob("src/**/*.rs"), *ROOT.glob("python/**/*.py"), *ROOT.glob("toolchains/*")]
    for path in sources:
        if not str(path.relative_to(ROOT)).startswith(may_name) and path.name not in tests:
            assert not names.search(code_of(path).split("#[cfg(test)]")[0]), path
