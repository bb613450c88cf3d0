"""Gives trial steps random numbers of their own, and keeps them from asserting on a device.

Saving and restoring torch's generator would make other threads draw the same numbers twice.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ..._core.private import Onlooker
from .device_assertions import try_on_host
from .nodes import flattened
from .noise import Draw
from .operators import draws_nothing, from_draws, is_impure, is_random


class TrialNoise(Onlooker):
    def __init__(self) -> None:
        super().__init__()
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(op, args, kwargs or {})

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        return self._generators[device]

    def _draw(self, draw: Draw) -> Tensor:
        noise = torch.empty(draw.shape, dtype=draw.dtype, device=draw.device)
        return getattr(noise, draw.method)(*draw.args, generator=self._generator(noise.device))

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try_on_host(op, args, kwargs)
        is_pure = not is_impure(op) or draws_nothing(op, args)
        if is_pure or op.namespace in ("torch_cudnnrnn", "higher_order"):
            return op(*args, **kwargs)
        tensors = [given for given in flattened(args) if isinstance(given, Tensor)]
        device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
        if is_random(op) and device.type != "meta":
            if (result := from_draws(op, args, kwargs, self._draw)) is not NotImplemented:
                return result
            given = [a for a in args if not isinstance(a, torch.Generator)]
            # The operator may have no form that takes a generator. A true error comes again below.
            with contextlib.suppress(RuntimeError):
                return op.overloadpacket(*given, **kwargs | {"generator": self._generator(device)})
        others = [] if device.type in ("cpu", "meta") else [device]
        with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
            return op(*args, **kwargs)
