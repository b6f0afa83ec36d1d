"""Prints the parameters of every public function and method of the Python package, as JSON."""

import inspect
import json

import r4d
from r4d.torch import Collectives


def parameters(function):
    return [
        str(p.replace(annotation=p.empty)) for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    names = [*r4d.__all__, *(row["name"] for row in r4d.kernels())]
    public = {name: getattr(r4d, name) for name in names} | {"torch.Collectives": Collectives}
    for name, value in public.items():
        is_exception = inspect.isclass(value) and issubclass(value, BaseException)
        yield name, parameters(value) if callable(value) and not is_exception else []
        if inspect.isclass(value) and not is_exception:
            for member, method in inspect.getmembers(value, inspect.isfunction):
                if not member.startswith("_"):
                    yield f"{name}.{member}", parameters(method)


if __name__ == "__main__":
    lines = (
        f"  {json.dumps(name)}: {json.dumps(given)}" for name, given in dict(signatures()).items()
    )
    print("{\n" + ",\n".join(lines) + "\n}")
