"""Lowering rules for convolutions, pooling and padding, as work on overlapping views."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..sizes import quotient, typical
from .contractions import multiply
from .elementwise import equal, unequal, where
from .movements import cat, filled, flip, pad, slice_scatter, unsqueezed
from .reductions import largest, least, total
from .values import QuickerInTorchError, UnsupportedError, Value
from .views import Span, replaced

# Torch's convolution copies no windows. That outweighs a call beyond so many elements in a lone
# row, or twice as many in each of several, which threads can share out.
_MOST_COPIED = 200_000
_MOST_SEARCHED = 20_000  # A maximum and its position take several passes over the windows.


class _Slide(NamedTuple):
    """How a window moves along one dimension."""

    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def covered(self, count: int) -> int:
        return (count - 1) * self.stride + self.reach

    def count(self, length: int, ceil_mode: bool = False) -> int:
        found = (
            length + 2 * self.padding - self.reach + (self.stride - 1) * ceil_mode
        ) // self.stride
        return found + (not ceil_mode or found * self.stride < length + self.padding)


def _slides(rank: int, *settings: Any) -> list[_Slide]:
    """A setting may be one number for all the dimensions."""
    lists = [[s] if isinstance(s, int) else list(s) for s in settings]
    return [*map(_Slide, *[found * rank if len(found) == 1 else found for found in lists])]


def _not_beyond(elements: int, shape: Sequence[int]) -> None:
    if typical(math.prod(shape)) > elements:
        raise QuickerInTorchError


def _amounts(x: Value, dim: int, before: int, after: int) -> list[int]:
    return [0, 0] * (len(x.shape) - 1 - dim) + [before, after]


def _windows(
    x: Value, slides: Sequence[_Slide], number: float, ceil_mode: bool = False, behind: int = 0
) -> Value:
    """The last dimensions but those `behind` then count windows. The windows' own are added."""
    first = len(x.shape) - len(slides) - behind
    for dim, slide in enumerate(slides, first):
        beyond = slide.covered(slide.count(x.shape[dim], ceil_mode)) - x.shape[dim] - slide.padding
        x = pad(x, _amounts(x, dim, slide.padding, beyond), number)
    for dim, slide in enumerate(slides, first):
        x = x.unfold(dim, slide.reach, slide.stride)
        x = x.narrow(len(x.shape) - 1, Span(0, slide.size, slide.dilation))
    return x


def _added_up(pieces: Value, dim: int, length: int, slide: _Slide) -> Value:
    """Adds the windows, whose elements lie along the last dimension, onto a line."""
    last, count = len(pieces.shape) - 1, pieces.shape[dim]
    covered, margin = slide.covered(count), slide.reach - 1
    if slide.size == slide.reach == slide.stride:
        order = [*range(dim + 1), last, *range(dim + 1, last)]
        line = pieces.permute(order).reshape(replaced(pieces.shape[:last], dim, covered))
    else:
        _not_beyond(_MOST_COPIED, replaced(pieces.shape, dim, covered + margin))
        zeros = filled(pieces, replaced(pieces.shape, dim, covered + margin))
        spread = slice_scatter(zeros, pieces, dim, margin, covered, slide.stride)
        line = total(spread.skewed(dim, margin, slide.dilation), [last])
        line = line.reshape(line.shape[:last])
    return pad(line, _amounts(line, dim, -slide.padding, length + slide.padding - covered))


def _without_windows(pieces: Value, lengths: Sequence[int], slides: Sequence[_Slide]) -> Value:
    """It is the transpose of `_windows`."""
    first = len(pieces.shape) - 2 * len(slides)
    for i in reversed(range(len(slides))):
        pieces = _added_up(pieces, first + i, lengths[i], slides[i])
    return pieces


def unfold(x: Value, dim: int, size: int, step: int) -> Value:
    return x.unfold(dim % len(x.shape), size, step) if x.shape else x.reshape((1,))


def unfold_backward(grad: Value, shape: Sequence[int], dim: int, size: int, step: int) -> Value:
    if not shape:
        return grad.reshape(())
    return _added_up(grad, dim % len(shape), shape[dim], _Slide(size, step, 0, 1))


