"""Recurrences that people write as Python loops, in the form that `scan` takes.

Each function returns a Case: `step(state, x) -> (state, y)`, its initial state, its time-major
inputs, and the other tensors that need gradients. The equations are those of the named models, and
the default sizes are typical of their users. `loop` is the meaning of every one of them.
"""

from typing import Any, NamedTuple

import torch
from torch import nn, randn, zeros
from torch.nn import functional as F


class Case(NamedTuple):
    step: Any
    init: Any
    xs: Any
    learned: list[Any]


def loop(step: Any, state: Any, xs: Any) -> Any:
    ys = []
    for x in unstacked(xs):
        state, y = step(state, x)
        ys.append(y)
    return state, stacked(ys)


def unstacked(xs: Any) -> Any:
    if isinstance(xs, dict):
        return [dict(zip(xs, values, strict=True)) for values in unstacked(tuple(xs.values()))]
    return list(zip(*map(unstacked, xs), strict=True)) if isinstance(xs, tuple) else xs.unbind()


def stacked(ys: Any) -> Any:
    if isinstance(ys[0], dict):
        return {key: stacked([y[key] for y in ys]) for key in ys[0]}
    return (
        tuple(map(stacked, zip(*ys, strict=True))) if isinstance(ys[0], tuple) else torch.stack(ys)
    )


def learned(*things: Any) -> list[Any]:
    return [p for t in things for p in (t.parameters() if isinstance(t, nn.Module) else [t])]


def weight(*shape: int, scale: float = 1.0) -> Any:
    return nn.Parameter(randn(shape) * scale)


def stock_cell(T: int = 128, B: int = 8, D: int = 64, H: int = 128) -> Case:
    cell = nn.LSTMCell(D, H)

    def step(state: Any, x: Any) -> Any:
        h, c = cell(x, state)
        return (h, c), h

    return Case(step, (zeros(B, H), zeros(B, H)), randn(T, B, D), learned(cell))


def layer_norm_lstm(T: int = 100, B: int = 16, D: int = 32, H: int = 64) -> Case:
    wx, wh = nn.Linear(D, 4 * H, bias=False), nn.Linear(H, 4 * H, bias=False)
    nx, nh, nc = nn.LayerNorm(4 * H), nn.LayerNorm(4 * H), nn.LayerNorm(H)

    def step(state: Any, x: Any) -> Any:
        h, c = state
        i, f, g, o = (nx(wx(x)) + nh(wh(h))).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * nc(c).tanh()
        return (h, c), h

    return Case(step, (randn(B, H), randn(B, H)), randn(T, B, D), learned(wx, wh, nx, nh, nc))


def dreamer_gru(T: int = 64, B: int = 16, D: int = 256, H: int = 256) -> Case:
    """One product of the joined input and state, so only part of it can leave the loop."""
    gates = nn.Sequential(nn.Linear(D + H, 3 * H, bias=False), nn.LayerNorm(3 * H, eps=1e-3))

    def step(h: Any, x: Any) -> Any:
        r, n, u = gates(torch.cat([x, h], -1)).split([H, H, H], -1)
        z = torch.sigmoid(u - 1)
        h = z * torch.tanh(r.sigmoid() * n) + (1 - z) * h
        return h, h

    return Case(step, zeros(B, H), randn(T, B, D), learned(gates))


def reset_before_gru(T: int = 100, B: int = 8, D: int = 40, H: int = 96) -> Case:
    """Two recurrent products in series, with (in, out) weights that are sliced in the step."""
    w, u, b = weight(D, 3 * H, scale=D**-0.5), weight(H, 3 * H, scale=H**-0.5), weight(3 * H)

    def step(h: Any, x: Any) -> Any:
        pre = torch.addmm(b, x, w)
        z, r = torch.sigmoid(pre[:, : 2 * H] + h @ u[:, : 2 * H]).chunk(2, 1)
        h = torch.lerp(torch.tanh(pre[:, 2 * H :] + (r * h) @ u[:, 2 * H :]), h, z)
        return h, h

    return Case(step, zeros(B, H), randn(T, B, D), [w, u, b])


def entity_aware_lstm(T: int = 365, B: int = 32, D: int = 5, H: int = 64) -> Case:
    """The input gate is one tensor per sequence, and needs a gradient."""
    wx, wh, static = nn.Linear(D, 3 * H), nn.Linear(H, 3 * H, bias=False), randn(B, H)
    static.requires_grad_()

    def step(state: Any, x: Any) -> Any:
        f, o, g = (wx(x) + wh(state["h"])).chunk(3, 1)
        c = f.sigmoid() * state["c"] + static.sigmoid() * g.tanh()
        state = {"h": o.sigmoid() * c.tanh(), "c": c}
        return state, state

    init = {"h": zeros(B, H), "c": zeros(B, H)}
    return Case(step, init, randn(T, B, D), learned(wx, wh, static))


def attentional_gru(T: int = 50, B: int = 128, D: int = 16, H: int = 16) -> Case:
    """A second input at each step, of one number per sequence."""
    wx, wh = nn.Linear(D, 3 * H), nn.Linear(H, 3 * H)

    def step(h: Any, inputs: Any) -> Any:
        x, score = inputs
        (xr, xz, xn), (hr, hz, hn) = wx(x).chunk(3, 1), wh(h).chunk(3, 1)
        z = score.view(-1, 1) * torch.sigmoid(xz + hz)
        h = (1.0 - z) * h + z * torch.tanh(xn + torch.sigmoid(xr + hr) * hn)
        return h, h

    return Case(step, zeros(B, H), (randn(T, B, D), torch.rand(T, B)), learned(wx, wh))


