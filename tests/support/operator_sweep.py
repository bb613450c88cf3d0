"""Puts torch's own samples of every operator into a step, and compares scan with the loop.

`make sweep ARGS="[words...]"` runs every sample of the operators whose names
contain one of the words, or of all. Each sample takes one place and one target in turn, and an
operator with few samples repeats them until it has been in every place on both targets.
"""

import argparse
import collections
import contextlib
import itertools
import random
import sys
import warnings

import emulator
import torch
from scan_oracle import loop, without_interpreter
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import torch_cudnnrnn as cr
from torch_cudnnrnn._core.listening import listening
from torch_cudnnrnn._scan.capture.explicit import ExplicitStep, Operands
from torch_cudnnrnn._scan.runtime.explicit import explicit_scan

STEPS = 3
# On the cycle, the sample is one sequence's, or else its first dimension is the batch.
PLACES = ("before", "on", "after", "on rows", "weight")
VARIANTS = [(place, interpreted) for interpreted in (True, False) for place in PLACES]
DTYPES = (torch.float64, torch.int64, torch.bool, torch.uint8, torch.complex128)
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# Their results are not functions of their arguments' values.
_UNDEFINED = ("empty", "as_strided", "resize_", "jiterator")
_OUR_FAULTS = ("first-use check", "planning it raised", "a trial step raised")


def operators():
    return [
        op
        for op in op_db
        if not any(word in op.name for word in _UNDEFINED)
        and any(op.supports_dtype(dtype, "cpu") for dtype in DTYPES)
    ]


def samples_of(op, dtype, device="cpu"):
    if not op.supports_dtype(dtype, device):
        return []
    torch.manual_seed(0)
    found = [(s.input, s.args, s.kwargs) for s in op.sample_inputs(device, dtype)]
    if op.name == "masked.prod":
        # For an infinite factor the loop divides inf by inf, and scan gives the true gradient.
        found = [sample for sample in found if sample[0].isfinite().all()]
    return [sample for sample in found if _is_usable(sample)]


def _is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def _is_usable(sample):
    tensors = [leaf for leaf in tree_leaves(sample) if isinstance(leaf, torch.Tensor)]
    return tensors and all(t.layout == torch.strided and t.numel() < 20000 for t in tensors)


def _over_steps(tensor, strided, flips):
    """Scaling keeps most samples in their domain. The strides are those of a batch-first input."""
    if tensor.is_floating_point() or tensor.is_complex():
        steps = [tensor * (1 - t / 16) for t in range(STEPS)]
    else:
        steps = [
            tensor.flip(-1) if t == 1 and flips and tensor.dim() else tensor for t in range(STEPS)
        ]
    dim = min(strided, tensor.dim())
    return torch.stack(steps, dim).movedim(dim, 0)


