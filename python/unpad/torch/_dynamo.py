"""Lets Dynamo trace unpad's layers. It refuses every subclass of PyTorch's, unless it is told to trace them all."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from . import _private


class _AfterImport:
    """Finds no module of its own: it has `then` called on the one called `name`, once that has been imported."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._is_searching = name, then, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._then(module))
        return spec  # type: ignore[no-any-return]


def admit(layers: type) -> None:
    """Instances of `layers` enter Dynamo's graphs from now on. Importing it takes seconds, and is left to others."""
    if builder := sys.modules.get(_private.DYNAMO_BUILDER):
        _private.exempt_from_dynamos_refusal(builder, layers)
    else:
        finder = _AfterImport(
            _private.DYNAMO_BUILDER, lambda module: _private.exempt_from_dynamos_refusal(module, layers)
        )
        sys.meta_path.insert(0, finder)
