"""Random numbers. Those that depend on no tensor are drawn for many steps at once.

A rule gets a function that makes a draw, then the operator's arguments. It returns the operator's
result, made of such draws, or NotImplemented.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.native import ops
from ..._core.private import assert_in_graph
from ..sizes import Sizes, resolved


class Draw(NamedTuple):
    method: str  # the method of Tensor that fills it
    args: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def example(self) -> Tensor:
        """Numbers that it could draw, made without the generator."""
        number = (
            sum((*self.args, *(0, 1)[len(self.args) :])) / 2 if self.method == "uniform_" else 1
        )
        return torch.full(self.shape, number, dtype=self.dtype, device=self.device)

    def for_steps(self, steps: int, sizes: Sizes) -> Tensor:
        shape, args = (steps, *resolved(self.shape, sizes)), resolved(self.args, sizes)
        is_mask = self.method == "bernoulli_"
        is_unit = self.method == "uniform_" and not args and self.dtype.itemsize >= 4
        if self.device.type == "cpu" and not self.dtype.is_complex and (is_mask or is_unit):
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))
            probability = (*args, 0.5)[0] if is_mask else None
            noise = ops.draw_noise.default(shape, probability, seed, self.dtype == torch.float64)
            return noise.to(self.dtype)
        noise = torch.empty(shape, dtype=self.dtype, device=self.device)
        return getattr(noise, self.method)(*args)


Drawer = Callable[[Draw], Tensor]


def _like(draw: Drawer, tensor: Tensor, method: str, *parameters: Any) -> Tensor:
    return draw(Draw(method, parameters, tuple(tensor.shape), tensor.dtype, tensor.device))


def require(condition: Tensor, message: str) -> None:
    """Stands for a check that torch's own kernel would have made."""
    assert_in_graph(condition.all(), message)


def filling(method: str) -> Callable[..., Any]:
    def rule(draw: Drawer, x: Tensor, *parameters: Any) -> Any:
        if any(isinstance(parameter, Tensor) for parameter in parameters):
            return NotImplemented
        return x.copy_(_like(draw, x, method, *parameters))

    return rule


def making(method: str) -> Callable[..., Any]:
    """Makes the rule of a factory, which takes a shape or a tensor to resemble."""

    def rule(draw: Drawer, like: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
        like = like if isinstance(like, Tensor) else torch.empty(like, device="cpu")
        return draw(Draw(method, (), tuple(like.shape), dtype or like.dtype, device or like.device))

    return rule


def dropout(draw: Drawer, x: Tensor, rate: float, training: Any) -> Any:
    if training is False or rate >= 1:
        return NotImplemented
    kept = _like(draw, x, "bernoulli_", 1 - rate)
    return x * (kept / (1 - rate)), kept.bool()


def bernoulli(draw: Drawer, x: Tensor, probability: Any = None) -> Any:
    if isinstance(probability, Tensor):
        return NotImplemented
    if probability is not None:
        return _like(draw, x, "bernoulli_", probability)
    require((x >= 0) & (x <= 1), "bernoulli: expected probabilities from 0 to 1")
    exact = x.to(torch.promote_types(x.dtype, torch.float32))
    return (_like(draw, exact, "uniform_") < exact).to(x.dtype)


def normal(draw: Drawer, mean: Any, deviation: Any = 1.0, *shape: Any, **options: Any) -> Any:
    tensors = [given for given in (mean, deviation) if isinstance(given, Tensor)]
    if not tensors or (not isinstance(deviation, Tensor) and not deviation >= 0):
        return NotImplemented
    if isinstance(deviation, Tensor):
        require(deviation >= 0, "normal: expected a standard deviation of at least 0")
    return mean + deviation * _like(draw, torch.broadcast_tensors(*tensors)[0], "normal_")
