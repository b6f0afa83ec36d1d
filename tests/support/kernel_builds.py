"""Test builds of the kernel source."""

from programs import ROOT, output

KERNELS = sorted(path.stem for path in (ROOT / "kernels").glob("*.cu"))
FLAGS = ["-std=c++17", "-ffp-contract=off"]


def build_kernels(library, sources, *flags, folder=ROOT / "kernels"):
    """A shared library of `sources`, which as one unit compile several times sooner."""
    unit = library.with_suffix(".cpp")
    unit.write_text("".join(f'#include "{source}"\n' for source in sources))
    output("c++", *FLAGS, "-fPIC", "-shared", "-I", folder, *flags, unit, "-o", library)
    return library
