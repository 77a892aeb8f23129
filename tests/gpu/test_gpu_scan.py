"""`scan` on CUDA tensors, against a plain loop in f64 on the CPU."""

import torch
import unpad.torch
from gpu_case import DEVICE, GpuCase, assert_close_in_scale, flat, gradients
from torch.nn import functional as f
from torch.nn.utils import rnn

LENGTHS = torch.tensor([2, 4, 0, 3, 4])
REAL = torch.arange(4)[:, None] < LENGTHS
MASK = REAL.roll(1, 0)


def tensors_in(dtype):
    """The input, two states, a row for each sequence, and four weights."""
    shapes = [(4, 5, 3), (5, 6), (5, 6), (5, 6), (18, 3), (18, 6), (18,), (6, 6)]
    return [(torch.rand(shape) - 0.5).to(dtype) for shape in shapes]


def trained(scan, tensors, scale=0.5, **options):
    """The results of a cell with a layer norm and two dependent products, and every gradient."""
    xs, h, c, given, ih, hh, gain, down = leaves = [tensor.detach().requires_grad_() for tensor in tensors]

    def step(state, x):
        h, c = state
        keep, new, out = f.layer_norm(f.linear(x, ih) + f.linear(h * given, hh), [18], gain).chunk(3, -1)
        c = keep.sigmoid() * c + new.tanh() * scale
        h = (out.sigmoid() * c.tanh()) @ down
        return (h, c), h + c

    results = flat(scan(step, (h, c), xs, **options))
    return results + gradients(results, leaves)


def loop(step, state, xs, real, reverse=False):
    ys = [None] * len(xs)
    for time in reversed(range(len(xs))) if reverse else range(len(xs)):
        is_real = real[time, :, None]
        new, y = step(state, xs[time].where(is_real, 0))
        state = tuple(a.where(is_real, b) for a, b in zip(new, state, strict=True))
        ys[time] = y.where(is_real, 0)
    return state, torch.stack(ys)


def fused(step, state, xs, **options):
    return unpad.torch.scan(step, state, xs, strict=True, **options)


def batch_first(step, state, xs, mask):
    state, ys = fused(step, state, xs.transpose(0, 1), mask=mask.T, batch_first=True)
    return state, ys.transpose(0, 1)


def packed(step, state, xs, lengths):
    state, ys = fused(step, state, rnn.pack_padded_sequence(xs, lengths, enforce_sorted=False))
    return state, rnn.pad_packed_sequence(ys)[0]


class Scan(GpuCase):
    def setUp(self):
        super().setUp()
        torch.set_grad_enabled(True)

    def check(self, scan, dtype, real, tolerance=1e-4, **options):
        tensors = tensors_in(dtype)
        tensors[0][~real] = torch.nan
        shared = {name: options[name] for name in options.keys() & {"reverse", "scale"}}
        expected = trained(loop, [each.double() for each in tensors], real=real, **shared)
        tensors = [each.to(DEVICE) for each in tensors]
        assert self.paths(trained, scan, tensors, **options) == {"steps": 2}
        found = trained(scan, tensors, **options)
        assert {(each.dtype, each.device.type) for each in found} == {(dtype, DEVICE)}
        assert_close_in_scale(found, expected, tolerance)
        assert_close_in_scale(trained(scan, tensors, **options), found, 0)

    def test_every_form_has_the_loops_values_and_gradients(self):
        self.check(fused, torch.float32, REAL, lengths=LENGTHS)
        self.check(fused, torch.float32, MASK, mask=MASK.to(DEVICE), reverse=True)
        self.check(batch_first, torch.float32, MASK, mask=MASK)
        lengths = LENGTHS.clamp(min=1)
        self.check(packed, torch.float32, torch.arange(4)[:, None] < lengths, lengths=lengths)

    def test_sixteen_bits_and_a_number_that_changes(self):
        for dtype, scale in (torch.float16, 0.75), (torch.bfloat16, 0.25):
            with self.subTest(str(dtype)):
                self.check(fused, dtype, REAL, 8 * torch.finfo(dtype).eps, lengths=LENGTHS, scale=scale)

    def test_noise_is_drawn_for_each_token_and_met_again_by_the_gradient(self):
        xs = torch.ones(4, 5, 8, device=DEVICE, requires_grad=True)
        state = torch.zeros(5, 8, device=DEVICE)
        total, ys = self.ours(fused, lambda h, x: (h + (y := f.dropout(x)), y), state, xs, lengths=LENGTHS)
        assert set(ys[REAL].unique().tolist()) == {0, 2} and not torch.equal(ys[0, 1], ys[1, 1])
        assert torch.equal(total, ys.sum(0))
        assert torch.equal(torch.autograd.grad(total.sum(), xs)[0], ys)

    def test_a_draw_that_has_no_fused_form_is_not_taken_for_a_constant(self):
        gamma = torch.distributions.Gamma(torch.ones(8, device=DEVICE), 1.0)
        with self.assertWarnsRegex(UserWarning, "random numbers"):
            _, ys = unpad.torch.scan(lambda _, x: (None, x + gamma.sample()), None, torch.zeros(2, 1, 8, device=DEVICE))
        assert not torch.equal(ys[0], ys[1])

    def test_a_result_that_is_wider_than_the_inputs_keeps_its_range(self):
        xs = torch.full((2, 1, 1), 300.0, dtype=torch.float16, device=DEVICE)
        _, ys = self.ours(fused, lambda _, x: (None, x.float().square()), None, xs)
        assert ys.tolist() == [[[90_000]]] * 2

    def test_float64_runs_as_a_loop_and_says_so(self):
        xs, state = torch.ones(3, 2, 1, dtype=torch.float64, device=DEVICE), torch.zeros(2, 1, device=DEVICE).double()
        with self.assertWarnsRegex(UserWarning, "needs float64"):
            assert self.theirs(unpad.torch.scan, lambda h, x: (h + x, None), state, xs)[0].tolist() == [[3], [3]]
        with self.assertRaisesRegex(ValueError, "needs float64"):
            fused(lambda h, x: (h + x, None), state, xs)
