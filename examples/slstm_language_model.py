"""Trains a hand-written sLSTM (Beck et al. 2024) twice from one seed: with scan and with a loop."""

from collections.abc import Callable
from typing import Any

import torch
from characters import generate, text_and_steps, train
from python_loop import python_loop
from torch import Tensor, nn

import torch_cudnnrnn as cr

EMBEDDING, HIDDEN, HEADS = 32, 128, 4


class LanguageModel(nn.Module):
    def __init__(self, scan: Callable[..., Any], alphabet_size: int) -> None:
        super().__init__()
        self.scan, width = scan, HIDDEN // HEADS
        self.embed = nn.Embedding(alphabet_size, EMBEDDING)
        self.from_input = nn.Linear(EMBEDDING, 4 * HIDDEN)
        self.recurrent = nn.Parameter(torch.randn(HEADS, width, 4, width) / HIDDEN**0.5)
        self.predict = nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, alphabet_size))

    def step(self, state: tuple[Tensor, ...], from_input: Tensor) -> Any:
        h, c, n, m = state
        from_state = torch.einsum("bki,kigo->bgko", h.view(len(h), HEADS, -1), self.recurrent)
        i, f, z, o = (from_input.view(-1, 4, HIDDEN) + from_state.flatten(2)).unbind(1)
        # The gates are exponential, and m keeps them in range.
        decay = m + nn.functional.logsigmoid(f)
        m = torch.maximum(i, decay)
        i, f = torch.exp(i - m), torch.exp(decay - m)
        c, n = f * c + i * z.tanh(), f * n + i
        h = o.sigmoid() * c / n
        return (h, c, n, m), h

    def forward(self, characters: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        state = state or (torch.zeros(characters.shape[1], HIDDEN),) * 4
        state, output = self.scan(self.step, state, self.from_input(self.embed(characters)))
        return self.predict(output), state


def main() -> None:
    print("A hand-written cell under scan, beside its Python loop")
    text, alphabet, steps = text_and_steps(__doc__, 600)
    models = []
    for name, scan in (("scan", cr.scan), ("Python loop", python_loop)):
        torch.manual_seed(0)
        models.append(LanguageModel(scan, len(alphabet)))  # type: ignore[arg-type]
        train(name, models[-1], text, steps)
    print(f"\nWritten by the first:\n\n{generate(models[0], text[:20], alphabet)}\n")


if __name__ == "__main__":
    main()
