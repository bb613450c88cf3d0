"""Makes one recording that holds for all values of a few sizes.

The step is recorded with each size at two small primes, in every combination. Each integer in the
graph is then fitted by a polynomial that is linear in every size. The fit must also reproduce the
recordings of real calls, in which each size has had two values, or there is none.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..sizes import FixedSizeNeededError, Sizes, quotient, resolved, symbol
from .nodes import Node
from .record import Recording

_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97)


def generalised(
    record_at: Callable[[Sizes], Recording], real: Sequence[Sizes], lengths: Collection[int]
) -> Recording:
    """`lengths` are the dimensions of the real inputs, which a probe must not be mistaken for."""
    unused = (prime for prime in _PRIMES if all(n % prime for n in lengths if n))
    probes = [(next(unused), next(unused)) for _ in real[0]]
    recordings = [record_at(sizes) for sizes in (*itertools.product(*probes), *real)]
    return _Fit(probes, real).recording(recordings)


def _require(condition: bool) -> None:
    if not condition:
        raise FixedSizeNeededError("the step's graph depends on its sizes in another way")


class _Fit:
    def __init__(self, probes: Sequence[tuple[int, int]], real: Sequence[Sizes]) -> None:
        self._probes, self._real = probes, real
        self._nodes: dict[tuple[Node, ...], Node] = {}
        self._integer = functools.cache(self._polynomial)

    def recording(self, recordings: Sequence[Recording]) -> Recording:
        graphs = [recording.nodes() for recording in recordings]
        _require(len(set(map(len, graphs))) == 1)
        for versions in zip(*graphs, strict=True):
            self._nodes[versions] = self._node(versions)
        names = [field.name for field in dataclasses.fields(Recording)]
        return Recording(**self._value([{n: getattr(r, n) for n in names} for r in recordings]))

    def _node(self, versions: Sequence[Node]) -> Node:
        first = versions[0]
        _require(len({(n.op, n.dtype, n.device, n.varying) for n in versions}) == 1)
        args, kwargs, shape, strides = self._value(
            [(node.args, node.kwargs, node.shape, node.strides) for node in versions]
        )
        like = None if shape is None else first
        options = {"varying": first.varying, "line": first.line, "strides": strides}
        return Node(first.op, args, kwargs, like=like, shape=shape, **options)  # type: ignore[arg-type]

    def _value(self, versions: Sequence[Any]) -> Any:
        first = versions[0]
        _require(all(type(version) is type(first) for version in versions))
        if isinstance(first, Node):
            _require(tuple(versions) in self._nodes)
            return self._nodes[tuple(versions)]
        if isinstance(first, dict):
            return dict(self._value([list(version.items()) for version in versions]))
        if isinstance(first, (tuple, list)):
            _require(all(len(version) == len(first) for version in versions))
            items = [self._value(column) for column in zip(*versions, strict=True)]
            if hasattr(first, "_fields"):
                return type(first)(*items)
            return items if isinstance(first, list) else tuple(items)
        if type(first) is int:
            return self._integer(tuple(versions))
        if isinstance(first, Tensor):
            _require(all(torch.equal(version, first) for version in versions))
        else:
            _require(all(version == first or repr(version) == repr(first) for version in versions))
        return first

    def _polynomial(self, versions: tuple[int, ...]) -> Any:
        corners: Sequence[Any] = versions[: -len(self._real)]
        for index, (low, high) in reversed(list(enumerate(self._probes))):
            pairs = list(zip(corners[::2], corners[1::2], strict=True))
            slopes = [quotient(b - a, high - low) for a, b in pairs]
            _require(all(slope is not None for slope in slopes))
            corners = [
                a + s * (symbol(index) - low) for (a, _), s in zip(pairs, slopes, strict=True)
            ]
        expected = versions[-len(self._real) :]
        _require(tuple(resolved(corners[0], sizes) for sizes in self._real) == expected)
        return corners[0]
