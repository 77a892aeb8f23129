"""Prints the public API of the Python package: each name of `__all__`, with its arguments and members.

Annotations are left out, because their text depends on the versions of Python and NumPy.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any

import unpad

PROTOCOLS = {"__call__", "__contains__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}


def arguments(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "unpad"


def describe(path: str, value: Any) -> Iterator[str]:
    if not inspect.isclass(value):
        yield path + (arguments(value) if callable(value) else "")
    elif not is_ours(value):
        yield f"{path} is {value.__module__}.{value.__name__}"
    else:
        yield path + arguments(value)
        bases = [base for base in value.__mro__[1:-1] if not base.__name__.startswith("_")]
        yield from (f"{path} extends {base.__module__}.{base.__name__}" for base in bases)
        names = {
            name for base in filter(is_ours, value.__mro__) for name in (*vars(base), *inspect.get_annotations(base))
        }
        for name in sorted(name for name in names if name in PROTOCOLS or not name.startswith("_")):
            member = getattr(value, name, None)
            yield f"{path}.{name}{arguments(member) if callable(member) else ''}"


def main() -> None:
    names = (module.name for module in pkgutil.iter_modules(unpad.__path__, "unpad."))
    # The provider's library lies in the package, but is no module.
    modules = [name for name in names if "._" not in name and name != "unpad.libunpad_ort"]
    for module in map(importlib.import_module, ["unpad", *sorted(modules)]):
        for name in sorted(module.__all__):
            print(*describe(f"{module.__name__}.{name}", getattr(module, name)), sep="\n")


if __name__ == "__main__":
    main()
