"""Makes one recording that holds for many values of a few sizes.

The step is recorded with each size at two small primes, in every combination. Each integer in the
graph is then fitted by a polynomial that is linear in every size. The fit must also reproduce the
recordings of real calls, in which each size has had two values, or there is none.

Inside torch, a formula may take a minimum of sizes, or change at a threshold. So the fit is only
trusted within a box of sizes, at all of whose corners it has reproduced a recording.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..sizes import LEAST_SIZE, FixedSizeNeededError, Sizes, quotient, resolved, symbol
from .nodes import Node
from .record import Recording

_MOST_FAILURES = 6
_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97)


RecordAt = Callable[[Sizes], Recording]


class GeneralRecording:
    def __init__(
        self, record_at: RecordAt, real: Sequence[Sizes], lengths: Collection[int]
    ) -> None:
        """`lengths` are the real inputs' dimensions, which a probe must not be mistaken for."""
        self._lengths = lengths
        unused = (prime for prime in _PRIMES if all(n % prime for n in lengths if n))
        self._probes = self._box = [(next(unused), next(unused)) for _ in real[0]]
        self._at_probes = [*map(record_at, itertools.product(*self._probes))]
        self._confirmed = {*itertools.product(*self._probes), *real}
        self._failures_left = _MOST_FAILURES
        self.recording = self._fitted(record_at, real)

    def _fitted(self, record_at: RecordAt, real: Sequence[Sizes]) -> Recording:
        return _Fit(self._probes, real).recording([*self._at_probes, *map(record_at, real)])

    def holds_at(self, sizes: Sizes, record_at: RecordAt) -> bool:
        """It widens the box if it must: first far enough to spare later calls, then just enough."""
        if sizes in self._confirmed or all(
            a <= n <= b for n, (a, b) in zip(sizes, self._box, strict=True)
        ):
            return True
        for reach in (2, 1)[: self._failures_left]:
            box = self._widened(sizes, reach)
            corners = [c for c in itertools.product(*box) if c not in self._confirmed]
            try:
                if corners:
                    self._fitted(record_at, corners)
            except Exception:  # The step may not even accept such sizes.
                self._failures_left -= 1
                continue
            self._box, self._confirmed = box, self._confirmed.union(corners)
            return True
        return False

    def _widened(self, sizes: Sizes, reach: int) -> list[tuple[int, int]]:
        """A corner avoids other dimensions' lengths, since equal nodes would be merged there."""
        taken, box = {*self._lengths, *itertools.chain(*self._box)}, []
        for size, (low, high) in zip(sizes, self._box, strict=True):
            if size < low:
                smaller = range(LEAST_SIZE if reach > 1 else size, size + 1)
                low = next((n for n in smaller if n not in taken), size)
            elif size > high:
                high = next(n for n in itertools.count(size * reach | 1, 2) if n not in taken)
            box.append((low, high))
            taken.update(box[-1])
        return box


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
