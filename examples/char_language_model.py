"""Trains a character-level language model twice from one seed: on our LSTM and on torch.nn's."""

import argparse
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from tqdm import tqdm

import torch_cudnnrnn as cr

WINDOW, BATCH, EMBEDDING, HIDDEN = 64, 16, 32, 192


class LanguageModel(nn.Module):
    def __init__(self, lstm: type[nn.Module], alphabet_size: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(alphabet_size, EMBEDDING)
        self.lstm = lstm(EMBEDDING, HIDDEN)
        self.predict = nn.Linear(HIDDEN, alphabet_size)

    def forward(self, characters: Tensor, state: object = None) -> tuple[Tensor, object]:
        output, state = self.lstm(self.embed(characters), state)
        return self.predict(output), state


def train(name: str, model: LanguageModel, text: Tensor, steps: int) -> tuple[float, float]:
    """Returns the mean loss of the last steps, and the seconds taken."""
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    losses, start = [], time.perf_counter()
    for _ in (progress := tqdm(range(steps), desc=f"{name:14}", ncols=90)):
        window = text[
            torch.arange(WINDOW + 1)[:, None] + torch.randint(len(text) - WINDOW, (BATCH,))
        ]
        loss = nn.functional.cross_entropy(
            model(window[:-1])[0].flatten(0, 1), window[1:].flatten()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        progress.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
    return statistics.mean(losses[-50:]), time.perf_counter() - start


@torch.inference_mode()
def generate(model: LanguageModel, prompt: Tensor, length: int) -> list[int]:
    written, given, state = prompt.tolist(), prompt, None
    for _ in range(length):
        logits, state = model(given, state)
        given = torch.multinomial((logits[-1] / 0.7).softmax(0), 1)
        written.append(int(given))
    return written


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own documentation")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    try:
        source = (
            arguments.text.read_text("utf-8-sig", "replace")
            if arguments.text
            else "\n".join(topics.values())
        )
    except OSError as error:
        parser.error(str(error))
    if len(source) <= WINDOW or arguments.steps < 1:
        parser.error(f"expected more than {WINDOW} characters of text, and at least one step")

    alphabet = sorted(set(source))
    index = {character: i for i, character in enumerate(alphabet)}
    text = torch.tensor([index[character] for character in source])
    print(f"{len(text):,} characters, {len(alphabet)} different ones")

    models, outcomes = {}, {}
    for name, lstm in (("torch_cudnnrnn", cr.LSTM), ("torch.nn", nn.LSTM)):
        torch.manual_seed(0)
        models[name] = LanguageModel(lstm, len(alphabet))
        outcomes[name] = train(name, models[name], text, arguments.steps)
    print()
    for name, (loss, seconds) in outcomes.items():
        print(f"{name:14}  loss {loss:.4f}  {seconds:5.1f} s")
    print("\nWritten by the model that trained on torch_cudnnrnn:\n")
    print("".join(alphabet[i] for i in generate(models["torch_cudnnrnn"], text[:20], 400)))


if __name__ == "__main__":
    main()
