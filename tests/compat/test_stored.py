"""What users stored with an earlier release still opens. Never rewrite a folder in data/stored."""

from pathlib import Path

import numpy as np
import pytest
import torch
from cases import assert_same, flat

import torch_cudnnrnn as cr

FOLDERS = sorted((Path(__file__).parents[1] / "data/stored").iterdir())
pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=[folder.name for folder in FOLDERS])


def check(folder, name, run):
    record = torch.load(folder / "expected.pt")
    x = record["x"].requires_grad_()
    results = flat(run(x, record["lengths"], record["resets"]))
    assert_same([*results, *torch.autograd.grad(results[0].square().sum(), x)], record[name])


def test_state_dict(folder):
    layer = cr.LSTM(
        4, 4, 2, bidirectional=True, proj_size=3, input_mode="skip_input", cell_clip=(-0.2, 0.3)
    )
    layer.double().load_state_dict(torch.load(folder / "state_dict.pt"))
    check(folder, "lstm", lambda x, lengths, resets: layer(x, lengths=lengths, resets=resets))


@pytest.mark.parametrize("name", ["lstm", "gru", "rnn"])
def test_pickled_module(folder, name):
    layer = torch.load(folder / "modules.pt", weights_only=False)[name]
    check(folder, name, lambda x, lengths, resets: layer(x, lengths=lengths, resets=resets))


def test_other_pickled_modules(folder):
    if folder.name == "v1":
        pytest.skip("the first release had none of these")
    records = torch.load(folder / "other_modules.pt", weights_only=False)
    for module, x, expected in records.values():
        assert_same(module(x), expected)
    assert isinstance(records["converted subclass"][0], cr.GRU)


def test_flat_vector(folder):
    options = {"direction": "bidirectional", "num_proj": 3, "input_mode": "skip_input"}
    layer = cr.interop.from_flat(np.load(folder / "flat.npy"), 2, 4, 4, **options)
    layer.cell_clip = (-0.2, 0.3)
    check(folder, "lstm", lambda x, lengths, resets: layer(x, lengths=lengths, resets=resets))


def test_exported_program(folder):
    program = torch.export.load(folder / "program.pt2").module()
    check(folder, "lstm", lambda x, lengths, resets: program(x, lengths=lengths, resets=resets))


@pytest.mark.slow
def test_exported_program_under_aot_inductor(folder, tmp_path):
    record, program = torch.load(folder / "expected.pt"), torch.export.load(folder / "program.pt2")
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    run = torch._inductor.aoti_load_package(path)
    results = run(record["x"], lengths=record["lengths"], resets=record["resets"])
    assert_same(flat(results), record["lstm"][:3])


def test_frozen_modules(folder, isa):
    if folder.name == "v1":
        pytest.skip("there was no freeze yet")
    records = torch.load(folder / "frozen.pt", weights_only=False)
    for (_, precision), (source, frozen, state, x, expected) in records.items():
        anew = cr.freeze(source, precision=precision)
        if (folder.name, precision) != ("v4", "int8"):  # which rounded the input's matrix too
            assert_same(anew.state_dict(), state, 0)  # whatever the instruction set
        anew.load_state_dict(state)
        assert_same([frozen(x), anew(x)], [expected] * 2, 1e-5)
    *_, x, expected = records["lstm", "int8"]
    assert_same(torch.export.load(folder / "frozen.pt2").module()(x), expected, 1e-5)
