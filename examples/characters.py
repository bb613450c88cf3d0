"""What the two language models share: a text, a training loop and sampling.

It needs `pip install charset-normalizer tqdm`, which `make demo` does for you.
"""

import argparse
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import charset_normalizer
import torch
from torch import Tensor, nn
from tqdm import tqdm

import torch_cudnnrnn as cr

WINDOW, BATCH = 64, 16


def read_text(path: Path) -> str:
    """Reads Unicode or Windows-1252, as Notepad saves them, with either kind of line end."""
    encodings = ["utf_8", "utf_16", "utf_32", "cp1252"]
    if (
        text := charset_normalizer.from_path(path, threshold=1, cp_isolation=encodings).best()
    ) is None:
        raise OSError(f"{path} is not a text in Unicode or Windows-1252")
    return str(text).replace("\r\n", "\n")


def text_and_steps(description: str | None, steps: int) -> tuple[Tensor, list[str], int]:
    """From the command line: the text as numbers, its alphabet, and the steps to train."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own documentation")
    parser.add_argument("--steps", type=int, default=steps)
    arguments = parser.parse_args()
    try:
        source = read_text(arguments.text) if arguments.text else "\n".join(topics.values())
    except OSError as error:
        parser.error(str(error))
    if len(source) <= WINDOW or arguments.steps < 1:
        parser.error(f"expected more than {WINDOW} characters of text, and at least one step")
    alphabet = sorted(set(source))
    index = {character: i for i, character in enumerate(alphabet)}
    print(f"{len(source):,} characters, {len(alphabet)} different ones")
    return torch.tensor([index[character] for character in source]), alphabet, arguments.steps


def train(name: str, model: nn.Module, text: Tensor, steps: int) -> None:
    """Prints the mean loss of the last steps, and the time taken."""
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    losses, start = [], time.perf_counter()
    # With disable=None there is a bar only on a terminal.
    for _ in (progress := tqdm(range(steps), f"{name:14}", ncols=90, leave=False, disable=None)):
        window = text[
            torch.arange(WINDOW + 1)[:, None] + torch.randint(len(text) - WINDOW, (BATCH,))
        ]
        logits = model(window[:-1])[0]
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), window[1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        progress.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
    print(
        f"{name:14}  loss {statistics.mean(losses[-50:]):.4f}  {time.perf_counter() - start:5.1f} s"
    )


@torch.inference_mode()
def generate(model: nn.Module, prompt: Tensor, alphabet: list[str], length: int = 300) -> str:
    def step(carried: Any, _: None) -> Any:
        logits, state = carried
        character = torch.multinomial((logits[-1] / 0.7).softmax(1), 1)
        return model(character, state), character

    logits, state = model(prompt[:, None], None)
    written = cr.scan(step, (logits[-1:], state), length=length)[1]
    return "".join(alphabet[i] for i in [*prompt.tolist(), *written.flatten().tolist()])
