"""What a frozen layer computes, as docs/deployment.md says it, one sequence and step at a time."""

import re

import torch

PRECISIONS = ("float32", "float16", "bfloat16", "int8")


def stored(weight, precision):
    weight = weight.detach().float()
    if precision != "int8":
        return weight.to(getattr(torch, precision)).double()
    weight = weight.double()
    pairs = torch.nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
    largest = torch.cat([weight, pairs], 1).abs().amax(1, keepdim=True)
    scale = (largest / 127).float().clamp(min=2.0**-126).double()
    return (weight / scale).round() * scale


def rounded(x, precision):
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    if precision != "int8" or low == high:
        return x
    scale = (high - low) / 255
    zero = (-low / scale).round()
    return (((x / scale).round() + zero).clamp(0, 255) - zero) * scale


def exceptions_in(frozen):
    """The matrices that its repr says to have another format than the layer's."""
    return dict(re.findall(r"(weight\w+) in (\w+)", repr(frozen)))


def _one_way(layer, suffix, xs, h, c, anew, format_of):
    names = {r: f"weight_{r}{suffix}" for r in ("ih", "hh", "hr")}
    matrices = {
        r: stored(getattr(layer, n), format_of(n)) for r, n in names.items() if hasattr(layer, n)
    }

    def linear(role, x):
        bias = getattr(layer, f"bias_{role}{suffix}", None)
        if role in matrices:
            product = matrices[role] @ rounded(x, format_of(names[role]))
        else:
            product = x.repeat(len(matrices["hh"]) // len(x))
        return product if bias is None else product + bias.detach().float()

    outputs = []
    for x, reset in zip(xs, anew, strict=True):
        if reset:
            h, c = torch.zeros_like(h), torch.zeros_like(c)
        a, b = linear("ih", x), linear("hh", h)
        if layer.mode == "LSTM":
            i, f, g, o = (a + b).chunk(4)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            if getattr(layer, "cell_clip", None):
                c = c.clamp(*layer.cell_clip)
            h = o.sigmoid() * c.tanh()
            h = linear("hr", h) if layer.proj_size else h
        elif layer.mode == "GRU":
            r, z, _ = (a + b).sigmoid().chunk(3)
            h = z * h + (1 - z) * (a.chunk(3)[2] + r * b.chunk(3)[2]).tanh()
        else:
            h = (a + b).tanh() if layer.mode == "RNN_TANH" else (a + b).relu()
        outputs.append(h)
    return outputs, h, c


def run(layer, x, precision, states=(), lengths=None, resets=None, exceptions=()):
    """The output, h and c, for time-major input."""

    def format_of(name):
        return dict(exceptions).get(name, precision)

    steps, batch = x.shape[:2]
    ways, widths = (
        1 + layer.bidirectional,
        (layer.proj_size or layer.hidden_size, layer.hidden_size),
    )
    h, c = (torch.zeros(layer.num_layers * ways, batch, w, dtype=torch.float64) for w in widths)
    for final, given in zip((h, c), states, strict=False):
        final.copy_(given.detach())
    output = h.new_zeros(steps, batch, ways * widths[0])
    for b in range(batch):
        length = steps if lengths is None else int(lengths[b])
        xs = list(x[:length, b].detach().double())
        anew = [resets is not None and bool(resets[t, b]) for t in range(length)]
        for index in range(layer.num_layers if length else 0):
            i, name = index * ways, f"_l{index}"
            ys, h[i, b], c[i, b] = _one_way(layer, name, xs, h[i, b], c[i, b], anew, format_of)
            if ways == 2:
                mirrored = (xs[::-1], h[i + 1, b], c[i + 1, b], [False, *anew[:0:-1]])
                back, h[i + 1, b], c[i + 1, b] = _one_way(
                    layer, name + "_reverse", *mirrored, format_of
                )
                ys = [torch.cat(pair) for pair in zip(ys, back[::-1], strict=True)]
            xs = [y.clone() for y in ys]
        if length:
            output[:length, b] = torch.stack(xs)
    return output, h, c
