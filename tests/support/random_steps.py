"""Random step functions from the native vocabulary.

A move takes two earlier values and a source of choices. It returns a function of those two, having
made whatever weights it needs. Values stay of moderate size, and away from kinks' ties.
"""

import math
import random

import torch
from hypothesis import Phase, settings
from torch.nn import functional as F

_UNARY = [
    *[torch.tanh, torch.sigmoid, torch.sin, torch.cos, torch.erf, torch.atan, torch.neg, torch.abs],
    *[F.relu, F.silu, F.gelu, F.softplus, F.logsigmoid, F.elu, F.leaky_relu, F.softsign, F.mish],
    lambda a: (-a * a).exp(),
    lambda a: (a * a + 1).log(),
    lambda a: (a * a + 1).rsqrt(),
    lambda a: a.clamp(-0.61, 0.43),
    lambda a: a.clone().mul_(0.5).tanh_(),
    lambda a: 1 - a.sigmoid() ** 3,
]
_BINARY = [
    *[torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, torch.logaddexp],
    lambda a, b: a / (b * b + 1),
    lambda a, b: torch.where(a > 0.123, a, b),
    lambda a, b: torch.lerp(a, b, b.sigmoid()),
    lambda a, b: a * ((b < 0.37) | (a > 0.9)),
    lambda a, b: torch.addcmul(a, a, b, value=0.5),
]
# With a large factor most of these wrap around, and none is exact in floating point.
_ON_INTEGERS = [
    lambda n, large: n * large + 1,
    lambda n, large: (n + large) // 3,
    lambda n, large: (n * large ^ n) & (large + 6),
    lambda n, large: torch.where(n * large > large, n, -large).abs(),
    lambda n, large: torch.div(large - n, n.abs() + 1, rounding_mode="trunc"),
]
_FOLDS = [torch.sum, torch.mean, torch.amax, torch.logsumexp]
_FOLDS += [lambda a, d, k: a.min(d, k).values, lambda a, d, k: (a.abs() + 1).norm(dim=d, keepdim=k)]
_SIZES = [1, 2, 3, 4, 5, 8, 9, 16, 17, 33]
# A GPU's kernels change their ways at 32 and 256 elements of a row, and again beyond 2048.
_WIDE_SIZES = [1, 3, 8, 31, 32, 40, 64, 100, 128, 256, 300]


class Source(random.Random):
    def __new__(cls, seed, *others):
        return super().__new__(cls, seed)

    def __init__(self, seed, batch, detach, wide, device):
        super().__init__(seed)
        self.sizes, self.device = _WIDE_SIZES if wide else _SIZES, device
        self.batch, self.detach, self.learned = batch, detach, []
        self.generator = torch.Generator().manual_seed(seed)

    def size(self):
        return self.choice([*self.sizes, self.batch])

    def tensor(self, *shape, scale=1.0):
        tensor = torch.randn(shape, generator=self.generator, dtype=torch.float64) * scale
        tensor = tensor.to(self.device, torch.get_default_dtype())
        if self.random() < 0.8:
            self.learned.append(tensor.requires_grad_())
        return tensor

    def dim(self, a):
        return self.randrange(1, a.dim()) - self.choice([0, a.dim()])


def _fitted(b, shape, source):
    """A function that brings b to a shape."""
    if b.shape == shape:
        return lambda b: b
    weight = source.tensor(b[0].numel(), math.prod(shape[1:]), scale=b[0].numel() ** -0.5)
    return lambda b: (b.reshape(len(b), -1) @ weight).view(shape)


def unary(a, b, source):
    if source.detach and source.random() < 0.1:
        return lambda a, b: a.detach() + a.sin()
    function = source.choice(_UNARY)
    return lambda a, b: function(a)


def binary(a, b, source):
    function = source.choice(_BINARY)
    shape = torch.Size([len(a), *[source.choice([n, n, 1]) for n in a.shape[1:]]])
    fit = _fitted(b, a.shape if b.shape == a.shape else shape, source)
    return lambda a, b: function(a, fit(b))


def with_weight(a, b, source):
    function, swap = source.choice(_BINARY[:7]), source.random() < 0.5
    weight = source.tensor(
        *[source.choice([n, n, 1]) for n in a.shape[source.randrange(a.dim() + 1) :]]
    )
    return lambda a, b: function(weight.tanh(), a) if swap else function(a, weight)


