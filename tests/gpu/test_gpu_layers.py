"""Layers on CUDA tensors, against PyTorch in f64 on the CPU."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import torch
import unpad.torch
from gpu_case import DEVICE, ON_GPU, GpuCase, assert_near, needs_gpu
from torch.nn.utils import rnn
from unpad import _native

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def pair(kind, inputs, hidden, dtype=torch.float32, **options):
    """Our layer on the device, and PyTorch's in f64 with the same weights."""
    layer = getattr(torch.nn, kind)(inputs, hidden, **options).to(dtype).eval()
    return unpad.torch.accelerate(copy.deepcopy(layer)).to(DEVICE), layer.double()


def each(function, state):
    return tuple(map(function, state)) if isinstance(state, tuple) else function(state)


def oracle(layer, x, lengths, state=None):
    packed = rnn.pack_padded_sequence(x.cpu().double(), lengths, layer.batch_first, enforce_sorted=False)
    output, state = layer(packed, None if state is None else each(lambda part: part.cpu().double(), state))
    return rnn.pad_packed_sequence(output, layer.batch_first, total_length=x.shape[layer.batch_first])[0], state


class Reads(torch.overrides.TorchFunctionMode):
    """Lists the tensors that are brought to the host."""

    def __init__(self):
        self.tensors = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in ("cpu", "numpy", "tolist", "item"):
            self.tensors.append(arguments[0])
        return function(*arguments, **options or {})


