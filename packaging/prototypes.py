"""Prints python/r4d/_abi.py: the constants, structs and functions of include/r4d.h, for ctypes."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pycparser import CParser, c_ast

HEADER = Path(__file__).resolve().parent.parent / "include/r4d.h"
PREAMBLE = '''"""include/r4d.h for ctypes. `make generated` writes this file."""

# ruff: noqa
# fmt: off
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_double, c_int32, c_int64, c_void_p
from typing import Any

# Numbers, handles and the addresses of arrays. Unlike c_void_p, it takes NumPy's integers and
# refuses strings.
INT = c_int64
# A pointer to a struct, to an output parameter or to a list.
REF = c_void_p
TEXT = c_char_p
'''
SCALARS = {
    "void": "None",
    "uint8_t": "",
    "int32_t": "c_int32",
    "int64_t": "INT",
    "uint64_t": "INT",
    "double": "c_double",
}


class Translator:
    def __init__(self) -> None:
        self.names = dict(SCALARS)
        self.structs: set[str] = set()
        self.handles = {"void"}

    def spell(self, node: Any, is_field: bool = False) -> str:
        depth = 0
        while isinstance(node, c_ast.PtrDecl):
            node, depth = node.type, depth + 1
        if isinstance(node, c_ast.FuncDecl):
            return f"CFUNCTYPE({', '.join(self.signature(node, is_field=True))})"
        name: str = getattr(node.type, "name", None) or node.type.names[-1]
        if depth == 0:
            return self.names[name]
        if depth == 1 and name == "char":
            return "TEXT"
        if is_field and name in self.structs:
            return "POINTER(" * depth + name + ")" * depth
        return "INT" if depth == 1 and (is_field or name in self.handles) else "REF"

    def signature(self, function: Any, is_field: bool = False) -> list[str]:
        """The result's type, and then those of the parameters."""
        parameters = (self.spell(one.type, is_field) for one in function.args.params)
        return [self.spell(function.type), *(kind for kind in parameters if kind != "None")]

    def typedef(self, node: Any) -> Iterator[str]:
        struct = node.type.type
        if not isinstance(struct, c_ast.Struct):
            self.names[node.name] = node.name
            yield f"{node.name} = {self.spell(node.type)}"
        elif struct.decls is None:
            self.handles.add(node.name)
        else:
            yield f"\nclass {node.name}(Structure):\n    _fields_ = ("
            for field in struct.decls:
                yield f'        ("{field.name}", {self.spell(field.type, is_field=True)}),'
            yield "    )\n"
            self.structs.add(node.name)


def lines() -> Iterator[str]:
    header = HEADER.read_text()
    yield PREAMBLE
    for name, value in re.findall(r"^#define R4D_(\w+) (\d+)$", header, re.M):
        yield f"{name} = {value}"
    yield ""
    integers = "".join(f"typedef int {name};" for name in SCALARS if name.endswith("_t"))
    source = header.replace("#include <stdint.h>", integers)
    code = subprocess.check_output(["cc", "-E", "-P", "-"], input=source, text=True)
    translator, functions = Translator(), []
    for node in CParser().parse(code).ext:
        if not isinstance(node, c_ast.Typedef):
            result, *parameters = translator.signature(node.type)
            functions.append(f'    "{node.name}": ({result}, [{", ".join(parameters)}]),')
        elif node.name not in SCALARS:
            yield from translator.typedef(node)
    yield "# By function: the type of its result, and those of its parameters."
    yield "PROTOTYPES: dict[str, tuple[Any, list[Any]]] = {"
    yield from functions
    yield "}"


if __name__ == "__main__":
    print("\n".join(lines()))
