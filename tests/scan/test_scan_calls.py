"""The forms of `scan`'s arguments, what a step closes over, and the errors."""

import gc
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import unpad.torch
from oracle import F64, assert_same, check, gradients, loop, normal, real_steps
from torch import nn
from torch.nn import functional as f
from unpad.torch import scan
from unpad.torch._scan import programs

LENGTHS = [2, 5, 0, 4, 5]


@pytest.fixture(params=["fused", "loop"])
def cell(request, monkeypatch):
    """A step with its state, input and weights, on each of the two routes."""
    if request.param == "loop":
        monkeypatch.delitem(unpad.torch._scan.runners.RUNNERS, "cpu")
    weight, given = normal(6, 9, scale=0.4), normal(5, 6)

    def step(h, x):
        h = f.linear(torch.cat([h, x / x.norm(dim=1, keepdim=True) * x.log().sin()], 1), weight).tanh() * given
        return h, h[:, :4].exp()

    return step, normal(5, 6), normal(5, 5, 3).detach().abs().requires_grad_(), [weight, given]


def assert_same_with_gradients(found, expected, leaves):
    assert_same(found, expected)
    assert_same(gradients(found, leaves), gradients(expected, leaves))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("form", ["nothing", "list", "array", "tensor", "mask"])
def test_padding_may_be_anywhere_and_anything(cell, form, batch_first, reverse):
    step, h, x, weights = cell
    real = {"nothing": real_steps([5] * 5, 5), "mask": torch.rand(5, 5) < 0.6}.get(form, real_steps(LENGTHS, 5))
    turned = (lambda tensor: tensor.transpose(0, 1)) if batch_first else (lambda tensor: tensor)
    lengths = {"list": LENGTHS, "array": np.array(LENGTHS, np.int16), "tensor": torch.tensor(LENGTHS)}.get(form)
    mask, poisoned = turned(real) if form == "mask" else None, x.masked_fill(~real[..., None], torch.nan)
    state, y = scan(
        step, h, turned(poisoned), lengths, mask=mask, reverse=reverse, batch_first=batch_first, strict=True
    )
    assert y.is_contiguous()
    assert_same_with_gradients((state, turned(y)), loop(step, h, x, real, reverse), [h, x, *weights])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [LENGTHS, [5, 5, 3, 1, 1]])
def test_a_packed_batch_gives_packed_outputs(cell, lengths, reverse):
    step, h, x, weights = cell
    packed = unpad.torch.pack_padded_sequence(x, lengths, enforce_sorted=lengths != LENGTHS)
    state, y = scan(lambda h, x: step(h, x["a"] + x["b"]), h, {"a": packed, "b": packed}, reverse=reverse, strict=True)
    expected = loop(step, h, x + x, real_steps(lengths, 5), reverse)
    assert_same_with_gradients((state, unpad.torch.pad_packed_sequence(y)[0]), expected, [h, x, *weights])


@pytest.mark.parametrize(("steps", "lengths"), [(0, [0, 0]), (3, [0, 0]), (3, []), (0, [])])
def test_a_batch_may_be_empty(steps, lengths):
    h, x = normal(len(lengths), 4), normal(steps, len(lengths), 4)
    state, y = scan(lambda h, x: (h * x, (h + x)[:, :3]), h, x, lengths, strict=True)
    assert torch.equal(state, h) and torch.equal(y, torch.zeros(steps, len(lengths), 3, dtype=F64))
    assert torch.equal(torch.autograd.grad(state.sum(), h)[0], torch.ones_like(h))


def test_states_inputs_and_outputs_may_be_nested_and_of_any_shape():
    Memory = namedtuple("Memory", "matrix scalar")

    def step(state, x):
        (matrix, scalar), (key, gate) = state["memory"], x[0]
        matrix = matrix * gate[:, None, None].sigmoid() + key[:, :, None] * x[1]["value"][:, None]
        new = {"unused": None, "old": [scalar], "memory": Memory(matrix, scalar + gate)}
        return new, ({"read": (matrix * key[..., None]).sum(1)}, [matrix, gate, None, state["old"][0]])

    init = {"memory": Memory(normal(5, 2, 3), normal(5)), "old": [normal(5)], "unused": None}
    xs = [(normal(5, 5, 2), normal(5, 5)), {"value": normal(5, 5, 3)}]
    state, y = scan(step, init, xs, LENGTHS, strict=True)
    assert type(state["memory"]) is Memory and y[1][0].shape == (5, 5, 2, 3) and y[1][2] is None
    expected = loop(
        lambda *a: (lambda s, y: ({key: s[key] for key in init}, y))(*step(*a)), init, xs, real_steps(LENGTHS, 5)
    )
    assert_same_with_gradients((state, y), expected, [*init["memory"], *init["old"], *xs[0], xs[1]["value"]])


