"""What a step may do, as functions of two `[batch, 12]` values and of closed-over tensors `w`."""

from types import SimpleNamespace

import torch
from oracle import normal
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as f

WIDTH = 12


def closed_over(batch):
    n = WIDTH
    shapes = {"m": (n, n), "wide": (n, 2 * n), "v": (n,), "u": (n,), "row": (1, n), "s": (), "one": (1,)}
    shapes |= {"given": (batch, n), "each": (batch, 1), "blocks": (3, 4, 4), "small": (4, 4), "heads": (3, 1, 4)}
    return SimpleNamespace(**{name: normal(*shape, scale=0.4) for name, shape in shapes.items()})


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        if x.requires_grad:
            ctx.save_for_backward(x)
        ctx.slope = slope
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.slope * ctx.saved_tensors[0].abs()) ** 2, None


class Window(torch.autograd.Function):
    """As tutorials write it."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        out = torch.zeros_like(x)
        out[x > 0] = 1.0
        return out

    @staticmethod
    def backward(ctx, gradient):
        result = gradient.clone()
        result[ctx.saved_tensors[0].abs() > 0.5] = 0
        return result


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.clamp(-0.5, 0.5)


class Squash(torch.autograd.Function):
    """It saves its output, and broadcasts one input."""

    @staticmethod
    def forward(ctx, x, shift):
        y = (x + shift).tanh()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (2 - ctx.saved_tensors[0] ** 2), gradient * 3 if ctx.needs_input_grad[1] else None


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        sign = a.sign()
        ctx.mark_non_differentiable(sign)
        return a * b, sign, a - b

    @staticmethod
    def backward(ctx, first, _, second):
        a, b = ctx.saved_tensors
        return (first * b + second).tanh(), first * a


class Threshold(torch.autograd.Function):
    """It sums the gradients of its closed-over inputs itself."""

    @staticmethod
    def forward(ctx, x, level, gain):
        ctx.save_for_backward(x, level, gain)
        return (x > level).to(x.dtype) * gain

    @staticmethod
    def backward(ctx, gradient):
        x, level, gain = ctx.saved_tensors
        slope = gradient * gain / (1 + (x - level) ** 2)
        return slope, -slope.sum(0), (gradient * x).sum() * 0.5


class Steep(torch.autograd.Function):
    """Only its `backward` reads its second input."""

    @staticmethod
    def forward(ctx, x, steepness):
        ctx.save_for_backward(x, steepness)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        x, steepness = ctx.saved_tensors
        return gradient * (x * (2 * steepness)).sigmoid() * steepness, None


class Once(Window):
    backward = staticmethod(once_differentiable(Window.backward))


def positive(a):
    return a * a + 0.5


def groups(a):
    return a.reshape(len(a), 3, 4)


def flat(a):
    return a.reshape(-1, WIDTH)


def without_gradients(a, b, w):
    with torch.no_grad():
        scale = (a * w.v).abs().amax(-1, keepdim=True) + 1
    return b / scale


def written_through_views(a, b, w):
    gates = a + b
    first = gates[:, :4]
    gates[:, 2:6].add_(w.v[:4])
    gates.view(-1, 3, 4)[:, :, 0] += 1
    gates[:, 8:] = b[:, :4]
    first *= 2
    return gates + first.sum(1, keepdim=True)


def filled(a, b, w):
    out = torch.zeros(len(a), WIDTH, dtype=a.dtype)
    out[:, :5] = a[:, 7:]
    out[:, 3:] += b[:, :9]
    return out.tanh()


def accumulated(a, b, w):
    total = a.new_zeros(a.shape)
    for part in (a, b, w.v):
        total += part
    return total


def copied_then_written(a, b, w):
    c = a * 2
    d = c.clone()
    d.mul_(0.5).sub_(b, alpha=2).clamp_(-1, 1)
    return c + f.relu(d + b, inplace=True) + groups(a + b).add_(1).flatten(1)


SMOOTH = {
    "add": lambda a, b, w: torch.add(a, b, alpha=0.3) + 1 + w.v + w.row + w.s + w.one + w.given + w.each,
    "sub": lambda a, b, w: (1 - a) - (w.v - b) - torch.rsub(a, b, alpha=2) + a.sub(w.given, alpha=-2),
    "mul": lambda a, b, w: 2 * a * b * w.given * w.each + w.s * a[:, :1] * w.u,
    "div": lambda a, b, w: a / positive(b) + 2 / positive(a) + w.v / positive(b) / 3 + positive(a).reciprocal(),
    "powers": lambda a, b, w: (
        sum(positive(a) ** p for p in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)) / 9 + b**4 + b.square()
    ),
    "exponents": lambda a, b, w: 2**a + positive(a) ** b.tanh() + torch.pow(positive(w.v), b) + positive(a) ** w.s,
    "roots": lambda a, b, w: positive(a).sqrt() - torch.rsqrt(positive(b)),
    "exp": lambda a, b, w: a.exp() + b.expm1() + a.exp2() + torch.logaddexp(a, b),
    "log": lambda a, b, w: positive(a).log() + positive(b).log1p() + positive(a).log2() + positive(b).log10(),
    "trigonometry": lambda a, b, w: a.sin() + b.cos() + a.tanh().tan() + a.sinh() - b.cosh() + (a.tanh() / 2).atanh(),
    "addcmul": lambda a, b, w: torch.addcmul(w.v, a, b, value=0.5) + a.addcdiv(w.u, positive(b)),
    "lerp": lambda a, b, w: torch.lerp(a, b, a.sigmoid()) + a.lerp(b, 0.3) + torch.lerp(w.v, w.u, b),
    "gates": lambda a, b, w: torch.sigmoid(a) * f.tanh(b) + f.logsigmoid(a) + a.erf() + torch.logit(b.sigmoid()),
    "gelu": lambda a, b, w: f.gelu(a) + f.gelu(b, approximate="tanh") + f.silu(a) + f.mish(b) + f.tanhshrink(a),
    "softplus": lambda a, b, w: f.softplus(a) + f.softplus(b, 2, 1) + nn.Softplus(0.5)(a) + f.softsign(b),
    "glu": lambda a, b, w: f.glu(torch.cat([a, b], 1)),
    "linear": lambda a, b, w: f.linear(a, w.m, w.v) + f.linear(torch.cat([a, b], -1), w.wide) + f.linear(b, w.m.t()),
    "matmul": lambda a, b, w: a @ w.m + b.mm(w.m.T) + (w.m @ a.t()).t() + (a @ w.v)[:, None] + (a @ w.wide)[:, ::2],
    "addmm": lambda a, b, w: torch.addmm(w.v, a, w.m) + b.addmm(a, w.m.t(), beta=0.5, alpha=2),
    "dependent": lambda a, b, w: f.linear(f.linear(a, w.m).tanh() * b, w.m * w.v, b),
    "shared blocks": lambda a, b, w: flat(groups(a) @ w.small + (w.small[:3, :3] @ groups(b))),
    "bmm": lambda a, b, w: flat(torch.baddbmm(w.heads, groups(a).transpose(0, 1), w.blocks).transpose(0, 1)),
    "matmul of blocks": lambda a, b, w: flat(groups(a).unsqueeze(2) @ w.blocks) + flat(w.blocks @ groups(b)[..., None]),
    "einsum": lambda a, b, w: flat(
        torch.einsum("bhi,hio->bho", groups(a), w.blocks) + torch.einsum("hoi,...hi->...ho", w.blocks, groups(b))
    ),
    "einsum of rows": lambda a, b, w: torch.einsum("bi,bi->b", a, b)[:, None] + torch.einsum("bi,ji", a, w.m),
    "outer": lambda a, b, w: flat(torch.einsum("bi,bj->bij", a[:, :3], b[:, :4]) + a[:, :3, None] * b[:, None, :4]),
    "folded": lambda a, b, w: flat(f.linear(a.reshape(-1, 4), w.small).softmax(1) * w.given.view(-1, 4)),
    "chunk": lambda a, b, w: torch.cat(a.chunk(5, 1)[::-1], 1) + torch.cat(b.split([2, 7, 3], dim=-1)[::-1], dim=1),
    "slices": lambda a, b, w: torch.cat([a[:, 1::2], b[..., -5:], a[:, 3, None], a[:, :0]], 1) + b.narrow(1, 2, 1),
    "lists": lambda a, b, w: a[:, [3, 3, 0] * 4] + b.index_select(1, torch.arange(WIDTH).flip(0)),
    "stack": lambda a, b, w: torch.stack([a, b, w.given]).sum(0) + torch.stack([a[:, :6], b[:, 6:]], -1).flatten(1),
    "unbind": lambda a, b, w: torch.cat(groups(a).unbind(2), 1) + groups(b).permute(0, 2, 1).contiguous().view_as(b),
    "cat": lambda a, b, w: flat(torch.cat([groups(a)[..., :1], groups(w.given)[..., :2], groups(b)[..., 3:]], 2)),
    "repeat": lambda a, b, w: a[:, :4].repeat(1, 3) + b[:, :4].repeat_interleave(3, 1) + a[:, :2].tile(6),
    "expand": lambda a, b, w: a[:, :1].expand_as(b) + flat(b[:, None, :4].expand(-1, 3, -1)) + w.row.expand_as(a),
    "flip": lambda a, b, w: a.flip(1) + b.roll(5, -1) + f.pad(a[:, 3:], (1, 2), value=0.5),
    "sum": lambda a, b, w: a.sum(1, keepdim=True) + b.mean(-1)[:, None] + groups(a).sum(1).repeat(1, 3),
    "groups": lambda a, b, w: flat(groups(a) - groups(b).mean(2, True) + groups(b).sum((1, 2), keepdim=True)),
    "softmax": lambda a, b, w: a.softmax(1) + f.log_softmax(b, dim=-1) + flat(f.softmin(groups(a), 1)),
    "logsumexp": lambda a, b, w: a - b.logsumexp(1, True),
    "cumsum": lambda a, b, w: a.cumsum(1) / 4 + flat(groups(b).cumsum(2) + groups(a).cumsum(1)),
    "layer norm": lambda a, b, w: f.layer_norm(a, (WIDTH,), w.v, w.u) + flat(f.layer_norm(groups(b), [4], eps=0.1)),
    "rms norm": lambda a, b, w: f.rms_norm(a + w.u, (WIDTH,), w.v) + flat(f.rms_norm(groups(b), (3, 4), eps=0.1)),
    "group norm": lambda a, b, w: f.group_norm(a, 3, w.v, w.u) + flat(f.group_norm(groups(b), 1, w.v[:3])),
    "batch norm": lambda a, b, w: f.batch_norm(a, w.v.detach(), positive(w.u.detach()), w.v, w.u),
    "variance": lambda a, b, w: a.var(1, keepdim=True) + (b + w.v).std(-1, unbiased=False, keepdim=True) * a,
    "norms": lambda a, b, w: f.normalize(a + w.v) + b.norm(dim=1, keepdim=True) + torch.linalg.norm(a, 3, 1, True),
    "moments": lambda a, b, w: sum(torch.var_mean(a, 1, keepdim=True)) * b + sum(torch.std_mean(a + w.v, -1))[:, None],
    "instance norm": lambda a, b, w: flat(f.instance_norm(groups(a), weight=w.v[:3], eps=0.1)),
    "dots": lambda a, b, w: (
        torch.tensordot(a, w.m, 1)
        + torch.tensordot(groups(b), w.m.view(4, WIDTH, 3), ([1, 2], [2, 0]))
        + (f.cosine_similarity(a + w.u, b + w.v) + torch.linalg.vecdot(a, w.given))[:, None]
    ),
    "idle": lambda a, b, w: torch.as_tensor(a) * f.alpha_dropout(b) + f.dropout(a, training=False),
    "detach": lambda a, b, w: a * b.detach() + w.v.detach() * a.data,
    "no_grad": without_gradients,
    "views": written_through_views,
    "filled": filled,
    "accumulated": accumulated,
    "constants": lambda a, b, w: (
        a * torch.ones_like(b, requires_grad=False) + torch.full_like(a, 2) + b.new_ones(WIDTH) + torch.tensor(3)
    ),
    "saved output": lambda a, b, w: Squash.apply(Squash.apply(a, w.v), b[:, :1]) + Squash.apply(b, w.u * 2),
    "several outputs": lambda a, b, w: sum(Pair.apply(a, b)[::2]) + Pair.apply(b, a * 2)[0],
    "read by backward alone": lambda a, b, w: Steep.apply(a, w.s) + Steep.apply(a * 2, w.row) * Steep.apply(a, b),
    "NumPy's names": lambda a, b, w: torch.stack([a, b], axis=1).cumsum(axis=2).mean(axis=1) / b.var(1, keepdims=True),
    "three factors": lambda a, b, w: torch.einsum("ij,bi,jo->bo", w.wide, a, w.wide.T) / 4,
    "cropped": lambda a, b, w: f.pad(a, (2, -2)) + f.pad(b, (-1, 1)) * (torch.numel(a) // len(a)),
    "new": lambda a, b, w: a * a.new([2.0]) + a.data.new(len(a), WIDTH).fill_(3) + b.new(b.size()).zero_(),
}

CORNERED = {
    "relu": lambda a, b, w: (
        a.relu() + f.rrelu(b) + f.relu6(b * 4) + f.leaky_relu(a, 0.2) + f.prelu(b, w.v) + f.prelu(a, w.one)
    ),
    "elu": lambda a, b, w: f.elu(a) + f.elu(b, 0.5) + f.celu(a, 2.0) + f.selu(b),
    "hard": lambda a, b, w: f.hardtanh(a) + f.hardswish(b * 2) + nn.Hardtanh(0, 0.5)(b),
    "shrink": lambda a, b, w: f.hardshrink(a) + f.softshrink(b) + f.threshold(a, 0.5, -2),
    "abs": lambda a, b, w: a.abs() + abs(b) * a.sign() + a.norm(1, 1, True) + b.norm(float("inf"), 1, True),
    "clamp": lambda a, b, w: a.clamp(-0.5, 1) + b.clamp(min=0) + a.clamp_max(0.5) + torch.clip(b, max=1),
    "clamp by tensors": lambda a, b, w: a.clamp(min=b) + b.clamp(max=a) + a.clamp(-b.abs() - 0.5, b.abs()),
    "maximum": lambda a, b, w: torch.maximum(a, b) + 2 * torch.min(a, b) + a.max(w.v),
    "amax": lambda a, b, w: a.amax(1, True) + flat(groups(b).amin(1, True) * groups(a)),
    "max": lambda a, b, w: a.max(1, True).values * b + flat(groups(b).min(dim=2)[0][..., None] * groups(a)),
    "argmax": lambda a, b, w: a.argmax(1, True) * b + b.min(1, True).indices,
    "where": lambda a, b, w: torch.where(a > b, a, w.v) + b.where(a <= 0, 0.5) + torch.where(w.given > 0, a, b),
    "comparisons": lambda a, b, w: a * (a >= b) + (a < 0.5).to(a.dtype) + (a == b) * b - (a != 1).type_as(b),
    "logic": lambda a, b, w: a * ((a > 0) & ~(b > 0) | (a < -1) ^ (b > 1)) + b * (a > 1).any(1, keepdim=True),
    "masked_fill": lambda a, b, w: a.masked_fill(b > 0, -1) + b.masked_fill(w.v > 0, 0) * a.isfinite(),
    "rounding": lambda a, b, w: (a * 3).floor() + b.ceil() + a.round() + (b * 3).trunc() + a.frac(),
    "in place": copied_then_written,
    "surrogate": lambda a, b, w: Spike.apply(a - w.v, 5) * b + Window.apply(b),
    "reversal": lambda a, b, w: Reversal.apply(a * b) + Reversal.apply(a),
    "once differentiable": lambda a, b, w: Once.apply(a) * b,
    "quantised weights": lambda a, b, w: a @ Window.apply(w.m) / 4 + b * Spike.apply(w.v * 2, 5) + Once.apply(w.given),
    "types by name": lambda a, b, w: (a > 0).type(b.type()) * b + (b > 0).type(torch.FloatTensor),
    "summed gradients": lambda a, b, w: Threshold.apply(a, w.v, w.s),
}

OPERATIONS = SMOOTH | CORNERED
