"""Programs that were written against the first release run on today's library."""

import json
import sys

import pytest

from cpp_fixture import CXX
from programs import ROOT, output

RELEASED = ROOT / "tests/abi/released"
CC = ["cc", "-std=c11", "-Wall", "-Wextra", "-Werror", "-pthread"]
LINK = [f"-L{ROOT / 'build'}", "-l:r4d.so", f"-Wl,-rpath,{ROOT / 'build'}"]


@pytest.mark.parametrize("headers", [RELEASED, ROOT], ids=["released-headers", "todays-headers"])
@pytest.mark.parametrize(("compiler", "source"), [(CC, "program.c"), (CXX, "program.cpp")])
def test_released_c_and_cpp_programs(tmp_path, compiler, source, headers):
    program = tmp_path / "program"
    # A struct that has grown leaves fields without an initialiser.
    flags = [f"-I{headers / 'include'}", "-Wno-missing-field-initializers"]
    output(*compiler, *flags, RELEASED / source, "-o", program, *LINK)
    assert output(program, R4D_PLATFORM="host") == "all right\n"


def test_the_released_python_program():
    assert output(sys.executable, RELEASED / "program.py", R4D_PLATFORM="host") == "all right\n"


def test_released_python_names_keep_their_parameters():
    pytest.importorskip("torch")
    today = json.loads(output(sys.executable, ROOT / "tests/abi/python_signatures.py"))
    for name, released in json.loads((RELEASED / "python_signatures.json").read_text()).items():
        assert today[name][: len(released)] == released, name
        assert all("=" in added for added in today[name][len(released) :]), name