def test_a_step_may_lack_a_state_an_input_or_an_output():
    w, h, x = normal(4, 4), normal(5, 4), normal(5, 5, 4)
    check(lambda _, x: (None, x @ w), None, x, LENGTHS, [w])
    check(lambda h, x: ((h @ w + x).tanh(), None), h, x, LENGTHS, [w])
    check(lambda h, x: (h, (x, w[0].expand(5, 4))), h, x, LENGTHS, [w])

    def feedback(h, _):
        return (h @ w).tanh(), h

    for xs in (None, torch.empty(5, 5, 0)):
        expected = loop(feedback, h, None, real_steps(LENGTHS, 5))
        assert_same_with_gradients(scan(feedback, h, xs, LENGTHS, strict=True), expected, [h, w])


def test_booleans_and_integers_keep_their_types_and_values():
    table = nn.Embedding(7, 3, padding_idx=1).double()

    def step(state, x):
        (h, count, has_fired), (word, resets) = state, x
        h = torch.where(resets[:, None], 0, h) + table(word) * (count > 2**40)[:, None]
        return (h, count + word, has_fired | (h[:, 0] > 0.5)), (h, count, h > 0)

    init = normal(5, 3), torch.full([5], 2**40 - 3), torch.zeros(5, dtype=torch.bool)
    words, resets = torch.randint(7, (5, 5)), torch.rand(5, 5) < 0.3
    check(step, init, (words, resets), LENGTHS, [table.weight])
    padded = words.masked_fill(~real_steps(LENGTHS, 5), -100)
    assert_same(scan(step, init, (padded, resets), LENGTHS, strict=True), scan(step, init, (words, resets), LENGTHS))


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_modules_may_be_called(accelerated, bias):
    cells = [nn.LSTMCell(3, 8, bias), nn.GRUCell(8, 6, bias), nn.RNNCell(6, 4, bias), nn.RNNCell(4, 4, bias, "relu")]
    linear = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4, bias))
    rest = nn.Sequential(linear, nn.LayerNorm(4), nn.GELU(), nn.RMSNorm(4), nn.GroupNorm(2, 4), nn.Dropout(0.5))
    model = nn.ModuleList([*cells, rest]).double().eval()
    if accelerated:
        unpad.torch.accelerate(model)

    def step(state, x):
        first = model[0](x, state[0])
        second = model[1](first[0], state[1])
        third = model[2](second, state[2])
        return (first, second, third), rest(model[3](third) + third)

    init = (normal(5, 8), normal(5, 8)), normal(5, 6), normal(5, 4)
    check(step, init, normal(5, 5, 3), LENGTHS, model.parameters(), tolerance=1e-8)


def test_nothing_is_stale_and_changing_numbers_are_not_compiled_again(monkeypatch):
    made, compile_program = [], programs._compile
    monkeypatch.setattr(programs, "_compile", lambda *given: made.append(1) or compile_program(*given))
    programs._place.cache_clear()
    w, h, x = normal(4, 4), normal(5, 4), normal(5, 5, 4)
    for call in range(6):
        w.data.mul_(1.1)
        function, rate = (torch.tanh, torch.sin)[call % 2], 0.1 * call

        def step(h, x, function=function, rate=rate):
            return function(h @ w * rate + x.masked_fill(x > rate, 0)), h / 3

        check(step, h, x, LENGTHS, [w])
    # For each function: with constants, and then with variables.
    assert len(made) == 4


def test_the_cache_is_bounded_and_keeps_no_tensor():
    gc.disable()
    try:
        for width in range(1, programs.MOST_PROGRAMS + 10):
            w = normal(width)
            scan(lambda h, x, w=w: (h * w.exp() + x, h), normal(2, width), normal(1, 2, width), strict=True)
        alive = weakref.ref(w)
        del w
        assert alive() is None
    finally:
        gc.enable()
    assert programs._place.cache_info().currsize == programs.MOST_PROGRAMS


