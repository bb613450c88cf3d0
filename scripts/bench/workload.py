"""Shapes to measure, and the calls that run them on a torch module."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

Run = Callable[[], Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    cell: str  # LSTM, GRU, RNN_TANH or RNN_RELU
    steps: int
    batch: int
    input: int
    hidden: int
    layers: int = 1
    bidirectional: bool = False
    modes: Sequence[str] = ("infer", "train")
    batch_first: bool = False
    dropout: float = 0.0
    proj: int = 0
    dtype: str = "float32"
    device: str = "cpu"

    def layer(self, package: Any, **options: Any) -> nn.RNNBase:
        """From torch.nn or torch_cudnnrnn, with the same weights."""
        name, _, nonlinearity = self.cell.partition("_")
        options |= {"nonlinearity": nonlinearity.lower()} if nonlinearity else {}
        options |= {"proj_size": self.proj} if self.proj else {}
        torch.manual_seed(0)
        layer: nn.RNNBase = getattr(package, name)(
            *(self.input, self.hidden, self.layers),
            bidirectional=self.bidirectional,
            batch_first=self.batch_first,
            dropout=self.dropout,
            **options,
        )
        return layer.to(self.device, getattr(torch, self.dtype))

    def random(self, *shape: int) -> Tensor:
        generator = torch.Generator().manual_seed(math.prod(shape))
        return torch.randn(shape, generator=generator).to(self.device, getattr(torch, self.dtype))

    def sequence(self, width: int) -> Tensor:
        leading = (self.batch, self.steps) if self.batch_first else (self.steps, self.batch)
        return self.random(*leading, width)

    def states(self) -> list[Tensor]:
        widths = [self.proj or self.hidden, self.hidden][: 2 if self.cell == "LSTM" else 1]
        return [self.random(self.layers * (1 + self.bidirectional), self.batch, w) for w in widths]

    def ragged_lengths(self) -> Tensor:
        return torch.linspace(self.steps, self.steps / 4, self.batch).round().long().clamp(min=1)

    def flops(self, mode: str) -> float:
        """Of the matrix products alone."""
        tokens = int(self.ragged_lengths().sum()) if mode == "ragged" else self.steps * self.batch
        weights = sum(w.numel() for w in self.layer(nn).parameters() if w.dim() == 2)
        return 2.0 * tokens * weights * (1 if mode == "infer" else 3)

    def runner(self, layer: nn.Module, mode: str, **keywords: Any) -> Run:
        """Inference, or forward and all gradients. The caller sets `grad_mode(mode)`."""
        x, states = self.sequence(self.input), self.states()
        hx = tuple(states) if len(states) == 2 else states[0]
        if mode == "infer":
            layer.eval()
            return lambda: layer(x, hx, **keywords)[:1]

        grad = self.sequence((1 + self.bidirectional) * (self.proj or self.hidden))
        given: Any = x
        if mode == "ragged":
            given = pack_padded_sequence(x, self.ragged_lengths(), self.batch_first)
            x, grad = (
                given.data,
                pack_padded_sequence(grad, self.ragged_lengths(), self.batch_first).data,
            )
        leaves = [tensor.requires_grad_() for tensor in (x, *states)] + list(layer.parameters())

        def train() -> Sequence[Tensor]:
            output = layer(given, hx, **keywords)[0]
            output = output.data if mode == "ragged" else output
            return output, *torch.autograd.grad(output, leaves, grad)

        return train


def grad_mode(mode: str) -> Any:
    return torch.inference_mode(mode == "infer")


def load_workloads(names: Sequence[str] = ()) -> list[Workload]:
    entries = json.loads(Path(__file__).with_name("workloads.json").read_text())
    known = {entry["name"]: Workload(**entry) for entry in entries}
    if set(names) - set(known):
        raise SystemExit(f"expected shapes from {', '.join(known)}, got {', '.join(names)}")
    return [known[name] for name in names or known]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def check_values(label: str, run: Run, expected: Run, tolerance: float = 1e-4) -> None:
    outcomes = []
    for function in (run, expected):
        torch.manual_seed(0)
        outcomes.append([_widened(torch.as_tensor(result).detach()) for result in function()])
    for found, truth in zip(*outcomes, strict=True):
        error = (found - truth).norm() / truth.norm().clamp(min=1e-300)
        if not error <= tolerance:
            raise RuntimeError(f"{label} differs from its peer by {error:.1e}")
