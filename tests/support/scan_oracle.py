"""The loop that a user would write, and the comparison of scan with it."""

import collections
import contextlib
from unittest import mock

import torch
from cases import assert_same
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.plan import cache
from torch_cudnnrnn._scan.targets.choice import TARGETS


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def each(function, *trees):
    return tree_map(lambda *leaves: None if leaves[0] is None else function(*leaves), *trees)


def _rows(mask, a, b):
    return torch.where(mask.view(-1, *[1] * (a.dim() - 1)).to(a.device), a, b)


def loop(step, state, xs, lengths=None, resets=None, reverse=False):
    steps = len(tensors_in(xs)[0])
    ys = {}
    for t in reversed(range(steps)) if reverse else range(steps):
        x, start = each(lambda x, t=t: x[t], xs), state
        inside = None if lengths is None else t < torch.as_tensor(lengths)
        # A reset lies between steps t - 1 and t, whichever way they are crossed.
        edge = t + reverse
        if resets is not None and edge < steps:
            anew = (
                resets[edge]
                if lengths is None
                else resets[edge] & (edge < torch.as_tensor(lengths))
            )
            start = each(lambda s, anew=anew: _rows(anew, torch.zeros_like(s), s), state)
        new, y = step(start, x)
        if inside is not None:
            new = each(lambda n, s, inside=inside: _rows(inside, n, s), new, state)
            y = each(lambda y, inside=inside: _rows(inside, y, torch.zeros_like(y)), y)
        state, ys[t] = new, y
    return state, each(lambda *parts: torch.stack(parts), *[ys[t] for t in range(steps)])


def loss_of(results):
    """Weighs every element differently."""
    return sum(
        (r * torch.arange(i, i + r.numel(), device=r.device).view(r.shape).cos().to(r.dtype)).sum()
        for i, r in enumerate(results)
        if r.is_floating_point()
    )


def outcome(results, learned, retain_graph=False):
    """The results, which of them need a gradient, and the gradients."""
    results = tensors_in(results)
    loss, grads = loss_of(results), []
    if getattr(loss, "requires_grad", False):
        grads = torch.autograd.grad(
            loss, learned, retain_graph=retain_graph, allow_unused=True, materialize_grads=True
        )
    return [r.detach() for r in results], [r.requires_grad for r in results], list(grads)


def check(step, init, xs, learned=(), tolerance=1e-9, strict=True, scan=cr.scan, **options):
    learned = [t for t in (*learned, *tensors_in((init, xs))) if t.requires_grad]
    expected = outcome(loop(step, init, xs, **options), learned)
    found = outcome(scan(step, init, xs, strict=strict, **options), learned)
    assert [r.dtype for r in found[0]] == [r.dtype for r in expected[0]]
    assert_same(found[0], expected[0], tolerance)
    # In a very short loop a gradient may not have spread to every state that it will reach.
    if len(tensors_in(xs)[0]) > len(tensors_in(init)):
        assert found[1] == expected[1]
    assert_same(found[2] if expected[2] else [], expected[2], tolerance)


@contextlib.contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def without_interpreter():
    """The CPU then takes the path of every other device."""
    return mock.patch.dict(TARGETS, clear=True)


class Launches(TorchDispatchMode):
    """Counts the operators that would start a kernel on a GPU."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not op.is_view and "unsafe" not in str(op) and "empty" not in str(op)
        return op(*args, **(kwargs or {}))


class Clipped(torch.autograd.Function):
    """Its gradient is not linear, so no sum over the steps may move through it."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.1, 0.1)


def learn(*shape):
    return torch.randn(*shape, requires_grad=True)


@contextlib.contextmanager
def counting_work():
    """Counts Dynamo's traces of steps, the recordings and the plans that are made meanwhile."""
    counts = collections.Counter()

    def counted(owner, name, label):
        function = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *given: counts.update([label]) or function(*given)
        )

    from torch_cudnnrnn._scan.capture import dynamo

    with (
        counted(dynamo._Captures, "_trace_anew", "traces"),
        counted(cache, "record", "recordings"),
        counted(cache, "Plan", "plans"),
    ):
        yield counts
