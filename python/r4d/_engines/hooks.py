"""Whether a plugin is wanted, and whether the engine still has the functions that it relies on.

A plugin loads in every process of an engine, so this reads the engine's source and imports nothing.
"""

import ast
import functools
import importlib.util
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .._settings import switch

Signatures = Mapping[str, Mapping[str, str | None]]
"""By module, and then by a name such as `Class.method`: the names of the function's parameters.
None stands for any parameters."""


def should_load(engine: str, signatures: Signatures) -> bool:
    """Whether the engine's variable is set, and all of `signatures` are as expected."""
    variable = f"R4D_{engine.upper()}"
    if not switch(variable, os.environ.get(variable, "").strip() or "0"):
        return False
    spec = importlib.util.find_spec(engine)
    assert spec is not None and spec.submodule_search_locations
    found = list(differences(Path(spec.submodule_search_locations[0]).parent, signatures))
    if found:
        line = "r4d is not used, since it does not know this version of %s: %s"
        log_of(engine).warning(line, engine, "; ".join(found))
    return not found


def log_of(engine: str) -> logging.Logger:
    """Its lines appear among the engine's own."""
    return logging.getLogger(f"{engine}.r4d")


def differences(site: Path, signatures: Signatures) -> Iterator[str]:
    """`site` is the folder that holds the engine's package."""
    for module, functions in signatures.items():
        path = site / f"{module.replace('.', '/')}.py"
        found = dict(_functions(ast.parse(path.read_bytes()))) if path.is_file() else {}
        for name, expected in functions.items():
            if name not in found:
                yield f"{module} has no {name}"
            elif expected is not None and found[name] != expected:
                yield f"{name} takes ({found[name]}), not ({expected})"


def _functions(scope: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            names = (found.arg for found in ast.walk(node.args) if isinstance(found, ast.arg))
            yield prefix + node.name, ", ".join(names)


def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Replaces a function with `hook`, which gets that function before the other arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*arguments: Any, **keywords: Any) -> Any:
        return hook(original, *arguments, **keywords)

    setattr(owner, name, hooked)
