"""The layers and cells give PyTorch's values and gradients."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import unpad.torch
from support import KINDS, make_module, map_state, one_by_one, parts, random_batch, random_module, random_state
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close
from twins import LENGTHS, assert_alike, flat, through_packing, twin, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
CELLS = [("LSTMCell", {}), ("GRUCell", {}), ("RNNCell", {}), ("RNNCell", {"nonlinearity": "relu"})]


def leaf(array):
    return torch.from_numpy(array).requires_grad_()


def random_case(seed, shortest=0, **fixed):
    rng, stock = np.random.default_rng(seed), random_module(seed, **fixed).double()
    x, lengths = random_batch(rng, stock.input_size, np.float64, shortest)
    return (
        stock,
        leaf(x),
        torch.from_numpy(lengths),
        map_state(leaf, random_state(rng, stock, len(lengths), np.float64)),
    )


@pytest.mark.parametrize("seed", range(20))
def test_lengths_give_what_each_sequence_gives_alone(seed):
    stock, x, lengths, state = random_case(seed)
    ours = twin(stock)
    ours.batch_first = seed % 2 == 0
    y, final = ours(x.transpose(0, int(ours.batch_first)), state, lengths=lengths)
    actual = flat((y.transpose(0, int(ours.batch_first)), final))
    assert_close(
        with_gradients(actual, [x, *parts(state), *ours.parameters()]),
        with_gradients(flat(one_by_one(stock, x, lengths.tolist(), state)), [x, *parts(state), *stock.parameters()]),
    )


@pytest.mark.filterwarnings("ignore:dropout option")
@pytest.mark.parametrize("form", ["packed", "padded", "unbatched"])
@pytest.mark.parametrize("seed", range(15))
def test_pytorchs_calls_give_pytorchs_results_and_dropout_masks(seed, form):
    stock, x, lengths, state = random_case(seed, 1, batch_first=seed % 2 == 0, dropout=0.4 * (seed % 3 > 0))
    calls = {
        "packed": lambda m: m(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False), state),
        "padded": lambda m: m(x.nan_to_num().transpose(0, int(m.batch_first)), state if seed % 4 else None),
        "unbatched": lambda m: m(x[:, 0].nan_to_num(), map_state(lambda part: part[:, 0], state)),
    }
    assert_alike(lambda m: flat(calls[form](m)), stock, twin(stock), x, *parts(state))


@pytest.mark.parametrize("batch_first", [False, True])
def test_dropout_with_lengths_has_the_masks_of_a_packed_batch(batch_first):
    stock = nn.LSTM(3, 4, 3, dropout=0.5, bidirectional=True, batch_first=batch_first).double()
    x = torch.randn(6, 4, 3).double().transpose(0, int(batch_first)).requires_grad_()
    ours = twin(stock)
    assert_alike(lambda m: flat(m(x, lengths=LENGTHS) if m is ours else through_packing(m, x, LENGTHS)), stock, ours, x)


@pytest.mark.parametrize("seed", range(10))
def test_float32_is_close_to_float64(seed):
    stock, x, lengths, _ = random_case(seed, 1)
    ours = twin(stock).float()
    actual = with_gradients(flat(ours(x.float(), lengths=lengths)), [x, *ours.parameters()])
    expected = with_gradients(flat(through_packing(stock, x, lengths)), [x, *stock.parameters()])
    assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("kind", KINDS)
def test_gradcheck(kind):
    layer = make_module(kind, 2, 2, unpad.torch, num_layers=2, bidirectional=True).double()
    state = parts(map_state(leaf, random_state(np.random.default_rng(0), layer, 3, np.float64)))
    reset = torch.tensor([[0, 0, 1], [1, 0, 0], [0, 0, 1]])

    def call(x, *_):
        return tuple(flat(layer(x, state if len(state) == 2 else state[0], [2, 0, 3], reset=reset)))

    x = torch.randn(3, 3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(call, (x, *state, *layer.parameters()), fast_mode=True)


@pytest.mark.parametrize("seed", range(10))
def test_a_reset_cuts_a_sequence_into_episodes(seed):
    stock, x, lengths, _ = random_case(seed, 1)
    ours, reset = twin(stock), torch.rand(x.shape[:2]) < 0.3
    columns = []
    for index, length in enumerate(lengths.tolist()):
        cuts = sorted({0, length, *reset[:length, index].nonzero().ravel().tolist()})
        columns.append(torch.cat([stock(x[start:end, index])[0] for start, end in pairwise(cuts)]))
    expected = with_gradients([rnn.pad_sequence(columns)], [x, *stock.parameters()])

    def pack(values):
        return rnn.pack_padded_sequence(values, lengths, enforce_sorted=False)

    packed = rnn.pad_packed_sequence(ours(pack(x), reset=pack(reset))[0])[0]
    padded = ours(x, lengths=lengths, reset=reset)[0]
    ours.batch_first, ours.dropout = True, 1e-300
    swapped = ours(x.transpose(0, 1), lengths=lengths, reset=reset.t().float())[0].transpose(0, 1)
    for y in (packed, padded, swapped):
        assert_close(with_gradients([y[: lengths.max()]], [x, *ours.parameters()]), expected)


def test_a_reset_in_an_unbatched_sequence():
    layer = unpad.torch.RNN(1, 1, nonlinearity="relu", bias=False)
    for weight in layer.parameters():
        nn.init.ones_(weight)
    assert layer(torch.ones(4, 1), reset=[0, 0, 1, 0])[0].ravel().tolist() == [1, 2, 1, 2]
    assert layer(torch.ones(4, 1), lengths=3)[0].ravel().tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize(("name", "options"), CELLS)
@pytest.mark.parametrize("axes", [(), (0,), (5,)])
@pytest.mark.parametrize("bias", [False, True])
def test_cells(name, options, axes, bias):
    stock = getattr(nn, name)(3, 17, bias, **options).double()
    x = torch.randn(3, *axes, 3, dtype=torch.float64, requires_grad=True)

    def unroll(cell):
        state = None
        for step in x:
            state = cell(step, state)
        return list(parts(state))

    assert_alike(unroll, stock, twin(stock), x)


@pytest.mark.parametrize("used", range(3))
@pytest.mark.parametrize("wanted", range(7))
def test_any_one_gradient_from_any_one_output(used, wanted):
    stock, results = nn.LSTM(3, 4).double().requires_grad_(False), []
    inputs = [torch.randn(shape).double() for shape in [(5, 2, 3), (1, 2, 4), (1, 2, 4)]]
    for layer in (twin(stock), stock):
        chosen = [*inputs, *layer.parameters()][wanted].requires_grad_()
        results.append(torch.autograd.grad(flat(layer(inputs[0], inputs[1:]))[used].sum(), chosen))
    assert_close(*results)


@pytest.mark.parametrize(("steps", "lengths"), [(3, []), (3, [0, 0]), (0, [0, 0])])
def test_batches_without_tokens(steps, lengths):
    layer, x = unpad.torch.GRU(2, 3), torch.randn(steps, len(lengths), 2, requires_grad=True)
    h = torch.randn(1, len(lengths), 3, requires_grad=True)
    for y, final in (layer(x, h, lengths), through_packing(layer, x, lengths, h, unpad.torch)):
        assert_close((y, final), (torch.zeros(steps, len(lengths), 3), h))
        gradients = torch.autograd.grad(y.sum() + final.sum(), [h, x, *layer.parameters()])
        assert gradients[0].eq(1).all() and not any(gradient.any() for gradient in gradients[1:])


def test_float16_modules_compute_in_float32():
    dtype = torch.float16
    layer, x = unpad.torch.LSTM(3, 4).to(dtype), torch.randn(5, 4, 3).to(dtype)
    y = layer(x, lengths=LENGTHS)[0]
    y.sum().backward()
    assert layer.weight_ih_l0.grad.dtype == dtype
    assert_close(y, layer.float()(x.float(), lengths=LENGTHS)[0].to(dtype), rtol=0, atol=0)


def test_odd_tensors_give_the_bits_of_plain_ones():
    class Tagged(torch.Tensor):
        pass

    layer, x = unpad.torch.GRU(3, 4), torch.randn(5, 4, 3)
    unaligned = torch.frombuffer(bytearray(1 + x.nbytes), dtype=x.dtype, offset=1).view(x.shape).copy_(x)
    negated = torch.complex(x, -x).conj().imag
    for odd in (x.mT.contiguous().mT, x.repeat(1, 1, 2)[..., 3:], x.as_subclass(Tagged), unaligned, negated):
        assert torch.equal(layer(odd)[0], layer(x)[0])
    for lengths in (
        LENGTHS.tolist(),
        LENGTHS.int(),
        LENGTHS.float(),
        LENGTHS.numpy(),
        LENGTHS.repeat_interleave(2)[::2],
    ):
        assert torch.equal(layer(x, lengths=lengths)[0], layer(x, lengths=LENGTHS)[0])


def test_outputs_have_pytorchs_strides_and_inputs_stay_resizable():
    stock, x = nn.GRU(3, 4, batch_first=True), torch.randn(2, 5, 3)
    y = twin(stock)(x)[0]
    assert y.stride() == stock(x)[0].stride()
    y.relu_().sum().backward()
    x.resize_(100)


X, PACKED = torch.zeros(3, 2, 3), rnn.PackedSequence(torch.zeros(3, 3), torch.tensor([2, 1]))
H = torch.zeros(1, 2, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"lengths": [5, 2]}, ValueError, r"lengths\[0\] is 5"),
        ({"lengths": [2, -1]}, RuntimeError, r"lengths\[1\] is -1"),
        ({"lengths": [1.5, 1]}, TypeError, "integer"),
        ({"input": PACKED, "lengths": [2, 1]}, ValueError, "has its own"),
        ({"input": PACKED._replace(batch_sizes=torch.tensor([1, 2]))}, RuntimeError, "batch_sizes"),
        ({"input": PACKED, "hx": (H, H[:, :1])}, RuntimeError, r"Expected hidden\[1\] size \(1, 2, 4\)"),
        ({"input": X[..., :2]}, RuntimeError, "input_size"),
        ({"input": X.double()}, (ValueError, RuntimeError), "dtype"),
        ({"input": X[None]}, ValueError, "2D or 3D"),
        ({"hx": H}, RuntimeError, "pair"),
        ({"hx": (H, H.double())}, RuntimeError, "float64"),
        ({"reset": torch.zeros(2, 3)}, ValueError, "reset"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    layer = unpad.torch.LSTM(3, 4)
    layer(X)
    with pytest.raises(error, match=message):
        layer(**{"input": X} | arguments)


@pytest.mark.without_engine
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_narrower_cell_state_works_where_it_does_in_pytorch(dtype):
    stock, hx = nn.LSTM(3, 4).double(), (H.double(), torch.ones_like(H, dtype=dtype))
    assert_alike(lambda m: [m(X.double(), hx)[0]], stock, twin(stock))
    with pytest.raises(RuntimeError, match=f"hx is {dtype}"):
        twin(stock)(X.double(), hx, lengths=[2, 1])


@pytest.mark.parametrize("biases", [["bias_ih"], ["bias_hh"], ["bias_ih", "bias_hh"]])
def test_a_cell_goes_by_the_tensors_that_it_has_now(biases):
    stock, x = nn.GRUCell(3, 4, bias=False), torch.randn(2, 5)
    stock.weight_ih = nn.Parameter(torch.randn(12, 5))
    for name in biases:
        setattr(stock, name, nn.Parameter(torch.randn(12)))
    assert_alike(lambda m: [m(x)], stock, twin(stock))
