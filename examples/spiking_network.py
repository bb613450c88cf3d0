"""Trains a recurrent network of spiking neurons twice from one seed: with scan and with a loop.

Each class is a fixed order in which the input channels fire. A sample jitters those times and adds
stray spikes. Every channel fires equally often in every class, so only timing tells them apart.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from python_loop import python_loop
from torch import Tensor, nn

import torch_cudnnrnn as cr

STEPS, CHANNELS, NEURONS, CLASSES, BATCH = 100, 20, 96, 10, 32
FIRING_TIMES = torch.rand(CLASSES, CHANNELS, generator=torch.Generator().manual_seed(0)) * 60 + 20


def samples(count: int) -> tuple[Tensor, Tensor]:
    labels = torch.randint(CLASSES, (count,))
    times = (FIRING_TIMES[labels] + 6 * torch.randn(count, CHANNELS)).round().clamp(0, STEPS - 1)
    spikes = torch.arange(STEPS)[:, None, None] == times
    return (spikes | (torch.rand(spikes.shape) < 0.01)).float(), labels


class Spike(torch.autograd.Function):
    """A step function, with the gradient of a smooth one."""

    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad / (1 + 5 * ctx.saved_tensors[0].abs()) ** 2


class Network(nn.Module):
    def __init__(self, scan: Callable[..., Any]) -> None:
        super().__init__()
        self.scan = scan
        self.from_input, self.recurrent = (
            nn.Linear(CHANNELS, NEURONS),
            nn.Linear(NEURONS, NEURONS, False),
        )
        self.leak, self.read_out = (
            nn.Parameter(torch.full((NEURONS,), 2.0)),
            nn.Linear(NEURONS, CLASSES),
        )

    def step(self, state: tuple[Tensor, Tensor], drive: Tensor) -> Any:
        voltage, spikes = state
        voltage = (
            self.leak.sigmoid() * voltage * (1 - spikes.detach()) + drive + self.recurrent(spikes)
        )
        spikes = Spike.apply(voltage - 1)
        return (voltage, spikes), spikes

    def forward(self, inputs: Tensor) -> Tensor:
        rest = torch.zeros(inputs.shape[1], NEURONS)
        spikes = self.scan(self.step, (rest, rest), 2 * self.from_input(inputs))[1]
        return self.read_out(10 * spikes.mean(0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    steps = parser.parse_args().steps
    for name, scan in (("scan", cr.scan), ("Python loop", python_loop)):
        torch.manual_seed(0)
        network = Network(scan)  # type: ignore[arg-type]
        optimizer, start = (
            torch.optim.Adam(network.parameters(), 3e-3, fused=True),
            time.perf_counter(),
        )
        for _ in range(steps):
            inputs, labels = samples(BATCH)
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs), labels).backward()
            optimizer.step()
        seconds = time.perf_counter() - start
        with torch.no_grad():
            inputs, labels = samples(1000)
            right = (network(inputs).argmax(1) == labels).float().mean()
        print(f"{name:12}  accuracy {right:.3f}  {seconds:5.1f} s")


if __name__ == "__main__":
    main()