def test_what_no_gradient_reaches_gets_none():
    used, compared, unused, x = normal(4), normal(4), normal(4, 4), normal(3, 2, 4)

    def step(h, x):
        h @ unused
        return h * used + (x > compared), h

    scan(step, normal(2, 4), x, strict=True)[1].sum().backward()
    assert used.grad is not None and compared.grad is None and unused.grad is None and x.grad is None


def test_a_result_that_is_not_used_sends_no_gradient():
    w, gain, h, x = normal(4, 4), normal(4), normal(5, 4), normal(5, 5, 4)

    def step(state, x):
        h = (state[0] @ w + x).relu()
        return (h, state[1] + h.log() * gain), (h, (h * h).sqrt() * gain, h.detach())

    init = h, torch.zeros_like(h)
    _, (y, _, logged) = scan(step, init, x, LENGTHS, strict=True)
    expected = loop(step, init, x, real_steps(LENGTHS, 5))[1][0]
    assert_same(gradients(y, [w, h, x]), gradients(expected, [w, h, x]))
    y.sum().backward()
    assert gain.grad is None and not logged.requires_grad


def test_what_only_rounding_reaches_gets_zeros():
    w, x = normal(4), normal(3, 2, 4)
    _, y = scan(lambda _, x: (None, x.sign() + (x * w).round()), None, x, strict=True)
    assert_same(torch.autograd.grad(y.sum(), [w, x]), [torch.zeros_like(w), torch.zeros_like(x)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_number_is_compared_in_the_type_of_the_tensor(dtype):
    def step(count, x):
        return count + 1, (x == 0.1, x > 0.3, x <= 0.7, x < 0.9)

    x = torch.tensor([0.1, 0.3, 0.7, 0.9], dtype=dtype).expand(3, 2, 4)
    check(step, torch.zeros(2, dtype=torch.long), x, [3, 2])


def test_integers_are_divided_as_pytorch_does():
    periods = torch.tensor([1, 2, -3, 7])

    def step(time, x):
        at = time[:, None] * x
        return time + 1, (at % periods, at // periods, at.fmod(periods), at.div(3, rounding_mode="trunc"), time % 2)

    check(step, torch.tensor([-4, 2**40]), torch.randint(-9, 9, (8, 2, 4)), [8, 5], tolerance=0)


def test_each_field_of_an_input_may_have_an_embedding():
    words, tags = nn.Embedding(9, 4).double(), nn.Embedding(3, 4).double()
    x = torch.cat([torch.randint(9, (5, 3, 1)), torch.randint(3, (5, 3, 2))], 2)

    def step(h, x):
        return (h * words(x[:, 0]) + tags(x[:, 1:]).sum(1)).tanh(), h

    check(step, normal(3, 4), x, [5, 0, 2], [words.weight, tags.weight])


def test_large_integers_are_exact():
    x = normal(5, 5, 3).float()
    check(lambda _, x: (None, torch.where(x > 0, 2**24 + 1, 0)), None, x, LENGTHS)


def test_results_may_be_changed_in_place_but_not_what_backward_reads():
    w, h, x = normal(4, 4), normal(5, 4), normal(5, 5, 4)

    def step(h, x):
        return (h @ w + x).tanh(), h

    lengths = torch.tensor(LENGTHS)
    found, expected = scan(step, h, x, lengths, strict=True), loop(step, h, x, real_steps(LENGTHS, 5))
    lengths.fill_(1)
    found, expected = [part.mul_(2) for part in found], [part * 2 for part in expected]
    assert_same(gradients(found, [w, h, x], create_graph=True), gradients(expected, [w, h, x]))
    assert_same(gradients(found, [w, h, x]), gradients(expected, [w, h, x]))
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="inplace operation"):
        gradients(found, [x])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
def test_narrower_floats_come_back_as_they_came(dtype, tolerance):
    cell, h, x = nn.GRUCell(3, 20).to(dtype), torch.randn(5, 20).to(dtype), torch.randn(5, 5, 3).to(dtype)
    check(
        lambda h, x: (cell(x, h), h.float().square().to(dtype)), h, x, LENGTHS, cell.parameters(), tolerance=tolerance
    )


def test_a_sequence_has_the_same_bits_in_any_batch_and_on_any_threads():
    wx, wh, norm = nn.Linear(24, 200), nn.Linear(100, 200), nn.LayerNorm(200)
    h, x, given, lengths = (
        torch.randn(40, 100),
        torch.randn(30, 40, 24),
        torch.randn(40, 200),
        torch.randint(1, 31, [40]),
    )

    def run(rows, threads):
        def step(h, x):
            z, a = norm(wx(x) + given[rows] + wh(h) + norm.bias[None]).chunk(2, -1)
            return torch.lerp(a.softmax(1), h, z.sigmoid()), h.sum(1)

        torch.set_num_threads(threads)
        return scan(step, h[rows], x[:, rows], lengths[rows], strict=True)

    before = torch.get_num_threads()
    try:
        state, y = run(slice(None), 1)
        for rows, threads in [(slice(None), 3), (slice(7, 8), 1), (slice(7, 8), 2), (slice(5, 14), 2)]:
            own_state, own_y = run(rows, threads)
            assert torch.equal(own_state, state[rows]) and torch.equal(own_y, y[:, rows])
    finally:
        torch.set_num_threads(before)


def test_threads_may_scan_at_once():
    cell, h, x = unpad.torch.GRUCell(3, 4).double(), normal(5, 4), normal(5, 5, 3)

    def run(scale):
        check(lambda h, x: (cell(x * scale, h), h), h, x, LENGTHS, cell.parameters())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(2, 18)))