def linear(a, b, source):
    width, form = source.size(), source.randrange(4)
    weight, bias = (
        source.tensor(width, a.shape[-1] + 1, scale=a.shape[-1] ** -0.5),
        source.tensor(width),
    )
    return [
        lambda a, b: F.linear(a, weight[:, 1:], bias),
        lambda a, b: a @ weight.t()[:-1],
        lambda a, b: (weight[:, 1:] @ a.transpose(-1, -2)).transpose(-1, -2),
        lambda a, b: F.linear(torch.cat([a, a[..., :1].cos()], -1), weight),
    ][form]


def joined_product(a, b, source):
    weight = source.tensor(source.size(), a[0].numel() + b[0].numel(), scale=0.3)
    return lambda a, b: F.linear(
        torch.cat([a.reshape(len(a), -1), b.reshape(len(b), -1)], 1), weight
    )


def block_diagonal(a, b, source):
    heads = source.choice([n for n in (1, 2, 3, 4) if a[0].numel() % n == 0])
    weight = source.tensor(heads, a[0].numel() // heads, source.size(), scale=0.3)
    return lambda a, b: torch.einsum("bki,kio->bko", a.reshape(len(a), heads, -1), weight)


def per_sequence(a, b, source):
    memory = source.tensor(len(a), source.size(), a.shape[-1], scale=0.3)
    return lambda a, b: torch.bmm(a.reshape(len(a), -1, a.shape[-1]), memory.transpose(1, 2))


def between_values(a, b, source):
    fit = _fitted(b, torch.Size([len(a), a.shape[-1], source.choice([1, 2, 9])]), source)
    return lambda a, b: (a.reshape(len(a), -1, a.shape[-1]) @ fit(b)).tanh()


def outer(a, b, source):
    return lambda a, b: a.unsqueeze(-1) * b.reshape(len(b), *[1] * (a.dim() - 1), -1)[..., :5]


def fold(a, b, source):
    function, dim, keep = source.choice(_FOLDS), source.dim(a), source.random() < 0.5
    return lambda a, b: function(a, dim, keep)


def normalise(a, b, source):
    dim, gain, bias = source.dim(a), source.tensor(a.shape[-1]), source.tensor(a.shape[-1])
    return source.choice(
        [
            lambda a, b: a.softmax(dim),
            lambda a, b: a.log_softmax(dim),
            lambda a, b: F.layer_norm(a, a.shape[-1:], gain, bias, 0.1),
            lambda a, b: F.layer_norm(a, a.shape[1:], eps=0.1),
            lambda a, b: F.rms_norm(a, a.shape[-1:], gain, 0.1),
            lambda a, b: a.cumsum(dim) / 2,
        ]
    )


def cut(a, b, source):
    dim = source.dim(a) % a.dim()
    start = source.randrange(a.shape[dim])
    index = source.choice([start, slice(start, None), slice(0, start + 1), slice(start, None, 2)])
    return source.choice(
        [lambda a, b: a[(*[slice(None)] * dim, index)], lambda a, b: a.chunk(2, dim)[-1]]
    )


def join(a, b, source):
    dim, fit = source.dim(a), _fitted(b, a.shape, source)
    function = source.choice([torch.cat, torch.stack])
    return lambda a, b: function([a, fit(b), a][: 2 + dim % 2], dim)


def rearrange(a, b, source):
    dim, other = source.dim(a), source.dim(a)
    return source.choice(
        [
            lambda a, b: a.transpose(dim, other),
            lambda a, b: a.flatten(1),
            lambda a, b: a.flip(dim),
            lambda a, b: a.roll(1, dim),
            lambda a, b: a.unsqueeze(1).expand(-1, 2, *a.shape[1:]),
            lambda a, b: (a.transpose(0, dim).contiguous() * 0.9).transpose(0, dim),
            lambda a, b: a.reshape(-1, a.shape[-1]).sin().view(a.shape),
        ]
    )


def edit_in_place(a, b, source):
    fit, first = _fitted(b, a[..., :1].shape, source), source.randrange(a.shape[-1])

    def edit(a, b):
        a = a * 1
        a[..., first:] *= 0.5
        a[..., first : first + 1] = fit(b)
        a[..., 0].add_(0.25)
        return a

    return edit


def integers(a, b, source):
    dtype = source.choice([torch.int64, torch.int64, torch.int32, torch.int16, torch.int8])
    large, function = torch.iinfo(dtype).max // 7, source.choice(_ON_INTEGERS)

    def through_integers(a, b):
        n = (a.detach().clamp(-9, 9) * 4.1 + 0.37).to(dtype)
        return a * (function(n, large) % 5 - 2).to(a.dtype) / 2

    return through_integers


def half_precision(a, b, source):
    dtype, fit = source.choice([torch.float16, torch.bfloat16]), _fitted(b, a.shape, source)
    function = source.choice([torch.add, torch.sub, torch.mul, torch.maximum])
    return lambda a, b: function(a.to(dtype), fit(b).to(dtype) * 0.75).to(a.dtype)


def noise(a, b, source):
    """Its function gives the noise, which the step then multiplies with `a`."""
    return source.choice(
        [
            lambda a, b: torch.randn_like(a),
            lambda a, b: torch.rand(a.shape, device=a.device),
            lambda a, b: F.dropout(torch.ones_like(a), 0.3),
            lambda a, b: torch.bernoulli(a.detach().sigmoid()),
        ]
    )


# Finite differences cannot follow these, and in float32 a rounding to half precision would flip.
ROUGH_MOVES = [half_precision, noise]
_ANY_RANK = [unary, binary, binary, with_weight, joined_product, block_diagonal, outer, integers]
MOVES = [
    *_ANY_RANK,
    *[linear, per_sequence, between_values, fold, normalise, cut, join, rearrange, edit_in_place],
]


def fewer(share):
    """Tracing an example takes about a second, so shrinking one would take many minutes."""
    return settings(max_examples=max(1, settings().max_examples // share), phases=[Phase.generate])


def draw_options(seed, steps, batch):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(steps + 1, (batch,), generator=generator)
    resets = torch.rand(steps, batch, generator=generator) < 0.3
    return {
        "lengths": lengths if seed % 3 == 1 else None,
        "resets": resets if seed % 5 == 1 else None,
        "reverse": seed % 2 == 1,
    }


def random_recurrence(seed, moves, steps, batch, detach=True, wide=False, device="cpu"):
    """Returns the step, its initial state, its inputs and all that needs a gradient.

    The step's y has its noise as the second part. Given that as more inputs, it draws none.
    """
    source = Source(seed, batch, detach, wide, device)

    def shapes():
        ranks = [source.choice([0, 1, 1, 1, 2]) for _ in range(source.randint(1, 2))]
        longest = {1: 300, 2: 64} if wide else {1: 40, 2: 10}
        return [[min(source.size(), longest[rank]) for _ in range(rank)] for rank in ranks]

    init = [source.tensor(batch, *shape) for shape in shapes()]
    xs = [source.tensor(steps, batch, *shape) for shape in shapes()]
    values, program = [t.detach() for t in (*[x[0] for x in xs], *init)], []
    for move in moves:
        i, j = source.choice([-1, -1, source.randrange(len(values))]), source.randrange(len(values))
        move = move if values[i].dim() > 1 or move in (*_ANY_RANK, *ROUGH_MOVES) else binary
        function = move(values[i], values[j], source)
        value = function(values[i], values[j]).detach()
        if value.dim() <= 4 and value[0].numel() <= (5000 if wide else 300):
            program.append((function, i, j, move is noise))
            values.append(value)
    sources = [source.choice([-1, -1, source.randrange(len(values))]) for _ in init]
    updates = [(_fitted(values[i], s.shape, source), i) for i, s in zip(sources, init, strict=True)]
    shown = [source.randrange(len(values)) for _ in range(source.randint(0, 2))]

    count = len(xs)

    def step(state, x):
        values, given, drawn = [*x[:count], *state], x[count:], []
        for function, i, j, draws in program:
            if draws:
                drawn.append(given[len(drawn)] if given else function(values[i], values[j]))
            values.append(values[i] * drawn[-1] if draws else function(values[i], values[j]))
        new = [fit(values[i]).tanh() for fit, i in updates]
        return new, ([values[i] for i in shown], drawn)

    return step, init, xs, source.learned
