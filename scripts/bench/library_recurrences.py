"""Recurrences of the kinds that libraries have, in the form of those in recurrences.py.

A model that samples takes its noise from `xs`, so that results can be compared exactly. With
`natural=True` it draws the noise itself, and only its distribution can be compared.
"""

import math
from typing import Any

import torch
from torch import distributions, nn, rand, randn, zeros
from torch.nn import functional as F

from .recurrences import Case, learned, weight


def complex_normal(*shape: int, scale: float = 1.0) -> Any:
    return torch.complex(randn(shape), randn(shape)) * (scale / 2**0.5)


def conv_lstm(T: int = 10, B: int = 4, D: int = 1, H: int = 32, side: int = 16) -> Case:
    """Nowcasting: one 3x3 convolution of the joined frame and state."""
    gates = nn.Conv2d(D + H, 4 * H, 3, padding=1)

    def step(state: Any, frame: Any) -> Any:
        h, c = state
        i, f, o, g = gates(torch.cat([frame, h], 1)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    init = zeros(B, H, side, side), zeros(B, H, side, side)
    return Case(step, init, randn(T, B, D, side, side), learned(gates))


def location_attention(
    T: int = 40, B: int = 8, D: int = 64, H: int = 256, source: int = 80
) -> Case:
    """Tacotron 2 and speech recognisers: a 1-D convolution of where the attention has been."""
    cell, where = nn.GRUCell(D + H, H), nn.Conv1d(2, 32, 31, padding=15, bias=False)
    query, place, energy = (
        nn.Linear(H, 128),
        nn.Linear(32, 128, bias=False),
        nn.Linear(128, 1, bias=False),
    )
    keys, values = weight(B, source, 128), weight(B, source, H)
    padding = torch.arange(source) >= torch.randint(source // 2, source + 1, (B, 1))

    def step(state: Any, x: Any) -> Any:
        h, context, last, total = state
        h = cell(torch.cat([x, context], 1), h)
        visited = place(where(torch.stack([last, total], 1)).mT)
        scores = energy(torch.tanh(keys + query(h)[:, None] + visited))[..., 0]
        last = scores.masked_fill(padding, -math.inf).softmax(1)
        context = (last[:, None] @ values)[:, 0]
        return (h, context, last, total + last), (context, last)

    init = zeros(B, H), zeros(B, H), zeros(B, source), zeros(B, source)
    return Case(
        step, init, randn(T, B, D), learned(cell, where, query, place, energy, keys, values)
    )


def conv_spiking(T: int = 25, B: int = 16, D: int = 1, H: int = 12, side: int = 28) -> Case:
    """An image classifier, whose second convolution lies between two states, on no cycle."""
    first, second = nn.Conv2d(D, H, 5), nn.Conv2d(H, 32, 5)
    a = (side - 4) // 2
    b = (a - 4) // 2
    out = nn.Linear(32 * b * b, 10)

    def fire(u: Any, current: Any) -> Any:
        u = 0.9 * u + current
        soft = torch.sigmoid(4 * (u - 1))
        spikes = (u > 1).to(u.dtype) + (soft - soft.detach())
        return u - spikes.detach(), spikes

    def step(state: Any, frame: Any) -> Any:
        u, spikes = fire(state[0], F.max_pool2d(first(frame), 2))
        v, spikes = fire(state[1], F.avg_pool2d(second(spikes), 2))
        w = 0.9 * state[2] + out(spikes.flatten(1))
        return (u, v, w), w

    init = zeros(B, H, a, a), zeros(B, 32, b, b), zeros(B, 10)
    return Case(step, init, randn(T, B, D, side, side), learned(first, second, out))


def scheduled_decoder(T: int = 30, B: int = 16, D: int = 1000, H: int = 128) -> Case:
    """Scheduled sampling: the next token is the target or the argmax."""
    embed, cell, out = nn.Embedding(D, H), nn.GRUCell(H, H), nn.Linear(H, D)

    def step(state: Any, inputs: Any) -> Any:
        (token, h), (target, forced) = state, inputs
        h = cell(embed(token), h)
        logits = out(h)
        return (torch.where(forced, target, logits.argmax(1)), h), logits

    init = zeros(B, dtype=torch.long), randn(B, H)
    return Case(step, init, (torch.randint(D, (T, B)), rand(T) < 0.5), learned(embed, cell, out))


def viterbi_backtrace(T: int = 100, B: int = 32, D: int = 0, H: int = 17) -> Case:
    """The second half of CRF decoding: integers and one gather. Time is already reversed."""

    def step(tag: Any, inputs: Any) -> Any:
        pointers, valid = inputs
        return torch.where(valid, pointers.gather(1, tag[:, None])[:, 0], tag), tag

    valid = torch.arange(T)[:, None] >= torch.randint(T // 2 + 1, (B,))
    return Case(step, torch.randint(H, (B,)), (torch.randint(H, (T, B, H)), valid), [])


def categorical_world_model(
    T: int = 32,
    B: int = 16,
    D: int = 256,
    H: int = 256,
    groups: int = 32,
    classes: int = 32,
    natural: bool = False,
) -> Case:
    """Dreamer's posterior: one-hot draws with a straight-through gradient."""
    enter = nn.Sequential(nn.Linear(groups * classes, H, bias=False), nn.LayerNorm(H), nn.SiLU())
    cell = nn.GRUCell(H, H)
    belief = nn.Sequential(
        nn.Linear(H + D, H), nn.LayerNorm(H), nn.SiLU(), nn.Linear(H, groups * classes)
    )

    def step(state: Any, inputs: Any) -> Any:
        h = cell(enter(state[1].flatten(1)), state[0])
        p = belief(torch.cat([h, inputs[0]], 1)).unflatten(1, (groups, classes)).softmax(2)
        p = 0.99 * p + 0.01 / classes
        if natural:
            z = distributions.OneHotCategoricalStraightThrough(probs=p).rsample()
        else:
            z = F.one_hot((p / inputs[1]).argmax(2), classes) + (p - p.detach())
        return (h, z), (h, z, p)

    xs = (randn(T, B, D),) + (
        () if natural else (torch.empty(T, B, groups, classes).exponential_(),)
    )
    return Case(step, (zeros(B, H), zeros(B, groups, classes)), xs, learned(enter, cell, belief))


def student_forecaster(
    T: int = 24, B: int = 200, D: int = 4, H: int = 40, natural: bool = False
) -> Case:
    """DeepAR: a stacked nn.LSTM called on one step, lags from a window, and Student's t noise.

    The exact form turns two uniform numbers into a t variate by Bailey's polar formula.
    """
    lags = [0, 1, 2, 3, 4, 5, 6, 22, 23, 24, 46, 47]
    lstm, head = nn.LSTM(len(lags) + D, H, num_layers=2), nn.Linear(H, 3)

    def step(state: Any, inputs: Any) -> Any:
        past, h, c = state
        x = torch.cat([past[:, lags], inputs[0]], 1)
        y, (h, c) = lstm(x[None], (h.transpose(0, 1).contiguous(), c.transpose(0, 1).contiguous()))
        df, mean, scale = head(y[0]).unbind(1)
        df, scale = 2 + F.softplus(df), F.softplus(scale)
        if natural:
            value = distributions.StudentT(df, mean, scale).rsample()
        else:
            u, v = inputs[1].unbind(1)
            value = mean + scale * torch.sqrt(df * (u ** (-2 / df) - 1)) * torch.cos(
                2 * math.pi * v
            )
        return (
            torch.cat([value[:, None], past[:, :-1]], 1),
            h.transpose(0, 1),
            c.transpose(0, 1),
        ), value

    xs = (randn(T, B, D),) + (() if natural else (rand(T, B, 2).clamp(1e-6, 1 - 1e-6),))
    return Case(step, (randn(B, 48), zeros(B, 2, H), zeros(B, 2, H)), xs, learned(lstm, head))


def linear_recurrent_unit(T: int = 256, B: int = 8, D: int = 64, H: int = 128) -> Case:
    """The LRU and S5: a complex diagonal on the cycle, and complex products beside it."""
    rate, phase = (rand(H) * 4 - 6).requires_grad_(), (rand(H) * math.pi).requires_grad_()
    enter = complex_normal(D, H, scale=D**-0.5).requires_grad_()
    leave = complex_normal(H, D, scale=H**-0.5).requires_grad_()

    def step(h: Any, x: Any) -> Any:
        pole = torch.exp(torch.complex(-rate.exp(), phase))
        h = pole * h + torch.sqrt(1 - pole.abs() ** 2) * (x.to(h.dtype) @ enter)
        return h, (h @ leave).real + x

    return Case(step, zeros(B, H, dtype=enter.dtype), randn(T, B, D), [rate, phase, enter, leave])


def kalman_likelihood(T: int = 200, B: int = 32, D: int = 4, H: int = 8) -> Case:
    """A Kalman filter with missing readings: a Cholesky factor and a solve on the cycle."""
    motion = (0.9 * torch.eye(H) + 0.03 * randn(H, H)).requires_grad_()
    sensor, q, r = weight(D, H, scale=H**-0.5), weight(H, scale=0.1), weight(D, scale=0.1)

    def step(state: Any, inputs: Any) -> Any:
        (mean, cov), (reading, seen) = state, inputs
        mean, cov = mean @ motion.T, motion @ cov @ motion.T + torch.diag(0.1 * q.exp())
        surprise, cross = reading - mean @ sensor.T, sensor @ cov
        root = torch.linalg.cholesky(cross @ sensor.T + torch.diag(r.exp()))
        solved = torch.cholesky_solve(torch.cat([cross, surprise[..., None]], 2), root)
        gain, white = solved[..., :H].mT * seen[:, None, None], solved[..., H]
        cost = 0.5 * (surprise * white).sum(1) + root.diagonal(dim1=1, dim2=2).log().sum(1)
        mean, cov = mean + (gain @ surprise[..., None])[..., 0], cov - gain @ cross
        return (mean, 0.5 * (cov + cov.mT)), (mean, cost * seen)

    xs = randn(T, B, D), (rand(T, B) < 0.9).to(motion.dtype)
    return Case(step, (zeros(B, H), torch.eye(H).repeat(B, 1, 1)), xs, [motion, sensor, q, r])


def selective_scan(T: int = 128, B: int = 1, D: int = 16, H: int = 1536) -> Case:
    """Mamba-130m's layer: a [B, H, D] state that is read out at each step."""
    rates = torch.arange(1.0, D + 1).log().repeat(H, 1).requires_grad_()
    bias, skip = weight(H, scale=0.1), weight(H)

    def step(h: Any, inputs: Any) -> Any:
        x, dt, write, read = inputs
        dt = F.softplus(dt + bias)
        h = torch.exp(-rates.exp() * dt[..., None]) * h + (dt * x)[..., None] * write[:, None]
        return h, (h @ read[..., None])[..., 0] + skip * x

    xs = randn(T, B, H), randn(T, B, H) - 4, randn(T, B, D), randn(T, B, D)
    return Case(step, zeros(B, H, D), xs, [rates, bias, skip])


def gated_delta_rule(T: int = 128, B: int = 2, D: int = 8, H: int = 64) -> Case:
    """Gated DeltaNet, with D heads: a [B, D, H, H] memory that forgets and corrects one key."""
    rate = weight(D, scale=0.1)

    def step(memory: Any, inputs: Any) -> Any:
        query, key, value, decay, strength = inputs
        memory = memory * torch.exp(-rate.exp() * decay)[..., None, None]
        surprise = (value - (memory * key[..., None]).sum(-2)) * strength[..., None]
        memory = memory + key[..., None] * surprise[..., None, :]
        return memory, (memory * query[..., None]).sum(-2)

    vectors = [F.normalize(randn(T, B, D, H), dim=-1).requires_grad_() for _ in range(3)]
    xs = (*vectors, 0.1 * rand(T, B, D), rand(T, B, D))
    return Case(step, zeros(B, D, H, H), xs, [rate, *vectors])


def trained_selective_scan(T: int = 128, B: int = 4, D: int = 16, H: int = 512) -> Case:
    """Mamba's scan inside a model, where its inputs need gradients too."""
    step, init, xs, weights = selective_scan(T, B, D, H)
    return Case(step, init, xs, [*weights, *[x.requires_grad_() for x in xs]])


CASES = [
    conv_lstm, location_attention, conv_spiking, scheduled_decoder, viterbi_backtrace,
    categorical_world_model, student_forecaster, linear_recurrent_unit, kalman_likelihood,
    selective_scan,
]  # fmt: skip
LARGE_STATES = [selective_scan, trained_selective_scan, gated_delta_rule]
