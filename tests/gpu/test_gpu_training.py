"""Layers with resets, masks and empty sequences on CUDA tensors, against the CPU's engine in f64."""

import copy

import torch
import unpad.torch
from gpu_case import DEVICE, GpuCase, assert_close_in_scale, flat, gradients
from torch.nn.utils import rnn

LENGTHS = [2, 4, 0, 3]
MASK = torch.tensor([[0, 1, 0, 1], [1, 1, 0, 0], [0, 1, 0, 1], [1, 1, 0, 1]], dtype=torch.bool)
RESET = torch.tensor([[1, 0, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1], [1, 0, 0, 0]], dtype=torch.bool)


def pair(kind, dtype=torch.float32, **options):
    layer = getattr(unpad.torch, kind)(7, 11, **options).to(dtype)
    return copy.deepcopy(layer).to(DEVICE), layer.double()


def inputs(layer, dtype=torch.float32):
    """The input, then the state's parts."""
    count, widths = layer.num_layers * (1 + layer.bidirectional), [layer.proj_size or 11, 11]
    shapes = [(4, 4, 7)] + [(count, 4, width) for width in widths[: 1 + (layer.mode == "LSTM")]]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def trained(layer, tensors, call):
    """The results of `call`, and the gradients of the tensors and the weights."""
    weight = layer.weight_ih_l0
    x, *state = leaves = [tensor.to(weight, copy=True).requires_grad_() for tensor in tensors]
    results = flat(call(layer, x, tuple(state) if len(state) == 2 else next(iter(state), None)))
    return results + gradients(results, [*leaves, *(each for each in layer.parameters() if each.requires_grad)])


def packed_with_resets(layer, x, state):
    x, reset = [unpad.torch.pack_padded_sequence(each, LENGTHS, enforce_sorted=False) for each in (x, RESET)]
    return layer(x, state, reset=reset.data)


def jagged_with_an_empty_sequence(layer, x, state):
    offsets = torch.tensor([0, 5, 5, 7, 16], device=x.device)
    y, state = layer(torch.nested.nested_tensor_from_jagged(x.flatten(0, 1), offsets), state)
    return y.values(), state


CALLS = {
    "a length of 0": lambda layer, x, state: layer(x, state, lengths=LENGTHS),
    "mask": lambda layer, x, state: layer(x, state, mask=MASK.to(x.device)),
    "reset": lambda layer, x, state: layer(x, state, reset=RESET.to(x.device)),
    "mask and reset": lambda layer, x, state: layer(x, state, mask=MASK, reset=RESET.float()),
    "packed, with resets": packed_with_resets,
    "jagged": jagged_with_an_empty_sequence,
}


class Training(GpuCase):
    def setUp(self):
        super().setUp()
        torch.set_grad_enabled(True)

    def check(self, layers, tensors, call, tolerance=1e-4):
        ours, theirs = layers
        expected = self.on_cpu(trained, theirs, tensors, call)
        sweeps = 2 * ours.num_layers * (1 + ours.bidirectional)
        assert self.paths(trained, ours, tensors, call) == {"steps": sweeps}
        found = trained(ours, tensors, call)
        assert {each.dtype for each in found} == {tensors[0].dtype}
        assert_close_in_scale(found, expected, tolerance)
        return found

    def test_each_kind_of_call_has_the_cpus_values_and_gradients(self):
        kinds = [
            ("LSTM", {"bidirectional": True}),
            ("GRU", {"num_layers": 2, "batch_first": True, "bias": False}),
        ]
        for kind, options in kinds:
            layers = pair(kind, **options)
            for name, call in CALLS.items():
                with self.subTest(name, kind=kind):
                    tensors = inputs(layers[1])
                    found = self.check(layers, tensors, call)
                    if name == "mask and reset":
                        assert_close_in_scale(trained(layers[0], tensors, call), found, 0)

    def test_sixteen_bits(self):
        for kind, dtype, options in ("LSTM", torch.float16, {"proj_size": 5}), ("RNN", torch.bfloat16, {}):
            with self.subTest(kind=kind):
                layers = pair(kind, dtype, **options)
                self.check(layers, inputs(layers[1], dtype), CALLS["mask and reset"], 4 * torch.finfo(dtype).eps)

    def test_zeros_for_a_state_and_a_frozen_weight(self):
        layers = pair("LSTM", bidirectional=True)
        for layer in layers:
            layer.weight_hh_l0.requires_grad_(False)
        self.check(layers, inputs(layers[1])[:1], CALLS["reset"])

    def test_padding_reaches_no_gradient(self):
        ours, theirs = pair("LSTM", bidirectional=True)
        tensors = inputs(theirs)
        tensors[0][~MASK] = torch.nan
        self.check((ours, theirs), tensors, CALLS["mask"])

    def test_inference_takes_them_too(self):
        ours, theirs = pair("LSTM", bidirectional=True)
        x = inputs(theirs)[0]
        for name, call in CALLS.items():
            with self.subTest(name), torch.no_grad():
                expected = flat(self.on_cpu(call, theirs, x.double(), None))
                assert_close_in_scale(flat(self.ours(call, ours, x.to(DEVICE), None)), expected, 1e-4)

    def test_dropout_lies_between_the_layers(self):
        layers = pair("GRU", num_layers=2, batch_first=True, bias=False, dropout=1.0)
        self.check(layers, inputs(layers[1]), CALLS["mask"])

    def test_a_gradient_can_be_differentiated(self):
        def penalty(layer, x, state):
            y = CALLS["mask and reset"](layer, x, state)[0]
            return torch.autograd.grad(y.square().sum(), x, create_graph=True)

        ours, theirs = pair("LSTM", bidirectional=True)
        tensors = inputs(theirs)
        expected = self.on_cpu(trained, theirs, tensors, penalty)
        assert_close_in_scale(self.ours(trained, ours, tensors, penalty), expected, 1e-4)

    def test_other_training_stays_with_pytorch(self):
        ours, _ = pair("GRU")
        x = torch.randn(4, 2, 7, device=DEVICE, requires_grad=True)
        packed = rnn.pack_padded_sequence(x, [1, 4], enforce_sorted=False)
        for input, options in (x, {}), (x, {"lengths": [1, 4]}), (packed, {}):
            assert self.theirs(ours, input, **options)[1].requires_grad
