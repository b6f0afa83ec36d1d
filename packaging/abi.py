"""Compares the C ABI with its baseline, and fails on anything but an addition."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PREAMBLE = "# The C ABI, as a C++ compiler sees it. `make abi-baseline` adds to it; never edit it."
MAY_RISE = "constant R4D_ABI_VERSION"

# The compiler resolves typedefs and layouts, so that a mere respelling of the header passes.
PROGRAM = """
#include <cxxabi.h>
#include <cstddef>
#include <iostream>
#include <typeinfo>
template <class T>
const char* spelled() { return abi::__cxa_demangle(typeid(T).name(), nullptr, nullptr, nullptr); }
int main() {
%s
}
"""


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout


def parse(text: str) -> dict[str, str]:
    return dict(line.split(" = ", 1) for line in text.splitlines() if " = " in line)


def declared_name(declaration: str) -> str:
    """That of a field or typedef, which may be an array or a pointer to a function."""
    return "".join(re.findall(r"\(\*(\w+)\)|(\w+)(?:\[.*\])?\s*$", declaration)[0])


def questions(header: str, exported: set[str]) -> Iterator[tuple[str, str]]:
    """Each fact's name, and the C++ that prints its value."""
    code = re.sub(r"//.*|/\*.*?\*/", "", header)
    for name in re.findall(r"^#define (R4D_\w+)[ \t]+\S", code, re.M):
        yield f"constant {name}", f"({name})"
    for declaration in re.findall(r"^typedef ([^{;]*);", code, re.M):
        name = declared_name(declaration)
        yield f"typedef {name}", f"spelled<{name}{'*' * declaration.startswith('struct')}>()"
    for body, name in re.findall(r"^typedef struct \w+ \{(.*?)\} (\w+);", code, re.M | re.S):
        # A struct that opens with its size may grow at its end; any other is frozen.
        fields = [declared_name(field) for field in body.split(";")[:-1]]
        size = '"growing"' if fields[0] == "struct_size" else f"sizeof({name})"
        yield f"struct {name}", f'{size} << ", aligned to " << alignof({name})'
        for field in fields:
            value = f'spelled<decltype({name}::{field})>() << " at " << offsetof({name}, {field})'
            yield f"field {name}.{field}", value
    for name in sorted(exported & set(re.findall(r"\b(r4d_\w+)\(", code))):
        yield f"function {name}", f"spelled<decltype({name})>()"


def describe(header: Path, library: Path) -> dict[str, str]:
    """A function counts only if it is both declared and exported."""
    exported = set(output("nm", "-D", "--defined-only", "--format=just-symbols", library).split())
    prints = [
        f'std::cout << "{fact} = " << {value} << "\\n";'
        for fact, value in questions(header.read_text(), exported)
    ]
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "describe.cpp"), Path(folder, "describe")
        source.write_text(PROGRAM % "\n".join(prints))
        output("c++", "-std=c++17", "-include", header, source, "-o", program)
        facts = parse(output(program))
    soname = re.search(r"\(SONAME\).*\[(.*)\]", output("readelf", "-d", library))
    return {"soname": soname[1] if soname else "none", **facts}


def breaks(baseline: dict[str, str], facts: dict[str, str]) -> Iterator[str]:
    for fact, promised in baseline.items():
        found = facts.get(fact)
        if found is None:
            yield f"{fact} is gone"
        elif found != promised and not (fact == MAY_RISE and int(found) > int(promised)):
            yield f"{fact} was {promised}, and is now {found}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--header", type=Path, default=ROOT / "include/r4d.h")
    parser.add_argument("--library", type=Path, default=ROOT / "build/r4d.so")
    parser.add_argument("--baseline", type=Path, default=ROOT / "packaging/abi.txt")
    parser.add_argument("--extend", action="store_true", help="write additions to the baseline")
    arguments = parser.parse_args()

    baseline = parse(arguments.baseline.read_text())
    facts = describe(arguments.header, arguments.library)
    if broken := list(breaks(baseline, facts)):
        sys.exit(
            "\n".join([*broken, "That breaks built applications: restore it, and add a new name."])
        )
    for fact in sorted(facts.keys() - baseline.keys()):
        print(f"new: {fact}")
    if arguments.extend:
        lines = [f"{fact} = {value}" for fact, value in facts.items()]
        arguments.baseline.write_text("\n".join([PREAMBLE, *lines, ""]))
    print(f"All {len(baseline)} facts of the baseline hold.")


if __name__ == "__main__":
    main()
