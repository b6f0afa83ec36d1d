"""Test builds of the kernel source."""

import json

from programs import ROOT, output

# By kernel name. `make generated` writes the file from src/ops/.
SPECS = json.loads((ROOT / "tests/support/kernel_specs.json").read_text())
FLAGS = ["-std=c++17", "-ffp-contract=off"]


def build_kernels(library, kernels, *flags, folder=ROOT / "kernels", others=()):
    """A shared library of the named kernels, which as one unit compile several times sooner."""
    sources = [*(next(folder.glob(f"*/{name}.cu")) for name in kernels), *others]
    unit = library.with_suffix(".cpp")
    unit.write_text("".join(f'#include "{source}"\n' for source in sources))
    output("c++", *FLAGS, "-fPIC", "-shared", "-I", folder, *flags, unit, "-o", library)
    return library
