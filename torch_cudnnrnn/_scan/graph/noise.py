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

_GAMMA_TRIES = 8  # All of them fail less than once in 10^10 draws, which then gives the mode.
# Beyond these, the work that our methods waste outweighs a call of torch's at each step.
_MOST_GAMMAS, _MOST_RACES = 512, 4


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
        number = self.args[0] if self.method == "random_" and len(self.args) == 2 else number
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
    exact = _exact(x)
    return (_like(draw, exact, "uniform_") < exact).to(x.dtype)


def normal(draw: Drawer, mean: Any, deviation: Any = 1.0, *shape: Any, **options: Any) -> Any:
    tensors = [given for given in (mean, deviation) if isinstance(given, Tensor)]
    if not tensors or (not isinstance(deviation, Tensor) and not deviation >= 0):
        return NotImplemented
    if isinstance(deviation, Tensor):
        require(deviation >= 0, "normal: expected a standard deviation of at least 0")
    return mean + deviation * _like(draw, torch.broadcast_tensors(*tensors)[0], "normal_")


def _exact(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def integers(draw: Drawer, *args: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """Takes the arguments of randint, whose shape is last, or of randint_like."""
    like, *bounds = args if isinstance(args[0], Tensor) else (args[-1], *args[:-1])
    if any(isinstance(bound, Tensor) for bound in bounds):
        return NotImplemented
    like = like if isinstance(like, Tensor) else torch.empty(like, dtype=torch.int64, device="cpu")
    return draw(
        Draw(
            "random_",
            (0, *bounds)[-2:],
            tuple(like.shape),
            dtype or like.dtype,
            device or like.device,
        )
    )


def multinomial(draw: Drawer, weights: Tensor, count: int, replacement: bool = False) -> Any:
    """Each category waits an exponential time at its own rate, and the first to end is drawn."""
    if weights.dim() not in (1, 2) or not weights.is_floating_point() or not weights.numel():
        return NotImplemented
    if count < 1 or (count > weights.shape[-1] and not replacement):
        return NotImplemented
    if replacement and count > _MOST_RACES:
        return NotImplemented
    rates = _exact(weights).unsqueeze(-2)
    is_valid = ((rates >= 0) & (rates < torch.inf)).all(-1) & (rates > 0).any(-1)
    require(is_valid, "multinomial: expected finite weights of at least 0, and one above 0")
    rates = rates / rates.amax(-1, keepdim=True)  # so that no speed overflows
    rates = rates.expand(*weights.shape[:-1], count if replacement else 1, -1)
    speeds = torch.where(rates > 0, rates / -_like(draw, rates, "uniform_").log(), -1)
    return speeds.argmax(-1) if replacement or count == 1 else speeds.topk(count)[1].squeeze(-2)


def gamma(draw: Drawer, concentration: Tensor) -> Any:
    """Marsaglia and Tsang's method, which accepts at least 95% of its tries."""
    if concentration.numel() > _MOST_GAMMAS:
        return NotImplemented
    alpha = _exact(concentration)
    mode = torch.where(alpha < 1, alpha + 1, alpha) - 1 / 3
    tries = mode.expand(_GAMMA_TRIES, *mode.shape).movedim(0, -1)
    normals, uniforms = (_like(draw, tries, method) for method in ("normal_", "uniform_"))
    cubes = (1 + normals / (9 * tries).sqrt()) ** 3
    accepts = uniforms.log() < normals * normals / 2 + tries * (1 - cubes + cubes.log())
    first = accepts & (accepts.to(alpha.dtype).cumsum(-1) == 1)
    found = mode * torch.where(accepts.any(-1), torch.where(first, cubes, 0).sum(-1), 1)
    found = torch.where(
        alpha < 1, found * (1 - _like(draw, alpha, "uniform_")) ** (1 / alpha), found
    )
    return found.to(concentration.dtype).clamp(min=torch.finfo(concentration.dtype).tiny)


def dirichlet(draw: Drawer, concentration: Tensor) -> Any:
    """Small concentrations give gammas that only float64 can tell apart."""
    if concentration.numel() > _MOST_GAMMAS:
        return NotImplemented
    parts, limits = gamma(draw, concentration.double()), torch.finfo(concentration.dtype)
    shares = (parts / parts.sum(-1, keepdim=True)).to(concentration.dtype)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2)
