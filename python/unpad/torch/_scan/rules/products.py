"""Products with matrices that are the same for every token, and the three cells."""

from collections.abc import Sequence
from math import prod
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ..columns import concatenated, picked
from ..graph import Unsupported
from ..rows import MIXES, Row, apply, lifted_beside
from .activations import sigmoid, tanh
from .arithmetic import add
from .reductions import total
from .shapes import chunk, permute, squeeze, unsqueeze
from .table import rule

Factor: TypeAlias = Row | Tensor

_FOR_EACH = "has a matrix for each sequence or step"


def _dtype(row: Row, matrix: Tensor) -> torch.dtype:
    """That of PyTorch's product, which the graph notes. Ours is summed in float32 or float64 all the same."""
    device = row.graph.device.type
    if torch.is_autocast_enabled(device) and torch.float64 not in (row.dtype, matrix.dtype):
        dtype = torch.get_autocast_dtype(device)
    elif row.dtype is matrix.dtype and row.dtype.is_floating_point:
        dtype = row.dtype
    else:
        raise Unsupported(f"multiplies {row.dtype} by {matrix.dtype}")
    row.graph.product_dtypes.add(dtype)
    return dtype


def _products(row: Row, matrix: Tensor, transposed: bool, blocks: int = 1) -> int:
    """Cuts `row` into pieces as deep as the matrix, and multiplies an equal share of them by each block of its rows."""
    graph = row.graph
    if blocks == 1 and not matrix.is_contiguous() and matrix.stride(0) == 1:
        matrix, transposed = matrix.t(), not transposed
    rows, columns = matrix.shape
    rows //= blocks
    depth, width = (columns, rows) if transposed else (rows, columns)
    parameter, pieces = graph.parameter(matrix), row.width // depth
    if pieces == 1:
        return graph.add("product", (parameter, 0, rows, columns, transposed), (row.node,), width)
    parts = []
    for piece in range(pieces):
        block = (parameter, piece * blocks // pieces * rows, rows, columns, transposed)
        left = picked(graph, row.node, ((piece * depth, depth),))
        parts.append(graph.add("product", block, (left,), width))
    return concatenated(graph, tuple(parts), pieces * width)


def _times(row: Row, matrix: Tensor, transposed: bool) -> Row:
    """The last axis of `row` times a matrix of rank 2."""
    row.graph.admit(matrix)
    depth, width = matrix.shape[::-1] if transposed else matrix.shape
    if row.own[row.own_dim(-1)] != depth:
        raise Unsupported("has shapes that do not fit")
    return Row(row.graph, _products(row, matrix, transposed), (*row.own[:-1], width), row.axis, _dtype(row, matrix))


def _arranged(factor: Any, labels: str, wanted: str) -> Any:
    """`factor` with its axes in the order `wanted`, and of size 1 where it has none."""
    order = [labels.index(label) for label in wanted if label in labels]
    factor = permute(factor, order) if isinstance(factor, Row) else factor.permute(order)
    for dim, label in enumerate(wanted):
        if label not in labels:
            factor = unsqueeze(factor, dim) if isinstance(factor, Row) else factor.unsqueeze(dim)
    return factor


def _without_ones(factor: Any, labels: str) -> tuple[Any, str]:
    """An axis of size 1 is broadcast, so it is as good as none."""
    kept = "".join(label for label, size in zip(labels, factor.shape, strict=True) if size != 1)
    return factor if kept == labels else squeeze(factor) if isinstance(factor, Row) else factor.squeeze(), kept


def _by_blocks(row: Row, labels: str, matrix: Tensor, theirs: str, result: str) -> Row:
    def chosen(among: str, in_row: bool, in_matrix: bool, in_result: bool) -> str:
        return "".join(c for c in among if (c in labels, c in theirs, c in result) == (in_row, in_matrix, in_result))

    blocks, summed = chosen(theirs, True, True, True), chosen(theirs, True, True, False)
    kept, made = chosen(labels, True, False, True), chosen(theirs, False, True, True)
    sizes = dict(zip(theirs, matrix.shape, strict=True))
    if any(sizes.get(label, size) != size for label, size in zip(labels, row.shape, strict=True)):
        raise Unsupported("has shapes that do not fit")
    row.graph.admit(matrix)
    left = _arranged(row, labels, blocks + kept + summed)
    count, transposed = prod(sizes[label] for label in blocks), theirs == blocks + made + summed
    rows, columns = (made, summed) if transposed else (summed, made)
    flat = _arranged(matrix, theirs, blocks + rows + columns).reshape(-1, prod(sizes[label] for label in columns))
    own = (*left.own[: len(blocks + kept)], *(sizes[label] for label in made))
    product = Row(row.graph, _products(left, flat, transposed, count), own, left.axis, _dtype(row, matrix))
    return _arranged(product, blocks + kept + made, result)  # type: ignore[no-any-return]


def _contracted(first: Factor, labels: str, second: Factor, theirs: str, result: str) -> Row:
    """Einstein's sum of two factors."""
    if isinstance(first, Tensor):
        return _contracted(second, theirs, first, labels, result)
    if first.axis is not None and labels[first.axis] not in result:
        raise Unsupported(MIXES)
    (row, labels), (other, theirs) = _without_ones(first, labels), _without_ones(second, theirs)
    summed = "".join(label for label in dict.fromkeys(labels + theirs) if label not in result)
    is_shared = isinstance(other, Tensor) and (row.axis is None or labels[row.axis] not in theirs)
    if is_shared and summed and all(label in labels and label in theirs for label in summed):
        return _by_blocks(row, labels, other, theirs, result)
    if summed and not is_shared and set(labels) != set(theirs):
        raise Unsupported(_FOR_EACH)
    terms = apply("mul", _arranged(row, labels, result + summed), _arranged(other, theirs, result + summed))
    return total(terms, tuple(range(-len(summed), 0))) if summed else terms


def _listed(factors: Sequence[Any]) -> Sequence[Any]:
    return factors[0] if isinstance(factors[0], list | tuple) else factors


@rule("einsum", viewed=lambda _, *factors: _listed(factors) if len(_listed(factors)) == 1 else [None])
def einsum(equation: str, *given: Any) -> Row:
    factors = _listed(given)
    written, arrow, result = equation.replace(" ", "").partition("->")
    terms = written.split(",")
    dots = [
        digits[: factor.ndim - len(term) + 3][::-1] if "." in term else ""
        for term, factor in zip(terms, factors, strict=True)
    ]
    if not arrow:
        result = "..." + "".join(sorted(c for c in written if c.isalpha() and written.count(c) == 1))
    result = result.replace("...", max(dots, key=len))
    terms = [term.replace("...", own) for term, own in zip(terms, dots, strict=True)]
    if any(len(set(term)) < len(term) for term in terms) or set(result) - set("".join(terms)):
        raise Unsupported("has a diagonal")
    # It begins with a value of the step, and takes the other factors in their order.
    start = list(map(type, factors)).index(Row)
    (row, labels), *others = [(factors[i], terms[i]) for i in sorted(range(len(terms)), key=start.__ne__)]
    for index, (factor, theirs) in enumerate(others, 1):
        later = "".join(term for _, term in others[index:])
        kept = "".join(c for c in dict.fromkeys(labels + theirs) if c in result + later) if later else result
        row, labels = _contracted(row, labels, factor, theirs, kept), kept
    summed = "".join(label for label in labels if label not in result)
    if labels != result:
        row = _arranged(row, labels, result + summed)
    return total(row, tuple(range(-len(summed), 0))) if summed else row


@rule("torch.matmul", "Tensor.matmul", "linalg.matmul", "__matmul__")
def matmul(input: Factor, other: Factor) -> Row:
    if isinstance(input, Row) and isinstance(other, Tensor) and other.ndim == 2:
        return _times(input, other, False)
    if input.shape[-1] != other.shape[max(0, other.ndim - 2)]:
        raise Unsupported("has shapes that do not fit")
    rows, columns = "i" * (input.ndim > 1), "j" * (other.ndim > 1)
    return einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", input, other)


rule("__rmatmul__")(lambda input, other: matmul(other, input))
rule("mm", "bmm")(lambda input, mat2: matmul(input, mat2))
rule("mv")(lambda input, vec: matmul(input, vec))


@rule("tensordot")
def tensordot(a: Factor, b: Factor, dims: Any = 2, out: None = None) -> Row:
    ours, theirs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left, right = ascii_lowercase[: a.ndim], list(ascii_uppercase[: b.ndim])
    for own, other in zip(ours, theirs, strict=True):
        right[other] = left[own]
    kept = [label for label in (*left, *right) if not (label in left and label in right)]
    return _contracted(a, left, b, "".join(right), "".join(kept))


def _plus(product: Factor, start: Any, beta: float = 1, alpha: float = 1) -> Any:
    scaled = product if alpha == 1 else product * alpha
    if start is None or beta == 0:
        return scaled
    row = add(scaled, start, alpha=beta)
    return row if row.dtype is product.dtype else row.like(row.node, product.dtype)


@rule("addmm", "baddbmm")
def addmm(input: Factor, mat1: Factor, mat2: Factor, *, beta: float = 1, alpha: float = 1) -> Any:
    is_known = isinstance(mat1, Tensor) and isinstance(mat2, Tensor)
    return _plus(mat1 @ mat2 if is_known else matmul(mat1, mat2), input, beta, alpha)  # type: ignore[operator]


@rule("linear")
def linear(input: Factor, weight: Factor, bias: Factor | None = None) -> Any:
    if isinstance(weight, Row):
        raise Unsupported(_FOR_EACH)
    if isinstance(input, Tensor):
        return _plus(nn.functional.linear(input, weight), bias)
    return _plus(_times(input, weight, True) if weight.ndim == 2 else matmul(input, weight), bias)


@rule("functional.embedding")
def embedding(
    input: Row,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Row:
    """PyTorch looks the rows up for all steps at once."""
    graph = input.graph
    op, start, operands, width = graph.nodes[input.node]
    source, start = (operands[0], start) if op == "slice" else (input.node, 0)
    indices = graph.untouched.get(source)
    if indices is None or max_norm is not None or scale_grad_by_freq:
        raise Unsupported("has options, or indices that are not those of xs")
    graph.admit(weight)
    table = weight if torch.is_grad_enabled() else weight.detach()
    own = (*input.own, weight.shape[1])

    def look_up(batch: Any, dtype: torch.dtype) -> Tensor:
        chosen = batch.rows(batch.cleared(indices)).narrow(-1, start, width)
        return batch.rows(nn.functional.embedding(chosen, table, padding_idx, sparse=sparse))  # type: ignore[no-any-return]

    return Row(graph, graph.derived(look_up, prod(own), table.requires_grad), own, input.axis, weight.dtype)


def _cell_rows(*tensors: Factor) -> list[Row]:
    """A cell's input and state, of which some may be closed over."""
    like = next(tensor for tensor in tensors if isinstance(tensor, Row))
    return [tensor if isinstance(tensor, Row) else lifted_beside(tensor, like) for tensor in tensors]


@rule("lstm_cell")
def lstm_cell(input: Factor, hx: Sequence[Factor], w_ih: Tensor, w_hh: Tensor, *biases: Any) -> tuple[Row, Row]:
    x, h, c = _cell_rows(input, *hx)
    b_ih, b_hh = (*biases, None, None)[:2]
    i, f, g, o = chunk(linear(x, w_ih, b_ih) + linear(h, w_hh, b_hh), 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


@rule("gru_cell")
def gru_cell(input: Factor, hx: Factor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Row:
    x, h = _cell_rows(input, hx)
    input_r, input_z, input_n = chunk(linear(x, w_ih, b_ih), 3, -1)
    hidden_r, hidden_z, hidden_n = chunk(linear(h, w_hh, b_hh), 3, -1)
    new = tanh(input_n + sigmoid(input_r + hidden_r) * hidden_n)
    return (h - new) * sigmoid(input_z + hidden_z) + new


def _simple_cell(function: str) -> None:
    @rule(f"rnn_{function}_cell")
    def cell(input: Factor, hx: Factor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Row:
        x, h = _cell_rows(input, hx)
        return apply(function, linear(x, w_ih, b_ih) + linear(h, w_hh, b_hh))


_simple_cell("tanh")
_simple_cell("relu")
