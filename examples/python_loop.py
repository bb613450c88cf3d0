"""The plain Python loop that `scan` replaces. The other examples compare against it."""

from typing import Any

import torch
from torch import Tensor


def python_loop(step: Any, state: Any, xs: Tensor) -> tuple[Any, Tensor]:
    ys = []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    return state, torch.stack(ys)
