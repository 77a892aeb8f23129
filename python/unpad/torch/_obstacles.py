"""What keeps a module from the engine, in words that follow "is not accelerated: "."""

import dis
from collections.abc import Iterable
from itertools import pairwise
from types import FunctionType

import torch
from torch import nn

from ._adapters import adapter_for
from ._bridge import FLOATS
from ._classes import OURS, own_class

_HELPERS = (
    "check_forward_args",
    "check_hidden_size",
    "check_input",
    "get_expected_cell_size",
    "get_expected_hidden_size",
    "permute_hidden",
)
"""The methods that PyTorch's `forward` calls, and ours does not."""
_RECURRENT_NAMES = {stock.__name__ for stock in OURS if stock is not nn.Embedding}


def _overridden(module: nn.Module, base: type, names: Iterable[str]) -> str | None:
    """The first of the methods `names` of `base` that is another in `module`."""
    own, cls = vars(module), type(module)
    return next((n for n in names if hasattr(base, n) and (n in own or getattr(cls, n) != getattr(base, n))), None)


def _finds_base_by_instance(function: FunctionType) -> bool:
    """Whether it has `super(type(self), self)` or `super(self.__class__, self)`, which never ends in a subclass."""
    if "super" not in function.__code__.co_names:
        return False
    loads = [each for each in dis.get_instructions(function) if each.opname in ("LOAD_GLOBAL", "LOAD_ATTR")]
    names = [load.argval for load in loads]
    return any(pair in (("super", "type"), ("super", "__class__")) for pair in pairwise(names))


def obstacle(module: nn.Module) -> str | None:
    """For a module that extends one of PyTorch's seven, or has an adapter."""
    cls = own_class(module)
    if "forward" in vars(module):
        return "its forward has been replaced on the instance. Accelerate it before wrapping it"
    if adapted := adapter_for(cls):
        base, adapter = adapted
        if not hasattr(base, adapter.method):
            return f"this version of its library has no {adapter.method}"
        if name := _overridden(module, base, (adapter.method, *adapter.bypassed)):
            return f"it overrides {name}, which unpad would replace"
    for name, method in vars(cls).items() if cls not in OURS else ():
        if name != "__init__" and isinstance(method, FunctionType) and _finds_base_by_instance(method):
            return f"its {name} passes the instance's class to super, which fails in any subclass. Write super()"
    if stock := next((base for base in cls.__mro__ if base in OURS), None):
        if name := _overridden(module, stock, _HELPERS):
            return f"it overrides {name}, which unpad would not call"
        if other := {parameter.dtype for parameter in module.parameters(recurse=False)} - set(FLOATS):
            return f"it has weights of dtype {other.pop()}"
    return None


def foreign_kind(module: nn.Module) -> str | None:
    """For any other module: why, if it is one of PyTorch's recurrent modules in another shape."""
    if isinstance(module, torch.jit.ScriptModule):
        is_recurrent = getattr(module, "original_name", None) in _RECURRENT_NAMES
        return "it is TorchScript. Accelerate the module that it was made from" if is_recurrent else None
    for base in type(module).__mro__:
        if base.__module__.startswith("torch.ao.") and base.__name__ in _RECURRENT_NAMES:
            return "it is quantised. Accelerate the float model"
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return "it extends only the base of PyTorch's recurrent modules, and has a forward of its own"
    return None
