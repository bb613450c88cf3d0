"""Compares each loop with its scan in float64, then times both in float32. Prints Markdown."""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from bench.timing import Contender, heading, row, summary, time_in_turn
from bench.workload import check_values
from torch.utils._pytree import tree_leaves

import torch_cudnnrnn as cr

from . import LIBRARIES, Pair

_THREADS, _ROUNDS = 2, 5


def _runs(make: Callable[[], Pair], training: bool, exact: bool, scan: Any) -> tuple[Any, Any]:
    torch.set_default_dtype(torch.float64 if exact else torch.float32)
    torch.manual_seed(0)
    pair = make()
    weights = [weight for weight in pair.weights if weight.requires_grad]
    if exact and pair.noisy:
        pair.noisy.eval()

    def run(forward: Callable[[], Any]) -> Any:
        with torch.set_grad_enabled(training):
            results = [torch.as_tensor(result) for result in tree_leaves(forward())]
        if not training:
            return results
        loss = sum(result.square().sum() for result in results if result.requires_grad)
        grads = torch.autograd.grad(loss, weights, materialize_grads=True)  # type: ignore[arg-type]
        return [*results, torch.cat([grad.flatten() for grad in grads])]

    return lambda: run(lambda: pair.scanned(scan)), lambda: run(pair.own)


def _is_native(make: Callable[[], Pair], training: bool) -> bool:
    """Raises if the values differ, whichever way scan runs."""
    strict = functools.partial(cr.scan, strict=True)
    try:
        check_values("scan", *_runs(make, training, True, strict), 1e-8)
        _runs(make, training, False, strict)[0]()  # A library may have other code for float32.
    except RuntimeError as error:
        if "strict=True" not in str(error):
            raise
        print(error, file=sys.stderr)
        check_values("scan", *_runs(make, training, True, cr.scan), 1e-8)
        return False
    return True


def _speed_up(make: Callable[[], Pair], training: bool) -> float:
    ours, own = _runs(make, training, False, cr.scan)
    contenders = {
        "ours": [Contender(ours, _THREADS)],
        "own": [Contender(own, n) for n in (1, _THREADS)],
    }
    seconds = time_in_turn(contenders, _ROUNDS)
    return seconds["own"] / seconds["ours"]


def main() -> None:
    warnings.filterwarnings("ignore", "scan runs this step as")
    heading("Libraries' own loops against scan", "module", "native", "inference", "training")
    natives, ratios = [], []
    for library in sys.argv[1:] or LIBRARIES:
        for name, make in importlib.import_module(f"{__package__}.{library}_loops").CASES.items():
            modes = [False, True] if list(make().weights) else [False]
            natives.append(False not in [_is_native(make, training) for training in modes])
            found = [_speed_up(make, training) for training in modes]
            ratios += found
            cells = [f"{ratio:.1f}x" for ratio in found] + [""]
            row(f"{library} {name}", "yes" if natives[-1] else "no", *cells[:2])
    print(f"\nNative: {sum(natives)} of {len(natives)}. Speed: {summary(ratios)}.")


main()
