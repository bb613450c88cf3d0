"""Trains a character-level language model twice from one seed: on our LSTM and on torch.nn's."""

import torch
from characters import generate, text_and_steps, train
from torch import Tensor, nn

import torch_cudnnrnn as cr

EMBEDDING, HIDDEN = 32, 192


class LanguageModel(nn.Module):
    def __init__(self, lstm: type[nn.Module], alphabet_size: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(alphabet_size, EMBEDDING)
        self.lstm = lstm(EMBEDDING, HIDDEN)
        self.predict = nn.Linear(HIDDEN, alphabet_size)

    def forward(self, characters: Tensor, state: object = None) -> tuple[Tensor, object]:
        output, state = self.lstm(self.embed(characters), state)
        return self.predict(output), state


def main() -> None:
    print("A drop-in LSTM beside torch.nn's")
    text, alphabet, steps = text_and_steps(__doc__, 1200)
    models = []
    for name, lstm in (("torch_cudnnrnn", cr.LSTM), ("torch.nn", nn.LSTM)):
        torch.manual_seed(0)
        models.append(LanguageModel(lstm, len(alphabet)))
        train(name, models[-1], text, steps)
    print(f"\nWritten by the first:\n\n{generate(models[0], text[:20], alphabet)}\n")


if __name__ == "__main__":
    main()
