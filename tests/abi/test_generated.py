"""The ctypes prototypes follow the header."""

import ctypes
import re
import sys

from programs import ROOT, output
from r4d import _abi


def test_the_prototypes_are_current():
    generated = output(sys.executable, ROOT / "packaging/prototypes.py")
    assert (ROOT / "python/r4d/_abi.py").read_text() == generated, "run `make generated`"


def test_ctypes_lays_the_structs_out_as_the_compiler_does():
    facts = (ROOT / "packaging/abi.txt").read_text()
    offsets = re.findall(r"^field (\w+)\.(\w+) = .* at (\d+)$", facts, re.M)
    assert len(offsets) > 80
    for struct, field, offset in offsets:
        assert getattr(getattr(_abi, struct), field).offset == int(offset), (struct, field)
    # The package packs this one as a row of 64-bit numbers.
    assert ctypes.sizeof(_abi.r4d_call) == 8 * len(_abi.r4d_call._fields_)