def closed_form_continuous(T: int = 128, B: int = 16, D: int = 16, H: int = 32) -> Case:
    backbone = nn.Sequential(nn.Linear(D + H, 128), nn.SiLU())
    heads = nn.ModuleList(nn.Linear(128, H) for _ in range(4))

    def step(h: Any, inputs: Any) -> Any:
        x, elapsed = inputs
        v = backbone(torch.cat([x, h], 1))
        first, second, a, b = (head(v) for head in heads)
        k = torch.sigmoid(a * elapsed + b)
        h = first.tanh() * (1 - k) + k * second.tanh()
        return h, h

    return Case(step, zeros(B, H), (randn(T, B, D), torch.rand(T, B, 1)), learned(backbone, heads))


def liquid_time_constant(T: int = 48, B: int = 16, D: int = 8, H: int = 16) -> Case:
    """No product: [B, H, H] intermediates, an inner loop, and expressions of the weights alone."""
    drive, leak = nn.Linear(D, H), weight(H)
    w, mu, sigma, reversal = (weight(H, H) for _ in range(4))

    def step(v: Any, x: Any) -> Any:
        for _ in range(6):
            synapses = F.softplus(w) * torch.sigmoid(sigma * (v.unsqueeze(-1) - mu))
            top = 3 * v + drive(x) + (synapses * reversal).sum(dim=1)
            v = top / (3 + F.softplus(leak) + synapses.sum(dim=1) + 1e-8)
        return v, v[:, : H // 2]

    return Case(step, zeros(B, H), randn(T, B, D), learned(drive, leak, w, mu, sigma, reversal))


def scalar_lstm(T: int = 256, B: int = 8, D: int = 64, H: int = 128) -> Case:
    """The sLSTM: four states, exponential gates, and a block-diagonal product by head."""
    heads = 4 if H % 4 == 0 else 1
    wx, r = nn.Linear(D, 4 * H), weight(heads, H // heads, 4, H // heads, scale=H**-0.5)

    def step(state: Any, x: Any) -> Any:
        y, c, n, m = state
        recurrent = torch.einsum("bki,kigo->bgko", y.view(len(y), heads, -1), r)
        i, f, z, o = (wx(x).view(-1, 4, H) + recurrent.reshape(-1, 4, H)).unbind(1)
        decay = m + F.logsigmoid(f)
        m = torch.maximum(i, decay)
        i, f = torch.exp(i - m), torch.exp(decay - m)
        c, n = f * c + i * z.tanh(), f * n + i
        y = o.sigmoid() * c / n
        return (y, c, n, m), y

    return Case(step, tuple(zeros(B, H) for _ in range(4)), randn(T, B, D), learned(wx, r))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Any) -> Any:
        ctx.save_for_backward(u)
        return (u > 0).to(u.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad / (1 + (torch.pi * ctx.saved_tensors[0]) ** 2)


def spiking(T: int = 100, B: int = 16, D: int = 64, H: int = 128) -> Case:
    """A surrogate gradient and a detach. A spike can flip on rounding: compare in float64."""
    wx, wh, beta = nn.Linear(D, H), nn.Linear(H, H), nn.Parameter(torch.full((H,), 0.9))

    def step(state: Any, x: Any) -> Any:
        spikes, u = state
        u = beta.clamp(0, 1) * (u - spikes.detach()) + wx(x) + wh(spikes)
        spikes = Spike.apply(u - 1)
        return (spikes, u), spikes

    return Case(step, (zeros(B, H), zeros(B, H)), randn(T, B, D), learned(wx, wh, beta))


def attention_decoder(T: int = 40, B: int = 16, D: int = 50, H: int = 64) -> Case:
    """Token inputs, a memory per sequence, and an output layer that is not part of the cycle."""
    embed, cell, out = nn.Embedding(D, H), nn.GRUCell(2 * H, H), nn.Linear(2 * H, D)
    memory = randn(B, 30, H).requires_grad_()
    padding = torch.arange(30) >= torch.randint(10, 31, (B, 1))

    def step(h: Any, token: Any) -> Any:
        scores = torch.bmm(memory, h.unsqueeze(2)).squeeze(2) / H**0.5
        attention = scores.masked_fill(padding, float("-inf")).softmax(-1)
        context = torch.bmm(attention.unsqueeze(1), memory).squeeze(1)
        h = cell(torch.cat([embed(token), context], 1), h)
        return h, out(torch.cat([h, context], 1)).log_softmax(-1)

    return Case(step, zeros(B, H), torch.randint(D, (T, B)), learned(embed, cell, out, memory))


def crf_partition(T: int = 100, B: int = 16, D: int = 0, H: int = 17) -> Case:
    transitions = weight(H, H)

    def step(alpha: Any, emission: Any) -> Any:
        alpha = torch.logsumexp(alpha.unsqueeze(2) + transitions, dim=1) + emission
        return alpha, alpha

    return Case(step, zeros(B, H), randn(T, B, H), [transitions])


def advantage(T: int = 512, B: int = 16, D: int = 0, H: int = 0) -> Case:
    """One number per sequence, a boolean input and no weights."""

    def step(total: Any, inputs: Any) -> Any:
        delta, done = inputs
        total = delta + 0.94 * torch.where(done, 0.0, total)
        return total, total

    return Case(step, zeros(B), (randn(T, B), torch.rand(T, B) < 0.02), [])


CASES = [
    stock_cell, layer_norm_lstm, dreamer_gru, reset_before_gru, entity_aware_lstm, attentional_gru,
    closed_form_continuous, liquid_time_constant, scalar_lstm, spiking, attention_decoder,
    crf_partition, advantage,
]  # fmt: skip