class Layers(GpuCase):
    def test_every_cell_type_and_form(self):
        kinds = [("LSTM", {}), ("LSTM", {"proj_size": 5}), ("GRU", {"bias": False}), ("RNN", {"nonlinearity": "relu"})]
        lengths = torch.tensor([2, 6, 1, 6, 4])
        for index, ((kind, options), (dtype, tolerance)) in enumerate(itertools.product(kinds, TOLERANCES.items())):
            with self.subTest(kind=kind, dtype=str(dtype), **options):
                batch_first = index % 2 == 1
                ours, theirs = pair(
                    kind, 7, 11, dtype, num_layers=2, bidirectional=True, batch_first=batch_first, **options
                )
                x = torch.randn(7, 5, 7).to(DEVICE, dtype).transpose(0, int(batch_first))
                state = each(lambda part, x=x: torch.rand(part.shape).to(x), oracle(theirs, x, lengths)[1])
                expected = oracle(theirs, x, lengths, state)

                found = self.ours(ours, x, state, lengths=lengths.to(DEVICE))
                assert_near(found, expected, tolerance)
                each(lambda part, dtype=dtype: self.assertEqual(part.dtype, dtype), found[1])
                packed = rnn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
                output, last = self.ours(ours, packed, state)
                assert_near(
                    (rnn.pad_packed_sequence(output, batch_first, total_length=7)[0], last), expected, tolerance
                )
                assert_near(self.ours(ours, x), theirs(x.cpu().double()), tolerance)
                assert_near(self.ours(ours, x[0]), theirs(x[0].cpu().double()), tolerance)

    def test_each_geometry_gives_the_same_bits_on_every_run(self):
        shapes = [("LSTM", 64), ("LSTM", 128), ("GRU", 128), ("RNN", 256), ("LSTM", 256), ("GRU", 301)]
        for kind, hidden in shapes + [("LSTM", 1024), ("GRU", 2100)] * ON_GPU:
            with self.subTest(kind=kind, hidden=hidden):
                self.check_repeats(kind, hidden, torch.randint(1, 4, (70 if ON_GPU else 3,)), runs=2)

    @needs_gpu
    def test_long_and_wide_batches(self):
        for kind, hidden, batch, steps in [("LSTM", 256, 9, 400), ("LSTM", 256, 2000, 5), ("GRU", 16, 40_000, 3)]:
            with self.subTest(kind=kind, hidden=hidden, batch=batch):
                self.check_repeats(kind, hidden, torch.randint(1, steps, (batch,)), runs=5)

    def test_the_path_of_each_geometry_is_the_one_that_was_planned(self):
        """If the driver refused a team its launch, no test would reach the barrier between blocks."""
        x = torch.randn(2, 3, 8, device=DEVICE)
        assert self.paths(pair("LSTM", 8, 64, bidirectional=True)[0], x) == {"block": 2}
        assert self.paths(pair("LSTM", 8, 256, bidirectional=True)[0], x) == {"team": 2}
        assert self.paths(pair("LSTM", 8, 11, proj_size=5)[0], x) == {"steps": 1}

    def test_a_refused_launch_warns(self):
        ours, _ = pair("GRU", 7, 11)
        counts = iter([[0, 0, 0, 0], [0, 0, 1, 1]])
        self.patch(_native.Gpu, "paths", lambda gpu: next(counts))
        with self.assertWarnsRegex(UserWarning, "refused a cooperative launch"):
            ours(torch.randn(3, 2, 7, device=DEVICE))

    def test_the_indices_of_a_packed_batch_stay_on_the_device(self):
        ours, theirs = pair("GRU", 7, 11)
        x, lengths, state = torch.randn(3, 4, 7, device=DEVICE), [2, 3, 1, 3], torch.randn(1, 4, 11, device=DEVICE)
        packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        with Reads() as reads:
            _, last = self.ours(ours, packed, state)
        assert all(tensor is packed.batch_sizes for tensor in reads.tensors)
        assert_near(last, oracle(theirs, x, lengths, state)[1])

    def check_repeats(self, kind, hidden, lengths, runs):
        ours, theirs = pair(kind, 8, hidden, bidirectional=True)
        x = torch.randn(int(lengths.max()), len(lengths), 8, device=DEVICE)
        first = self.ours(ours, x, lengths=lengths)
        assert_near(first, oracle(theirs, x, lengths))
        for _ in range(runs - 1):
            torch.testing.assert_close(ours(x, lengths=lengths), first, rtol=0, atol=0)

    def test_an_empty_sequence_keeps_its_state_and_padding_has_no_effect(self):
        ours, theirs = pair("GRU", 7, 11)
        x, state = torch.randn(3, 2, 7, device=DEVICE), torch.randn(1, 2, 11, device=DEVICE)
        x[:, 1] = torch.nan
        output, last = self.ours(ours, x, state, lengths=[3, 0])
        assert_near((output[:, :1], last[:, :1]), oracle(theirs, x[:, :1], [3], state[:, :1]))
        assert not output[:, 1].any()
        assert torch.equal(last[:, 1], state[:, 1])
        packed = unpad.torch.pack_padded_sequence(x, [3, 0], enforce_sorted=False)
        torch.testing.assert_close(self.ours(ours, packed, state)[1], last)
        torch.testing.assert_close(self.ours(unpad.torch.unpack_sequence, packed), [x[:, 0], x[:0, 1]])

    def test_lengths_of_any_integer_type_and_strides(self):
        ours, theirs = pair("GRU", 7, 11)
        x, table = torch.randn(3, 2, 7, device=DEVICE), torch.tensor([[3, 2], [3, 1]])
        for lengths in table[1], table[:, 1], table[0, 1].expand(2), table[1].int():
            assert_near(self.ours(ours, x, lengths=lengths), oracle(theirs, x, lengths.tolist()))

    def test_lengths_as_a_list_of_tensors_on_the_device(self):
        ours, theirs = pair("GRU", 7, 11)
        x, lengths = torch.randn(3, 2, 7, device=DEVICE), list(torch.tensor([3, 1], device=DEVICE))
        assert_near(self.ours(ours, x, lengths=lengths), oracle(theirs, x, [3, 1]))

    def test_an_additive_mask_is_refused_whoever_runs_the_call(self):
        for dtype in torch.float32, torch.float64:
            ours, _ = pair("GRU", 7, 11, dtype)
            mask = torch.tensor([[0, 0], [0, -torch.inf]], device=DEVICE)
            with self.subTest(str(dtype)), self.assertRaisesRegex(ValueError, "mask"):
                ours(torch.ones(2, 2, 7, dtype=dtype, device=DEVICE), mask=mask)

    def test_weights_are_never_stale(self):
        ours, theirs = pair("GRU", 7, 11)
        x = torch.randn(3, 2, 7, device=DEVICE)
        self.ours(ours, x)
        for layer in ours, theirs:
            layer.weight_hh_l0.data.neg_()
            layer.weight_ih_l0.data = layer.weight_ih_l0.data.flip(0).t().contiguous().t()
        assert_near(self.ours(ours, x), theirs(x.cpu().double()))

    def test_bad_arguments_are_refused(self):
        ours, _ = pair("LSTM", 7, 11)
        x, h = torch.randn(3, 2, 7, device=DEVICE), torch.zeros(1, 2, 11, device=DEVICE)
        for message, call in {
            r"lengths\[0\] is 5": lambda: ours(x, lengths=torch.tensor([5, 2], device=DEVICE)),
            r"\[3, 2, 7\]|size": lambda: ours(x[..., :6]),
            "float16|Half": lambda: ours(x.half()),
            r"\[1, 2, 11\]|\(1, 2, 11\)": lambda: ours(x, (h, h[:, :1])),
        }.items():
            with self.subTest(message), self.assertRaisesRegex((ValueError, RuntimeError), message):
                call()

    def test_pytorch_runs_where_we_do_not_serve(self):
        ours, theirs = pair("GRU", 7, 11, num_layers=2, dropout=0.5)
        x, lengths = torch.randn(3, 2, 7, device=DEVICE), [1, 3]
        self.theirs(ours.train(), x)
        ours.dropout = 0.0
        with torch.enable_grad():
            output = self.theirs(ours, x, lengths=lengths)[0]
            output.sum().backward()
        assert ours.weight_hh_l0.grad.any()
        assert_near(self.theirs(ours.double(), x.double(), lengths=lengths), oracle(theirs, x, lengths))
        unpad.torch.set_cuda_enabled(False)
        self.theirs(ours.float(), x)

    def test_autocast_gives_one_type_on_every_path(self):
        ours, theirs = pair("GRU", 7, 11)
        x = torch.randn(3, 2, 7, device=DEVICE)
        expected, masks = theirs(x.cpu().double()), [None, torch.ones(3, 2, dtype=torch.bool)]
        for dtype, records, mask in itertools.product([torch.float16, torch.bfloat16], [False, True], masks):
            with self.subTest(dtype=str(dtype), records=records, masked=mask is not None):
                with torch.autocast(DEVICE, dtype), torch.set_grad_enabled(records):
                    found = ours(x, mask=mask)
                assert [part.dtype for part in found] == [torch.float16] * 2
                assert_near(found, expected, TOLERANCES[dtype])

    def test_threads_share_a_layer(self):
        ours, theirs = pair("GRU", 7, 11)
        ours.requires_grad_(False)
        inputs = torch.randn(8, 3, 2, 7, device=DEVICE)
        with ThreadPoolExecutor(4) as pool:
            answers = self.ours(lambda: list(pool.map(ours, inputs)))
        for x, found in zip(inputs, answers, strict=True):
            assert_near(found, theirs(x.cpu().double()))

    @needs_gpu
    def test_work_is_ordered_on_the_current_stream(self):
        ours, theirs = pair("LSTM", 8, 256)
        source, lengths = torch.randn(6, 3, 8, device=DEVICE), [6, 2, 4]
        x = torch.zeros_like(source)
        ours(x, lengths=lengths)  # compiles, which would outlast the delay
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            assert_near(self.ours(ours, x.copy_(source), lengths=lengths), oracle(theirs, source, lengths))

    @needs_gpu
    def test_each_device_runs_its_own_tensors(self):
        ours, theirs = pair("LSTM", 8, 256)
        x = torch.randn(6, 3, 8)
        for index in reversed(range(torch.cuda.device_count())):
            found = self.ours(ours.to(index), x.to(index))
            assert (found[0].device.index, torch.cuda.current_device()) == (index, 0)
            assert_near(found, theirs(x.double()))
        with self.assertRaisesRegex((ValueError, RuntimeError), "cpu"):
            ours.cpu()(x.to(DEVICE))
