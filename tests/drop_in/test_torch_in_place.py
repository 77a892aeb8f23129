"""Changes in place between the forward and the backward pass: what PyTorch allows gives PyTorch's gradients."""

import copy
import gc
import itertools
import random
import weakref

import pytest
import torch
import unpad.torch
from support import KINDS, make_module, parts
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close
from twins import LENGTHS, flat, twin, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
CELLS = {"lstm": nn.LSTMCell, "gru": nn.GRUCell, "tanh": nn.RNNCell}


def gradients_after_change(module, call, inputs, wanted, changed):
    """None if the backward pass refuses the change."""
    tensors = [*[tensor.clone() for tensor in inputs], *module.parameters()]
    for index, tensor in enumerate(tensors):
        tensor.requires_grad_(index in wanted)
    outputs = [y for y in call(module, *tensors[: len(inputs)]) if y.requires_grad]
    loss = sum(y.sin().sum() for y in outputs)
    tensors[changed].detach().fill_(torch.nan)
    try:
        return torch.autograd.grad(loss, [tensors[index] for index in wanted], materialize_grads=True)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return None


def compare_changes(stock, call, inputs):
    count = len(inputs) + len(list(stock.parameters()))
    rng, allowed = random.Random(0), 0
    subsets = [[0], list(range(len(inputs), count)), *[rng.sample(range(count), size) for size in (1, 1, 2)]]
    for wanted, changed in itertools.product(subsets, range(count)):
        expected = gradients_after_change(copy.deepcopy(stock), call, inputs, wanted, changed)
        actual = gradients_after_change(twin(stock), call, inputs, wanted, changed)
        assert expected is None or actual is not None, f"tensor {changed} is saved for the gradients of {wanted}"
        if actual is not None:
            allowed += 1
            assert not any(gradient.isnan().any() for gradient in actual)
            assert_close(actual, actual if expected is None else expected)
    assert allowed


@pytest.mark.parametrize("form", ["time first", "batch first", "one step", "packed"])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_layer_allows_what_pytorch_allows(kind, form):
    options = {"num_layers": 1 + (kind == "gru"), "bidirectional": kind == "lstm", "batch_first": form == "batch first"}
    stock = make_module(kind, 2, 3, **options).double()
    x = torch.randn(*{"batch first": (4, 5), "one step": (1, 4)}.get(form, (5, 4)), 2).double()
    packed = rnn.pack_padded_sequence(x, LENGTHS, enforce_sorted=False) if form == "packed" else None

    def call(layer, x, *state):
        return flat(layer(x if packed is None else packed._replace(data=x), state if kind == "lstm" else state[0]))

    compare_changes(
        stock, call, [x if packed is None else packed.data, *[part.detach() for part in parts(stock(x)[1])]]
    )


@pytest.mark.parametrize("kind", CELLS)
def test_a_cell_allows_what_pytorch_allows(kind):
    def call(cell, x, *state):
        return parts(cell(x, state if kind == "lstm" else state[0]))

    inputs = [torch.randn(4, 3).double() for _ in range(2 + (kind == "lstm"))]
    compare_changes(CELLS[kind](3, 3).double(), call, inputs)


@pytest.mark.without_engine
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "proj" not in kind])
def test_a_residual_added_in_place(kind, create_graph):
    stock, start = make_module(kind, 3, 3).double().requires_grad_(False), torch.randn(5, 4, 3).double()
    start, results = start.requires_grad_(), []
    for layer in (twin(stock), stock):
        x = start * 2
        x += layer(x)[0]
        first = torch.autograd.grad(x.square().sum(), start, create_graph=create_graph)
        results.append(with_gradients(first, [start]) if create_graph else first)
    assert_close(*results)


def test_a_residual_added_in_place_makes_no_cycle():
    layer = unpad.torch.GRU(3, 3).requires_grad_(False)
    x = torch.randn(5, 4, 3, requires_grad=True) * 2
    x += layer(x, lengths=LENGTHS)[0]
    alive = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert alive() is None


def test_a_second_derivative_refuses_a_weight_that_changed():
    layer = unpad.torch.GRU(3, 3)
    y = layer(torch.randn(5, 4, 3))[0]
    layer.bias_hh_l0.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), layer.weight_hh_l0, create_graph=True)