H, X = torch.zeros(2, 4), torch.zeros(3, 2, 4)
PACKED = unpad.torch.pack_padded_sequence(X, [3, 1])


def plain(h, x):
    return h, h


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (
            (lambda s, x: ((s[0], s[1][:, :3]), x), (H, H), X),
            {},
            ValueError,
            r"shape of state\[1\], from \[2, 4\] to \[2, 3",
        ),
        ((lambda s, x: ({"c": s["h"]}, x), {"h": H}, X), {}, ValueError, r"from state\['h'\] to state\['c'\]"),
        ((lambda h, x: h + x, H, X), {}, TypeError, "returns a tensor, but must return a pair"),
        ((lambda h, x: (h, 1.5), H, X), {}, TypeError, "y is of type float"),
        ((lambda h, x: (h @ torch.ones(5, 4), h), H, X), {}, RuntimeError, "cannot be multiplied"),
        ((lambda h, x: (h @ torch.ones(4, 4).double(), h), H, X), {}, RuntimeError, "dtype"),
        ((lambda h, x: (h, h.sum()), H, X, [3, 1]), {}, ValueError, "a row for each of the 2 sequences"),
        ((plain, H, X, [3, 4]), {}, ValueError, r"lengths\[1\]"),
        ((plain, H, X, [-1, 2]), {}, ValueError, r"lengths\[0\]"),
        ((plain, H, X, [3]), {}, ValueError, "lengths"),
        ((plain, H, X), {"mask": torch.ones(2, 3, dtype=torch.bool)}, ValueError, "mask"),
        ((plain, H, X, [3, 1]), {"mask": torch.ones(3, 2, dtype=torch.bool)}, ValueError, "both lengths and a mask"),
        ((plain, H, PACKED, [3, 1]), {}, ValueError, "neither lengths nor a mask"),
        ((plain, H, [PACKED, X]), {}, ValueError, r"xs\[1\] is not packed as"),
        ((plain, H, {"a": X, "b": X[:2]}), {}, ValueError, r"xs\['b'\] has shape \[2, 2, 4\]"),
        ((plain, H, torch.zeros(3)), {}, ValueError, "a time axis and a batch axis"),
        ((plain, H, None), {}, ValueError, "how many steps"),
        ((plain, H, X.numpy()), {}, TypeError, "xs is of type ndarray"),
        ((plain, H[0], X), {}, ValueError, r"initial state has shape \[4\]"),
        ((plain, (H, 0), X), {}, TypeError, r"state\[1\] is of type int"),
        ((H, H, X), {}, TypeError, "step is of type Tensor"),
    ],
)
def test_an_error_names_its_cause(arguments, options, error, message, strict):
    with pytest.raises(error, match=message):
        scan(*arguments, **options, strict=strict)
