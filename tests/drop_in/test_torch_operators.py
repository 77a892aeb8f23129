"""Packing, reversal and `Embedding`."""

import pytest
import torch
import unpad.torch
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close
from twins import LENGTHS, twin, with_gradients


def pack(package, x, **options):
    return package.pack_padded_sequence(x, LENGTHS, enforce_sorted=False, **options)


def listed(x):
    return [x[:length, index] for index, length in enumerate(LENGTHS)]


CALLS = {
    "pack": lambda p, x: pack(p, x),
    "pack batch first": lambda p, x: pack(p, x.transpose(0, 1), batch_first=True),
    "pack sorted": lambda p, x: p.pack_padded_sequence(x, [5, 3, 3, 1]),
    "pad packed": lambda p, x: p.pad_packed_sequence(pack(rnn, x)),
    "pad packed longer": lambda p, x: p.pad_packed_sequence(pack(rnn, x), True, 1.0, 7),
    "pack list": lambda p, x: p.pack_sequence(listed(x), enforce_sorted=False),
    "unpack": lambda p, x: p.unpack_sequence(pack(rnn, x)),
    "pad": lambda p, x: [p.pad_sequence(listed(x), padding_value=1.0)],
    "pad left": lambda p, x: [p.pad_sequence(listed(x), batch_first=True, padding_side="left")],
    "unpad": lambda p, x: p.unpad_sequence(x.clone(), LENGTHS),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex128])
@pytest.mark.parametrize("row", [(), (2, 3)])
def test_packing_is_pytorchs(call, dtype, row):
    x = (3 * torch.randn(6, 4, *row)).to(dtype).requires_grad_(dtype.is_floating_point)
    ours, stock = call(unpad.torch, x), call(rnn, x)
    assert type(ours) is type(stock)
    assert_close(tuple(ours), tuple(stock), rtol=0, atol=0)
    if x.requires_grad:
        assert_close(*[with_gradients([y for y in ys if y is not None and y.requires_grad], x) for ys in (ours, stock)])


@pytest.mark.parametrize("name", ["pack", "pad packed longer", "pad left", "unpack"])
def test_packing_has_second_and_batched_derivatives(name):
    x = torch.randn(5, 4, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: CALLS[name](unpad.torch, x)[0], x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: CALLS[name](unpad.torch, x)[0], x, fast_mode=True)


def test_sequences_of_length_0_keep_their_place():
    sequences = [torch.randn(2, 3, requires_grad=True), torch.randn(0, 3)]
    packed = unpad.torch.pack_sequence(sequences)
    assert packed.sorted_indices.tolist() == [0, 1]
    unpacked = unpad.torch.unpack_sequence(packed)
    assert_close(unpacked, sequences)
    unpacked[0].mul_(2).sum().backward()
    assert sequences[0].grad.eq(2).all()
    assert unpad.torch.unpack_sequence(unpad.torch.pack_sequence([])) == []


def test_fractional_lengths_are_cut_as_in_pytorch():
    packed = unpad.torch.pack_padded_sequence(torch.ones(4, 2), torch.tensor([4.0, 2.4]))
    assert unpad.torch.pad_packed_sequence(packed)[1].tolist() == [4, 2]


def test_dropout_after_padding_has_pytorchs_mask():
    packed, results = rnn.pack_padded_sequence(torch.randn(5, 4, 3), [5, 3, 3, 1]), []
    for package in (unpad.torch, rnn):
        torch.manual_seed(0)
        results.append(nn.functional.dropout(package.pad_packed_sequence(packed, batch_first=True)[0]))
    assert torch.equal(*results)


def test_packing_errors():
    x = torch.zeros(5, 4)
    with pytest.raises(RuntimeError, match=r"must be sorted in decreasing order.*You can pass `enforce_sorted=False`"):
        unpad.torch.pack_padded_sequence(x, LENGTHS)
    with pytest.raises(RuntimeError, match=r"lengths\[1\] is 5"):
        pack(unpad.torch, x[:3])
    with pytest.raises(ValueError, match="total_length"):
        unpad.torch.pad_packed_sequence(pack(unpad.torch, x), total_length=1)
    with pytest.raises(RuntimeError, match="padding_side"):
        unpad.torch.pad_sequence([x], padding_side="top")


def test_reversal():
    x, lengths = torch.tensor([[1.0, 2, 3], [4, 5, 6]], requires_grad=True), torch.tensor([3, 0])
    y = unpad.torch.reverse_sequence(x, lengths, 1)
    assert y.tolist() == [[3, 2, 1], [4, 5, 6]]
    lengths.fill_(2)
    assert torch.equal(torch.autograd.grad(y, x, y)[0], x)
    wide = torch.randn(2, 5, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: unpad.torch.reverse_sequence(x, LENGTHS, 1, -1), wide)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding_idx": -2},
        {"max_norm": 1.5, "padding_idx": 1},
        {"max_norm": 2.0, "norm_type": 1.0},
        {"scale_grad_by_freq": True},
        {"sparse": True, "padding_idx": 0},
    ],
    ids=str,
)
@pytest.mark.without_engine
def test_embedding_is_pytorchs(options, dtype, engine):
    stock, ids = nn.Embedding(30, 5, **options, dtype=dtype), torch.randint(30, (7, 6)).t()
    ours = twin(stock)
    for indices in (ids, ids.int(), ids[0, :1] if stock.sparse else ids[0, 0], ids[:0]):
        assert_close(*[[*with_gradients([m(indices)], m.weight), m.weight] for m in (ours, stock)])
    assert bool(engine) == ("max_norm" in options), "PyTorch's own lookup is as fast"


@pytest.mark.without_engine
def test_embedding_keeps_a_batch_packed():
    table = unpad.torch.Embedding.from_pretrained(torch.randn(9, 2))
    packed = pack(rnn, torch.randint(9, (5, 4)))
    assert_close(tuple(table(packed)), (table.weight[packed.data], *packed[1:]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rescaling_is_once_checked_first_and_seen_by_autograd(dtype):
    rows = torch.tensor([[3, 4], [0, 0]], dtype=dtype)
    table = unpad.torch.Embedding.from_pretrained(rows.clone(), freeze=False, max_norm=1.0)
    product = (table.weight * table.weight).sum()
    with pytest.raises(IndexError, match="2"):
        table(torch.tensor([0, 2]))
    assert torch.equal(table.weight, rows)
    assert_close(table(torch.tensor([0, 1, 0]))[::2], torch.tensor([[0.6, 0.8]] * 2, dtype=dtype))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with torch.inference_mode():
        assert_close(table(torch.tensor(0)), table.weight[0])


def test_an_empty_float_sequence_does_not_round_the_others():
    sequences = [torch.tensor([123456789, 2**24 + 1]), torch.tensor([])]
    assert unpad.torch.pad_sequence(sequences, True).tolist() == [[123456789, 2**24 + 1], [0, 0]]


@pytest.mark.without_engine
@pytest.mark.parametrize(("dtype", "value"), [(torch.uint8, 256), (torch.float16, -1e9)])
def test_a_padding_that_overflows_is_refused(dtype, value):
    with pytest.raises(RuntimeError, match="overflow"):
        unpad.torch.pad_sequence([torch.ones(2, dtype=dtype), torch.ones(1, dtype=dtype)], padding_value=value)


def test_a_rescaled_weight_stays_resizable():
    table = unpad.torch.Embedding(5, 3, max_norm=0.1)
    table(torch.tensor([1]))
    assert table.weight[1].norm() <= 0.1001
    assert table.weight.untyped_storage().resizable()
