"""Writes a new folder of stored data for tests/test_stored.py. Run it on the oldest torch."""

import argparse
from pathlib import Path

import numpy as np
import torch

import torch_cudnnrnn as cr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="for example tests/data/stored/v2; must not exist"
    )
    folder = parser.parse_args().folder
    folder.mkdir(parents=True)

    torch.manual_seed(0)
    lstm = cr.LSTM(
        4, 4, 2, bidirectional=True, proj_size=3, input_mode="skip_input", cell_clip=(-0.2, 0.3)
    )
    modules = {"lstm": lstm, "gru": cr.GRU(4, 3, bias=False), "rnn": cr.RNN(4, 5, 2, "relu")}
    x = torch.randn(5, 3, 4, dtype=torch.float64, requires_grad=True)
    steps = {"lengths": torch.tensor([5, 0, 3]), "resets": torch.rand(5, 3) < 0.3}
    expected: dict[str, object] = {"x": x.detach(), **steps}
    for name, module in modules.items():
        output, state = module.double()(x, **steps)
        results = [output, *(state if name == "lstm" else [state])]
        expected[name] = [
            r.detach() for r in results + list(torch.autograd.grad(output.square().sum(), x))
        ]

    program = torch.export.export(lstm, (x.detach(),), steps)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, folder / "program.pt2")
    torch.save(expected, folder / "expected.pt")
    torch.save(modules, folder / "modules.pt")
    torch.save(lstm.state_dict(), folder / "state_dict.pt")
    np.save(folder / "flat.npy", cr.interop.to_flat(lstm))


if __name__ == "__main__":
    main()
