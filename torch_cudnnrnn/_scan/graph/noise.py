"""Random numbers. Those that depend on no tensor are drawn before the loop, for all steps."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.native import ops
from ..._core.private import for_scan
from .nodes import is_random, name_of


class Draw(NamedTuple):
    method: str  # of Tensor, which fills it
    args: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def for_steps(self, steps: int) -> Tensor:
        shape = (steps, *self.shape)
        if self.method == "bernoulli_" and self.device.type == "cpu":
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))
            mask = ops.draw_mask.default(
                shape, (*self.args, 0.5)[0], seed, self.dtype == torch.float64
            )
            return mask.to(self.dtype)  # type: ignore[no-any-return]
        noise = torch.empty(shape, dtype=self.dtype, device=self.device)
        return getattr(noise, self.method)(*self.args)  # type: ignore[no-any-return]


_FILLS = ("bernoulli_", "uniform_", "normal_", "exponential_", "cauchy_", "log_normal_", "random_")
_FACTORIES = {"rand": "uniform_", "randn": "normal_"}


def from_draws(op: Any, args: Any, kwargs: Any, draw: Callable[[Draw], Tensor]) -> Any:
    """The result of a random operation, made from plain draws. NotImplemented if it cannot be."""

    def like(tensor: Tensor, method: str, *parameters: Any) -> Tensor:
        dtype, device = kwargs.get("dtype") or tensor.dtype, kwargs.get("device") or tensor.device
        return draw(Draw(method, parameters, tuple(tensor.shape), dtype, device))

    name, has_tensors = name_of(op), any(isinstance(arg, Tensor) for arg in args[1:])
    if kwargs.get("generator") is not None:
        return NotImplemented
    if name in _FILLS and not has_tensors:
        return args[0].copy_(like(args[0], name, *args[1:]))
    if name in _FACTORIES:
        return like(torch.empty(args[0], device="cpu"), _FACTORIES[name])
    if name.removesuffix("_like") in _FACTORIES:
        return like(args[0], _FACTORIES[name.removesuffix("_like")])
    if name == "native_dropout" and args[2] is not False and args[1] < 1:
        kept = like(args[0], "bernoulli_", 1 - args[1])
        return args[0] * (kept / (1 - args[1])), kept.bool()
    if name == "bernoulli" and len(args) == 2 and not has_tensors:
        return like(args[0], "bernoulli_", args[1])
    if name == "bernoulli" and len(args) == 1:
        exact = args[0].to(torch.promote_types(args[0].dtype, torch.float32))
        return (like(exact, "uniform_") < exact).to(args[0].dtype)
    if name == "normal" and (tensors := [arg for arg in args if isinstance(arg, Tensor)]):
        mean, deviation = (*args, 1.0)[:2]
        return mean + deviation * like(torch.broadcast_tensors(*tensors)[0], "normal_")
    return NotImplemented


class Replay(for_scan("TorchDispatchMode") or object):  # type: ignore[misc,valid-type]
    """Gives a step the random numbers that it had before, in the order in which it asks."""

    def __init__(self, numbers: Iterator[Tensor]) -> None:
        super().__init__()
        self._numbers = numbers

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_random(op):
            return op(*args, **kwargs)
        result = from_draws(op, args, kwargs, lambda draw: next(self._numbers).clone())
        return next(self._numbers).clone() if result is NotImplemented else result


def forked_generator(arguments: Any) -> Any:
    """Leaves the generators of the CPU and of the first tensor's device as it found them."""
    device = next((a.device for a in arguments if isinstance(a, Tensor)), torch.device("cpu"))
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)
