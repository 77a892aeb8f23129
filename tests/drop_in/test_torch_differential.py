"""Seeded calls of every drop-in module and function beside PyTorch's, compared in all that a program can see."""

import random

import pytest
import torch
import unpad.torch
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

pytestmark = [pytest.mark.without_engine, pytest.mark.filterwarnings("ignore")]
SEEDS = range(120)


class Draw(random.Random):
    """Arguments as users have them: strided, with or without gradients, and now and then wrong."""

    def chance(self, probability):
        return self.random() < probability

    def tensor(self, *shape, dtype, may_be_wrong=True):
        if may_be_wrong and self.chance(0.08):
            return self.wrong(self.tensor(*shape, dtype=dtype, may_be_wrong=False))
        order = self.sample(range(len(shape)), len(shape)) if self.chance(0.3) else range(len(shape))
        values = (3 * torch.randn([shape[axis] for axis in order])).to(dtype)
        values = values.permute([list(order).index(axis) for axis in range(len(shape))])
        if shape and self.chance(0.15):
            values = values.repeat_interleave(2, -1)[..., ::2]
        return values.detach().requires_grad_(dtype.is_floating_point and self.chance(0.6))

    def wrong(self, tensor):
        tensor = tensor.detach()
        return self.choice(
            [
                tensor[None],
                tensor[None, None],
                tensor.sum(0).to(tensor.dtype),
                torch.cat([tensor, tensor], -1),
                tensor.to(torch.float64 if tensor.dtype != torch.float64 else torch.float32),
                tensor.long(),
                tensor.tolist(),
            ]
        )

    def lengths(self, steps, batch, is_sorted):
        lengths = [self.randint(1, steps) for _ in range(batch)]
        return sorted(lengths, reverse=True) if is_sorted else lengths

    def as_lengths(self, lengths):
        whole, fractional = torch.tensor(lengths), torch.tensor(lengths) - torch.rand(len(lengths)) * 0.9
        forms = [lengths, tuple(lengths), whole.numpy(), whole, whole.int(), whole.to(torch.uint8), whole.bfloat16()]
        return self.choice([*forms, fractional.clamp(min=1), fractional.clamp(min=1).tolist(), whole[None]])

    def padded(self, batch_first):
        steps, batch = self.randint(1, 5), self.randint(1, 4)
        dtype = self.choice([torch.float32, torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
        leading = (batch, steps) if batch_first else (steps, batch)
        return self.tensor(*leading, *self.choice([(), (3,), (1,), (2, 3)]), dtype=dtype, may_be_wrong=False)

    def packed(self, x):
        is_sorted = self.chance(0.5)
        packed = rnn.pack_padded_sequence(x.detach(), self.lengths(*x.shape[:2], is_sorted), enforce_sorted=is_sorted)
        packed.data.requires_grad_(x.requires_grad)
        return packed

    def sequences(self):
        x = self.padded(False)
        sequences = [x[:n, i].detach() for i, n in enumerate(self.lengths(*x.shape[:2], self.chance(0.6)))]
        sequences = [each.requires_grad_(x.requires_grad) for each in sequences]
        if self.chance(0.15):
            sequences.append(self.wrong(sequences[-1]))
        return self.choice([sequences] * 6 + [tuple(sequences), x, None])


def module_case(name):
    def case(draw):
        dtype = draw.choice([torch.float32, torch.float32, torch.float64, torch.float64, torch.bfloat16])
        module, arguments = (embedding if name == "Embedding" else recurrent)(draw, name, dtype)
        module.train(draw.chance(0.7))
        for parameter in module.parameters():
            parameter.requires_grad_(draw.chance(0.7))
        return module, arguments

    return case


def embedding(draw, _name, dtype):
    options = {"padding_idx": draw.choice([None, 0, -2]), "max_norm": draw.choice([None, 1.0])}
    module = nn.Embedding(7, 3, **options, sparse=draw.chance(0.2), dtype=dtype)
    ids = torch.randint(7, draw.choice([(4,), (3, 2), (0, 2)]), dtype=draw.choice([torch.int64, torch.int32])).t()
    is_wrong = draw.chance(0.2)
    return module, [draw.choice([ids + 7, ids - 7, ids.float(), ids.short(), ids.tolist()]) if is_wrong else ids]


def recurrent(draw, name, dtype):
    options = {"bias": draw.chance(0.7), "dtype": dtype}
    if name.startswith("RNN"):
        options["nonlinearity"] = draw.choice(["tanh", "relu"])
    batch = draw.choice([(), (1,), (3,), (3,), (3,), (0,)])
    if name.endswith("Cell"):
        x, state_axes = draw.tensor(*batch, 2, dtype=dtype), batch
    else:
        options |= {"num_layers": draw.randint(1, 2), "dropout": draw.choice([0, 0.4])}
        options |= {"bidirectional": draw.chance(0.5), "batch_first": draw.chance(0.5)}
        options |= {"proj_size": 3} if name == "LSTM" and draw.chance(0.3) else {}
        steps = draw.choice([1, 4, 4])
        state_axes = (options["num_layers"] * (1 + options["bidirectional"]), *batch)
        if any(batch) and draw.chance(0.3):
            x = draw.packed(draw.tensor(steps, *batch, 2, dtype=dtype, may_be_wrong=False))
        else:
            x = draw.tensor(*((*batch, steps) if options["batch_first"] else (steps, *batch)), 2, dtype=dtype)
    state = draw.tensor(*state_axes, options.get("proj_size", 4), dtype=dtype)
    if name.startswith("LSTM"):
        state = draw.choice([tuple, tuple, list])([state, draw.tensor(*state_axes, 4, dtype=dtype)])
    return getattr(nn, name)(2, 4, **options), [x, state] if draw.chance(0.6) else [x]


def pack_padded_sequence(draw):
    batch_first = draw.chance(0.5)
    x = draw.padded(batch_first)
    lengths = draw.lengths(x.size(int(batch_first)), x.size(1 - batch_first), draw.chance(0.7))
    return [x, draw.as_lengths(lengths), batch_first, draw.chance(0.5)]


def pad_packed_sequence(draw):
    return [draw.packed(draw.padded(False)), draw.chance(0.5), draw.choice([0, -9, 0.5]), draw.choice([None, 2, 6, -1])]


def pad_sequence(draw):
    return [draw.sequences(), draw.chance(0.5), draw.choice([0, -9, 0.5]), draw.choice(["right", "left"] * 4 + ["top"])]


def unpad_sequence(draw):
    x, lengths, batch_first, _ = pack_padded_sequence(draw)
    # PyTorch's transposes its argument in place, which it may not do to a leaf.
    return [x if batch_first else x.detach(), torch.as_tensor(lengths).ravel(), batch_first]


FUNCTIONS = {
    **{case.__name__: case for case in (pack_padded_sequence, pad_packed_sequence, pad_sequence, unpad_sequence)},
    "pack_sequence": lambda draw: [draw.sequences(), draw.chance(0.5)],
    "unpack_sequence": lambda draw: [draw.packed(draw.padded(False))],
}
MODULES = {name: module_case(name) for name in ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell", "Embedding")}


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def describe(tensor, others):
    """All of a result but its values. The stride of an axis of one element, or of an empty tensor, has no effect."""
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    address = tensor.untyped_storage().data_ptr()
    return {
        "type": (type(tensor), tensor.dtype, tensor.shape, tensor.requires_grad),
        "strides": tensor.numel() and strides,
        "shares": tensor.numel() and [address == other.untyped_storage().data_ptr() for other in others],
    }


def observe(call, arguments, parameters):
    """What a program can see of a call: a description, and the values."""
    torch.manual_seed(1)
    given = [*tensors(arguments), *parameters]
    try:
        result = call(*arguments)
    except Exception as error:
        return error, []
    outputs = tensors(result)
    seen = {"result": type(result), "generator": hash(torch.get_rng_state().numpy().tobytes())}
    seen |= {f"output {index}": describe(output, given + outputs) for index, output in enumerate(outputs)}
    roots, leaves = ([tensor for tensor in group if tensor.requires_grad] for group in (outputs, given))
    values = [output.detach().clone() for output in outputs]
    if roots:
        weights = [torch.randn(root.shape).to(root.dtype) for root in roots]
        values += [each.to_dense() for each in torch.autograd.grad(roots, leaves, weights, materialize_grads=True)]
    return seen, values + [parameter.detach() for parameter in parameters]


def difference(name, seed):
    sides = []
    for package in (rnn, unpad.torch):
        torch.manual_seed(seed)
        draw = Draw(seed)
        if name in MODULES:
            module, arguments = MODULES[name](draw)
            call = module if package is rnn else unpad.torch.accelerate(nn.ModuleList([nn.GRU(1, 1), module]))[1]
            sides.append(observe(call, arguments, list(module.parameters())))
        else:
            sides.append(observe(getattr(package, name), FUNCTIONS[name](draw), []))
    (stock, expected), (ours, actual) = sides
    if isinstance(stock, Exception) or isinstance(ours, Exception):
        is_alike = isinstance(stock, Exception) and isinstance(ours, type(stock))
        return None if is_alike else f"{ours!r:.150} for {stock!r:.150}"
    if differing := {key: (value, ours.get(key)) for key, value in stock.items() if ours.get(key) != value}:
        return str(differing)[:600]
    for a, b in zip(actual, expected, strict=True):
        # PyTorch rounds every intermediate to bfloat16, and the engine only the operands of products.
        tolerance = {torch.bfloat16: 0.1, torch.float32: 2e-5}.get(b.dtype, 1e-11) * (name in MODULES)
        scale = max(1.0, float(b.abs().max())) if tolerance and b.numel() else 1.0
        try:
            assert_close(a, b, rtol=0, atol=tolerance * scale)
        except AssertionError as error:
            return str(error)
    return None


@pytest.mark.parametrize("name", [*MODULES, *FUNCTIONS])
def test_a_program_sees_no_difference(name):
    found = {seed: found for seed in SEEDS if (found := difference(name, seed))}
    assert not found, "\n".join(f"seed {seed}: {text}" for seed, text in found.items())