def im2col(x: Value, size: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    found = _windows(x, _slides(2, size, stride, padding, dilation), 0)
    first = len(x.shape) - 2
    found = found.permute([*range(first), first + 2, first + 3, first, first + 1])
    return found.reshape(
        (*x.shape[:-3], math.prod(found.shape[-5:-2]), math.prod(found.shape[-2:]))
    )


def col2im(x: Value, lengths: Any, size: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    slides = _slides(2, size, stride, padding, dilation)
    sizes, first = [slide.size for slide in slides], len(x.shape) - 1
    counts = map(_Slide.count, slides, lengths)
    pieces = x.reshape((*x.shape[:-2], x.shape[-2] // math.prod(sizes), *sizes, *counts))
    pieces = pieces.permute([*range(first), first + 2, first + 3, first, first + 1])
    return _without_windows(pieces, lengths, slides)


def _grouped_product(x: Value, kept: int, matrices: Value) -> Value:
    """Contracts what follows the `kept` dimensions of x, in groups, with a matrix each."""
    (groups, depth, width), lines = matrices.shape, math.prod(x.shape[:kept])
    rows = typical(x.builder.batch)
    if typical(lines) * groups * (depth + width) > _MOST_COPIED * (1 if rows == 1 else 2 * rows):
        raise QuickerInTorchError
    found = multiply(x.reshape((lines, groups, depth)).permute([1, 0, 2]), matrices)
    return found.permute([1, 0, 2]).reshape((*x.shape[:kept], groups * width))


def _by_group(weight: Value, groups: int) -> Value:
    return weight.reshape((groups, weight.shape[0] // groups, math.prod(weight.shape[1:])))


def _correlated(x: Value, weight: Value, slides: Sequence[_Slide], groups: int) -> Value:
    rank = len(slides)
    if groups == 1 and weight.view.strides[1] == 1 and weight.shape[1] > 1:
        last = [0, *range(2, 2 + rank), 1]
        windows = _windows(x.builder.dense_copy(x.permute(last)), slides, 0, behind=1)
        windows = windows.permute([*range(1 + rank), *range(2 + rank, 2 + 2 * rank), 1 + rank])
        weight = weight.permute(last)
    else:
        order = [0, *range(2, 2 + rank), 1, *range(2 + rank, 2 + 2 * rank)]
        windows = _windows(x, slides, 0).permute(order)
    found = _grouped_product(windows, 1 + rank, _by_group(weight, groups).permute([0, 2, 1]))
    return found.permute([0, 1 + rank, *range(1, 1 + rank)])


def _spread(
    x: Value, weight: Value, slides: Sequence[_Slide], groups: int, lengths: Sequence[int]
) -> Value:
    """It is the transpose of `_correlated`."""
    rank = len(slides)
    found = _grouped_product(
        x.permute([0, *range(2, 2 + rank), 1]), 1 + rank, _by_group(weight, groups)
    )
    pieces = found.reshape((*found.shape[:-1], groups * weight.shape[1], *weight.shape[2:]))
    order = [0, 1 + rank, *range(1, 1 + rank), *range(2 + rank, 2 + 2 * rank)]
    return _without_windows(pieces.permute(order), lengths, slides)


def _for_convolution(weight: Value, *settings: Any) -> list[_Slide]:
    if len(weight.shape) > 4 or not weight.dtype.is_floating_point:
        raise QuickerInTorchError
    return _slides(len(weight.shape) - 2, weight.shape[2:], *settings)


def convolution(x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    *moves, is_transposed, extra, groups = settings
    slides = _for_convolution(weight, *moves)
    if is_transposed:
        sizes = zip(slides, x.shape[2:], list(extra) * len(slides), strict=False)
        lengths = [slide.covered(count) - 2 * slide.padding + more for slide, count, more in sizes]
        found = _spread(x, weight, slides, groups, lengths)
    else:
        found = _correlated(x, weight, slides, groups)
    return found if bias is None else found + bias.reshape((*bias.shape, *[1] * len(slides)))


def convolution_backward(grad: Value, x: Value, weight: Value, *settings: Any) -> tuple[Value]:
    """The gradient of the input alone: recording has split off those of the weights."""
    _, *moves, is_transposed, _, groups, wanted = settings
    if any(wanted[1:]):
        raise QuickerInTorchError
    slides = _for_convolution(weight, *moves)
    if not is_transposed:
        return (_spread(grad, weight, slides, groups, x.shape[2:]),)
    found = _correlated(grad, weight, slides, groups)
    for dim in range(2, len(x.shape)):
        found = found.narrow(dim, Span(0, x.shape[dim]))
    return (found,)


def _of_each_window(fold: Callable[..., Value], windows: Value) -> Value:
    return fold(windows, [len(windows.shape) - 2, len(windows.shape) - 1])


def _places(x: Value, slides: Sequence[_Slide], ceil_mode: bool) -> Value:
    """The positions in a plane, as windows. The padding lies at infinity."""
    if not x.dtype.is_floating_point:
        raise QuickerInTorchError
    return _windows(x.builder.positions(x.shape[-2:]), slides, math.inf, ceil_mode)


def max_pool(
    x: Value, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> tuple[Value, Value]:
    slides = _slides(2, size, stride or size, padding, dilation)
    places, windows = _places(x, slides, ceil), _windows(x, slides, -math.inf, ceil)
    _not_beyond(_MOST_SEARCHED, windows.shape)
    best = _of_each_window(largest, windows)
    # Torch takes the first of equal numbers, but the last NaN.
    first = _of_each_window(least, where(equal(windows, best), places, math.inf))
    last_nan = _of_each_window(largest, where(unequal(windows, windows), places, -1))
    position = where(last_nan < 0, first, last_nan)
    return best.reshape(best.shape[:-2]), position.reshape(best.shape[:-2])


def max_pool_backward(grad: Value, x: Value, size: Any, stride: Any, *others: Any) -> Value:
    padding, dilation, ceil_mode, position = others
    slides, shape = _slides(2, size, stride or size, padding, dilation), (*grad.shape, 1, 1)
    hits = equal(_places(x, slides, ceil_mode), position.to(torch.float32).reshape(shape))
    return _without_windows(where(hits, grad.reshape(shape), 0), x.shape[-2:], slides)


def _divisors(
    x: Value, slides: Sequence[_Slide], ceil_mode: bool, counts_padding: bool, override: Any
) -> Any:
    if not x.dtype.is_floating_point:
        raise QuickerInTorchError
    if override or not (ceil_mode or (not counts_padding and any(s.padding for s in slides))):
        return override or math.prod(slide.size for slide in slides)
    lines = []
    for slide, length in zip(slides, x.shape[-2:], strict=True):
        margin = slide.padding * counts_padding
        starts = (
            x.builder.positions((slide.count(length, ceil_mode),)) * slide.stride - slide.padding
        )
        ends = x.builder.apply("minimum", starts + slide.size, length + margin)
        lines.append(ends - x.builder.apply("maximum", starts, -margin))
    return unsqueezed(lines[0], 1) * lines[1]


def average_pool(
    x: Value,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    override: Any = None,
) -> Value:
    slides = _slides(2, size, stride or size, padding, 1)
    sums = _of_each_window(total, _windows(x, slides, 0, ceil_mode))
    return sums.reshape(sums.shape[:-2]) / _divisors(x, slides, ceil_mode, counts_padding, override)


def average_pool_backward(grad: Value, x: Value, size: Any, stride: Any, *others: Any) -> Value:
    slides = _slides(2, size, stride or size, others[0], 1)
    share = (grad / _divisors(x, slides, *others[1:])).reshape((*grad.shape, 1, 1))
    pieces = share.expand((*grad.shape, *[slide.size for slide in slides]))
    return _without_windows(pieces, x.shape[-2:], slides)


def _even_windows(x: Value, counts: Sequence[int]) -> list[int]:
    sizes = [*map(quotient, x.shape[-2:], counts)]
    if None in sizes:
        raise QuickerInTorchError
    return sizes


def adaptive_average_pool(x: Value, counts: Sequence[int]) -> Value:
    return average_pool(x, _even_windows(x, counts))


def adaptive_average_pool_backward(grad: Value, x: Value) -> Value:
    return average_pool_backward(
        grad, x, _even_windows(x, grad.shape[-2:]), (), 0, False, True, None
    )


def _edges(x: Value, amounts: Sequence[int]) -> list[tuple[int, int, int]]:
    if min(amounts) < 0:
        raise UnsupportedError("is not native for negative amounts")
    return [(len(x.shape) - 1 - i, *amounts[2 * i : 2 * i + 2]) for i in range(len(amounts) // 2)]  # type: ignore[misc]


def edge_pad(reflects: bool) -> Callable[..., Value]:
    def edge(x: Value, dim: int, start: int, count: int) -> Value:
        if reflects:
            return flip(x.narrow(dim, Span(start, count)), [dim])
        return x.narrow(dim, Span(start, 1)).expand(replaced(x.shape, dim, count))

    def rule(x: Value, amounts: Sequence[int]) -> Value:
        for dim, before, after in _edges(x, amounts):
            head = edge(x, dim, int(reflects), before) if before else None
            tail = edge(x, dim, x.shape[dim] - 1 - after * reflects, after) if after else None
            x = cat([head, x, tail], dim)
        return x

    return rule


def edge_pad_backward(reflects: bool) -> Callable[..., Value]:
    def rule(grad: Value, x: Value, amounts: Sequence[int]) -> Value:
        for dim, before, after in _edges(x, amounts):
            length = x.shape[dim]
            found = grad.narrow(dim, Span(before, length))
            homes = int(reflects), length - 1 - after * reflects
            for span, home in zip(
                (Span(0, before), Span(before + length, after)), homes, strict=True
            ):
                if span.length:
                    edge = grad.narrow(dim, span)
                    edge = flip(edge, [dim]) if reflects else total(edge, [dim])
                    found = found + pad(
                        edge, _amounts(x, dim, home, length - home - edge.shape[dim])
                    )
            grad = found
        return grad

    return rule
