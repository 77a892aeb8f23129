"""PyTorch's operations in terms of a program's, with PyTorch's values and gradients at the corners."""

from . import activations, arithmetic, noise, products, reductions, shapes  # noqa: F401 Each fills the table.
from .table import RULES, Rule

__all__ = ["RULES", "Rule"]