def _summary(results, rows):
    """One real number for each row, which every finite element reaches."""
    total = 0
    for result in results:
        real = (result.real + result.imag / 2 if result.is_complex() else result).double()
        real = torch.where(real.abs() < 1e100, real, 0)
        by_row = real.dim() and len(real) == rows
        total = total + (real.reshape(rows, real.numel() // rows).sum(1) if by_row else real.sum())
    return total


def _tied(tensor, h, by_rows):
    """It then depends on the state, whose numbers are exact, so that no tie can break."""
    h = h.reshape(-1, *[1] * (tensor.dim() - 1)) if by_rows else h[0]
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor * h.to(tensor.dtype)
    return torch.where(h > 0, tensor, torch.zeros_like(tensor))


def recurrence(op, sample, place, strided, flips):
    """Returns a function from the weights to the step, the weights, the state and the inputs."""
    flat, structure = tree_flatten(sample)
    slots = [i for i, leaf in enumerate(flat) if isinstance(leaf, torch.Tensor)]
    tensors = [flat[i].detach().clone() for i in slots]
    by_rows = place == "on rows" and tensors[0].dim() and len(tensors[0]) > 1
    rows = len(tensors[0]) if by_rows else 1

    def make(weights):
        def step(states, xs):
            (h,), given = states, list(weights or xs)
            if place not in ("before", "weight"):
                given[0] = _tied(given[0], h, by_rows)
            leaves = list(flat)
            for slot, tensor in zip(slots, given, strict=True):
                leaves[slot] = tensor
            first, args, kwargs = tree_unflatten(leaves, structure)
            results = tree_leaves(op.op(first, *args, **kwargs))
            results = [result for result in results if isinstance(result, torch.Tensor)]
            new = h * 0.9375
            if place != "after" and results:
                summary = _summary(results, rows) * (xs[0] if weights else 1)
                new = new + (summary - summary.detach()) / 64
            return [new], results

        return step

    kind = {"dtype": torch.float64, "device": tensors[0].device}
    if place == "weight":
        weights, xs = tensors, [torch.linspace(1, 2, STEPS, **kind)]
    else:
        weights, xs = [], [_over_steps(tensor, strided, flips) for tensor in tensors]
    return make, weights, [torch.ones(rows, **kind)], xs


def _outcome(run, learned):
    results = tree_leaves(run())
    parts = [torch.view_as_real(r.resolve_conj()) if r.is_complex() else r for r in results]
    generator = torch.Generator().manual_seed(0)
    # Scaling each result alike keeps the gradients of svd and eig well defined.
    weights = [torch.randn(p.shape, generator=generator, dtype=torch.float64) for p in parts]
    terms = [(p.cpu() * w).sum() for p, w in zip(parts, weights, strict=True) if p.requires_grad]
    grads = [torch.zeros_like(tensor) for tensor in learned]
    if terms and learned:
        grads = torch.autograd.grad(sum(terms), learned, allow_unused=True, materialize_grads=True)
    return results, grads


def _expected(op, sample, place, strided):
    """The recurrence and its outcome in the loop, with as much varying as the operator accepts."""
    for flips, differentiate in itertools.product((True, False), repeat=2):
        make, weights, init, xs = recurrence(op, sample, place, strided, flips)
        given = [t for t in (*weights, *init, *xs) if _is_inexact(t) and differentiate]
        learned = [tensor.requires_grad_() for tensor in given]
        before = [tensor.detach().clone() for tensor in (*weights, *xs)]
        with contextlib.suppress(Exception):
            noise = _state_of_noise(init[0].device)
            outcome = _outcome(lambda: loop(make(weights), init, xs), learned)  # noqa: B023
            is_random = not noise.equal(_state_of_noise(init[0].device)) or "seed" in _source_of(op)
            torch.testing.assert_close([*weights, *xs], before, equal_nan=True, rtol=0, atol=0)
            return None if is_random else (make, weights, init, xs, learned, outcome)
    return None


def _state_of_noise(device):
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _source_of(op):
    return " ".join(getattr(getattr(op.op, "__code__", None), "co_names", ()))


def compare(op, sample, place, interpreted, strided, traced=False):
    """Raises on a difference. Otherwise it returns "planned", "loop", or "none" for no case."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not (case := _expected(op, sample, place, strided)):
            return "none"
        make, weights, init, xs, learned, expected = case

        def scan():
            if traced:
                return cr.scan(make(weights), init, xs)
            return explicit_scan(
                ExplicitStep(make), Operands(weights, ()), init, xs, None, None, False
            )

        notes = []
        with (
            listening(notes.append),
            contextlib.nullcontext() if interpreted else without_interpreter(),
            warnings.catch_warnings(record=True) as told,
        ):
            warnings.simplefilter("always")
            found = _outcome(scan, learned)
    for warning in told:
        assert not any(words in str(warning.message) for words in _OUR_FAULTS), warning.message
    # The coarsest dtype in the step bounds the agreement, since sums over steps are reordered.
    dtypes = {tensor.dtype.to_real() for tensor in (*expected[0], *xs, *weights)}
    allowed = max(_TOLERANCES.get(dtype, 0) for dtype in (*dtypes, torch.float64))
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        tolerance = allowed if theirs.is_floating_point() or theirs.is_complex() else 0
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    planned = not notes[-1].startswith("Not native")
    given = {tensor.untyped_storage().data_ptr() for tensor in (*weights, *init, *xs)}
    for result in found[0] if planned else ():
        assert not result.numel() or result.untyped_storage().data_ptr() not in given, "an alias"
    return "planned" if planned else "loop"


def cases_of(op, seed, device="cpu"):
    """Every sample in float64 or the first dtype that the operator has, and a few in the others."""
    choice = random.Random(f"{seed} {op.full_name}")
    by_dtype = [samples for dtype in DTYPES if (samples := samples_of(op, dtype, device))]
    if not by_dtype:
        return []
    main = by_dtype[0] * -(-len(VARIANTS) // len(by_dtype[0]))
    variants = itertools.cycle(choice.sample(VARIANTS, len(VARIANTS)))
    cases = [(sample, *next(variants)) for sample in main]
    for samples in by_dtype[1:]:
        cases += [(choice.choice(samples), place, True) for place in PLACES[:4]]
    return [(*case, choice.randrange(4)) for case in cases]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most", type=int, help="take at most so many cases of each operator")
    parser.add_argument("--traced", action="store_true", help="capture each step with Dynamo")
    parser.add_argument("--mapped", action="store_true", help="put every sample under vmap")
    parser.add_argument("--kernels", action="store_true", help="run CUDA kernels, on the emulator")
    parser.add_argument("--device", default="cpu", help="cuda runs the kernels on a GPU")
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "OF"))
    options, counts = parser.parse_args(), collections.Counter()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for op in operators()[options.part[0] :: options.part[1]]:
        if options.words and not any(word in op.full_name for word in options.words):
            continue
        counts["operators"] += 1
        cases = list(enumerate(cases_of(op, options.seed, options.device)))
        if options.kernels or options.device != "cpu":
            cases = [(i, case) for i, case in cases if case[2]]
        for index, case in random.Random(0).sample(cases, min(len(cases), options.most or 10**9)):
            case = (case[0], "before", False, case[3]) if options.mapped else case
            try:
                with emulator.installed() if options.kernels else contextlib.nullcontext():
                    counts[compare(op, *case, traced=options.traced)] += 1
            except (Exception, emulator.Fault) as error:
                counts["FAILED"] += 1
                print(
                    op.full_name, index, case[1:], " ".join(repr(error).split())[:300], flush=True
                )
    print(dict(counts))
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main())
