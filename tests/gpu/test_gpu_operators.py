"""The operators on CUDA tensors, against PyTorch on the CPU."""

import itertools

import torch
import unpad.torch
from gpu_case import DEVICE, ON_GPU, GpuCase, assert_near
from torch.nn.utils import rnn
from unpad.torch import _operators, _packing

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def values(shape, dtype):
    return torch.randint(2 if dtype == torch.bool else 100, shape).to(dtype)


def embedding(weight, **options):
    return unpad.torch.Embedding.from_pretrained(weight, **options)


class NoMemory(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.new_empty:
            raise torch.OutOfMemoryError("full")
        return function(*arguments, **options or {})


class Operators(GpuCase):
    def test_packing_is_pytorchs(self):
        lengths = torch.tensor([2, 5, 1, 4])
        for dtype, row, batch_first in itertools.product(DTYPES, [(), (3,), (2, 8)], [False, True]):
            with self.subTest(dtype=str(dtype), row=row, batch_first=batch_first):
                x = values((6, 4, *row), dtype).transpose(0, int(batch_first))
                expected = rnn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
                packed = self.ours(
                    unpad.torch.pack_padded_sequence, x.to(DEVICE), lengths.to(DEVICE), batch_first, False
                )
                torch.testing.assert_close(tuple(packed), tuple(expected.to(DEVICE)), rtol=0, atol=0)
                padded, counts = self.ours(unpad.torch.pad_packed_sequence, packed, batch_first, 1, 7)
                expected = rnn.pad_packed_sequence(expected, batch_first, 1, 7)
                torch.testing.assert_close((padded.cpu(), counts), expected, rtol=0, atol=0)

    def test_sorted_and_empty_sequences_survive_the_round_trip(self):
        x = torch.arange(1.0, 7.0, device=DEVICE).view(3, 2)
        assert self.ours(unpad.torch.pack_padded_sequence, x, [3, 1]).sorted_indices is None
        padded, lengths = unpad.torch.pad_packed_sequence(self.ours(unpad.torch.pack_padded_sequence, x, [2, 0]))
        assert (padded.tolist(), lengths.tolist()) == ([[1, 0], [3, 0]], [2, 0])
        with self.assertRaisesRegex(RuntimeError, "must be sorted in decreasing order"):
            unpad.torch.pack_padded_sequence(x, [1, 3])

    def test_empty_sequences_are_packed_with_gradients_whether_opted_in_or_not(self):
        if not ON_GPU:
            # The CPU's engine would take these calls.
            self.patch(_packing, "_ours", lambda x: False)
            self.patch(_operators._packing, "needs_standard_operations", lambda x: True)
        x = torch.arange(1.0, 7.0, device=DEVICE).view(2, 3).requires_grad_()
        packs = [
            lambda: unpad.torch.pack_padded_sequence(x, [1, 0, 2], enforce_sorted=False),
            lambda: unpad.torch.pack_padded_sequence(x, torch.tensor([1, 0, 2], device=DEVICE), enforce_sorted=False),
            lambda: unpad.torch.pack_sequence([x[:1, 0], x[:0, 1], x[:, 2]], enforce_sorted=False),
        ]
        for is_enabled, pack in itertools.product([True, False], packs):
            unpad.torch.set_cuda_enabled(is_enabled)
            with torch.enable_grad():
                packed = self.theirs(pack)
                padded, lengths = unpad.torch.pad_packed_sequence(packed)
                assert torch.autograd.grad(padded.sum(), x)[0].tolist() == [[1, 0, 1], [0, 0, 1]]
            assert (padded.tolist(), lengths.tolist()) == ([[1, 0, 3], [0, 0, 6]], [1, 0, 2])
            assert [each.device.type for each in (*packed, lengths)] == [DEVICE, "cpu", DEVICE, DEVICE, "cpu"]

    def test_reversal(self):
        lengths = torch.tensor([3, 0, 4, 1], dtype=torch.int32)
        for dtype, (seq_axis, batch_axis) in itertools.product(DTYPES, [(0, 1), (2, 0), (-1, 1)]):
            with self.subTest(dtype=str(dtype), seq_axis=seq_axis, batch_axis=batch_axis):
                x = values((4, 4, 4, 4), dtype)
                x = x.conj() if dtype.is_complex else x
                expected = x.clone()
                for sequence, length in zip(expected.movedim((batch_axis, seq_axis), (0, 1)), lengths, strict=True):
                    sequence[:length] = sequence[:length].flip(0)
                found = self.ours(unpad.torch.reverse_sequence, x.to(DEVICE), lengths.to(DEVICE), seq_axis, batch_axis)
                assert torch.equal(found.cpu(), expected)
        with self.assertRaisesRegex((ValueError, RuntimeError), r"seq_lengths\[2\] is 5"):
            unpad.torch.reverse_sequence(x.to(DEVICE), (lengths + 1).to(DEVICE), 0, 1)

    def test_max_norm_rescales_each_row_once(self):
        indices = torch.arange(20_000 if ON_GPU else 400).view(-1, 8) % 5
        for dtype, tolerance in [(torch.float64, 1e-12), (torch.float32, 1e-7), (torch.float16, 1e-3)]:
            weight = torch.randn(7, 512).to(dtype)
            expected_table = weight.to(torch.float64, copy=True)
            expected = torch.nn.functional.embedding(indices, expected_table, max_norm=1.0, norm_type=3.0)
            tables = [weight.to(DEVICE, copy=True) for _ in range(3)] + [weight.to(DEVICE).t().contiguous().t()]
            for table, where in zip(tables, [DEVICE, "cpu", DEVICE, DEVICE], strict=True):
                found = self.ours(embedding(table, max_norm=1.0, norm_type=3.0), indices.to(where))
                assert_near((found, table), (expected, expected_table), tolerance)
                assert torch.equal(table, tables[0])

    def test_a_bad_index_with_max_norm_changes_nothing(self):
        table = torch.full((2, 2), 3.0, device=DEVICE)
        with self.assertRaisesRegex(IndexError, r"input\[1\] is 2"):
            embedding(table, max_norm=1.0)(torch.tensor([0, 2], device=DEVICE))
        assert (table == 3).all()

    def test_autograd_learns_of_the_write_to_the_table(self):
        layer = embedding(torch.full((2, 2), 3.0, device=DEVICE), max_norm=1.0, freeze=False)
        with torch.enable_grad():
            loss = layer.weight.square().sum()
        self.ours(layer, torch.tensor([0], device=DEVICE))
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            loss.backward()

    def test_the_allocators_own_error_reaches_the_caller(self):
        x = torch.zeros(2, 2, device=DEVICE)
        self.ours(unpad.torch.reverse_sequence, x, [1, 2], 0, 1)
        with NoMemory(), self.assertRaisesRegex(torch.OutOfMemoryError, "full"):
            unpad.torch.reverse_sequence(x, [1, 2], 0, 1)
