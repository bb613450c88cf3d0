"""Problems for the tests: how they are drawn, built, run, and what they are held against."""

import contextlib
import copy
import dataclasses
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

import torch_cudnnrnn as cr
from torch_cudnnrnn._core.native import ops
from torch_cudnnrnn._frontend import route, stack
from torch_cudnnrnn._reference.rnn import reference

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)

CELLS = ["lstm", "gru", "rnn_tanh", "rnn_relu"]
# Inductor writes and compiles C++ for a graph with torch's own arithmetic, which takes seconds.
COMPILERS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
LAYOUTS = ["dense", "transposed", "sliced", "misaligned"]


def make_layer(cell, *args, package=cr, **options):
    if cell.startswith("rnn"):
        return package.RNN(*args, nonlinearity=cell[4:], **options)
    return getattr(package, cell.upper())(*args, **options)


def make_cell(cell, *args, package=cr, **options):
    torch.manual_seed(0)
    if cell.startswith("rnn"):
        return package.RNNCell(*args, nonlinearity=cell[4:], **options).double()
    return getattr(package, f"{cell.upper()}Cell")(*args, **options).double()


def relaid(tensor, layout):
    """The same values, elsewhere in memory."""
    if layout == "transposed" and tensor.dim() > 1:
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "sliced":
        return torch.cat([tensor, tensor + 1], -1)[..., : tensor.shape[-1]]
    if layout == "misaligned":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    return tensor


def as_list(hx):
    return list(hx) if isinstance(hx, (tuple, list)) else [hx]


def flat(results):
    return [results[0], *as_list(results[1])]


@contextlib.contextmanager
def running_stacks_by(run):
    """Sends every call of a built-in stack to run(call), those of the short route too."""
    with (
        mock.patch.object(stack, "_run", lambda runner, call: run(call)),
        mock.patch.object(route, "_fits_engine_operators", lambda *_: False),
    ):
        yield


def on_reference():
    return running_stacks_by(reference)


@contextlib.contextmanager
def threaded(threads, team=0, block=0):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    ops.cpu_force_plan(team, block)
    try:
        yield
    finally:
        ops.cpu_force_plan(0, 0)
        torch.set_num_threads(before)


def assert_same(found, expected, tolerance=1e-10):
    """Structures, shapes and dtypes must match. Devices need not, as oracles run on the CPU."""
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


def assert_near_exact(found, dtype, exact, tolerance):
    """Holds results that must all be of `dtype` against an oracle that computed in a wider one."""
    assert {tensor.dtype for tensor in tree_leaves(found)} == {dtype}
    assert_same(*tree_map(torch.Tensor.double, (found, exact)), tolerance)


def with_gradients(results, inputs):
    """The results, then the gradients of a fixed loss on all of them."""
    loss = sum(
        (
            r
            * torch.arange(r.numel(), dtype=torch.float64, device=r.device)
            .view(r.shape)
            .cos()
            .to(r.dtype)
        ).sum()
        for r in results
    )
    return [*results, *torch.autograd.grad(loss, inputs)]


@dataclasses.dataclass(frozen=True)
class Case:
    cell: str = "lstm"
    steps: int = 4
    batch: int = 3
    input_size: int = 5
    hidden: int = 6
    layers: int = 2
    bidirectional: bool = True
    bias: bool = True
    batch_first: bool = False
    dropout: float = 0.0
    proj: int = 0
    skip: bool = False
    clip: tuple | None = None
    has_hx: bool = True
    lengths: tuple | None = None
    packed: bool = False
    reset_rate: float = 0.0
    layout: str = "dense"
    weight_layout: str = "dense"
    used: tuple = (True, True, True)  # which results the loss reads
    seed: int = 0

    @property
    def torch_can_express(self):
        ragged = self.lengths is not None and not self.packed
        return not (self.skip or self.clip or self.reset_rate or ragged)

    def layer(self, package=cr, device="cpu", dtype=torch.float64):
        options = {"proj_size": self.proj} if self.proj else {}
        options |= {"input_mode": "skip_input"} if self.skip else {}
        options |= {"cell_clip": self.clip} if self.clip else {}
        torch.manual_seed(self.seed)
        layer = make_layer(
            *(self.cell, self.input_size, self.hidden, self.layers),
            package=package,
            bias=self.bias,
            batch_first=self.batch_first,
            dropout=self.dropout,
            bidirectional=self.bidirectional,
            **options,
        )
        for weight in layer.to(device, dtype).parameters():
            weight.data = relaid(weight.data, self.weight_layout)
        return layer

    def inputs(self, device="cpu", dtype=torch.float64):
        """x, then the initial states."""
        generator = torch.Generator().manual_seed(self.seed)
        leading = (self.batch, self.steps) if self.batch_first else (self.steps, self.batch)
        widths = [self.proj or self.hidden, self.hidden][: 2 if self.cell == "lstm" else 1]
        shapes = [(*leading, self.input_size)]
        shapes += [
            (self.layers * (1 + self.bidirectional), self.batch, w) for w in widths if self.has_hx
        ]
        drawn = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
        return [relaid(tensor, self.layout).requires_grad_() for tensor in drawn]

    def keywords(self, device="cpu"):
        keywords = {}
        if self.lengths is not None:
            keywords["lengths"] = torch.tensor(self.lengths, dtype=torch.int64)
        if self.reset_rate:
            generator = torch.Generator().manual_seed(self.seed + 1)
            resets = torch.rand(self.steps, self.batch, generator=generator) < self.reset_rate
            keywords["resets"] = (resets.t() if self.batch_first else resets).to(device)
        return keywords

    def call(self, layer, x, *states):
        """The output, padded, and the final states."""
        hx = None if not states else states[0] if len(states) == 1 else states
        keywords = self.keywords(x.device)
        if not self.packed:
            return flat(layer(x, hx, **keywords))
        lengths = keywords.pop("lengths")
        in_order = list(self.lengths) == sorted(self.lengths, reverse=True)
        x, *resets = (
            pack_padded_sequence(tensor, lengths, self.batch_first, enforce_sorted=in_order)
            for tensor in (x, *keywords.values())
        )
        output, *finals = flat(layer(x, hx, **dict(zip(keywords, resets, strict=True))))
        return [pad_packed_sequence(output, self.batch_first, total_length=self.steps)[0], *finals]

    def run(self, layer):
        """The results and every gradient."""
        weight = next(layer.parameters())
        inputs = self.inputs(weight.device, weight.dtype)
        torch.manual_seed(self.seed)
        results = self.call(layer, *inputs)
        generator = torch.Generator().manual_seed(self.seed + 2)
        grads = [
            relaid(torch.randn(r.shape, generator=generator).to(r), self.layout) for r in results
        ]
        chosen = [i for i in range(len(results)) if self.used[i]] or [0]
        return results + list(
            torch.autograd.grad(
                [results[i] for i in chosen],
                [*inputs, *layer.parameters()],
                [grads[i] for i in chosen],
                materialize_grads=True,
            )
        )

    def expected(self, device="cpu"):
        """From torch.nn where it can express the case, else from the reference."""
        # On a GPU torch.nn draws its dropout masks from cuDNN's generator.
        if self.torch_can_express and not (self.dropout and device != "cpu"):
            return self.run(self.layer(nn))
        with on_reference():
            return self.run(self.layer(device=device))


# Sizes on both sides of every vector, tile and thread-slice boundary.
_WIDE = st.one_of(st.integers(1, 9), st.sampled_from([15, 16, 17, 24, 31, 32, 33, 48, 50, 65, 130]))


@st.composite
def cases(draw, small=False, dropout=True):
    width = st.integers(1, 4) if small else _WIDE
    cell, hidden = draw(st.sampled_from([*CELLS, "lstm"])), draw(width)
    steps = draw(st.integers(1, 4 if small else 9))
    batch = draw(
        st.integers(1, 3) if small else st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 26])
    )
    layers, rarely = (
        draw(st.integers(1, 2 if small else 3)),
        st.sampled_from([False, False, False, True]),
    )
    skip, lstm = draw(rarely), cell == "lstm"
    form = draw(st.sampled_from(["full", "full", "lengths", "packed"]))
    lengths = st.lists(st.integers(int(form == "packed"), steps), min_size=batch, max_size=batch)
    return Case(
        cell=cell,
        steps=steps,
        batch=batch,
        input_size=hidden if skip else draw(width),
        hidden=hidden,
        layers=layers,
        bidirectional=draw(st.booleans()),
        bias=not draw(rarely),
        batch_first=draw(st.booleans()),
        dropout=0.3 if dropout and layers > 1 and draw(rarely) else 0.0,
        proj=draw(st.integers(1, hidden - 1)) if lstm and hidden > 1 and draw(st.booleans()) else 0,
        skip=skip,
        clip=(-0.4, 0.3) if lstm and draw(rarely) else None,
        has_hx=not draw(rarely),
        lengths=None if form == "full" else tuple(draw(lengths)),
        packed=form == "packed",
        reset_rate=draw(st.sampled_from([0.0, 0.0, 0.0, 0.3, 0.6])),
        layout=draw(st.sampled_from(LAYOUTS)),
        weight_layout=draw(st.sampled_from(["dense", *LAYOUTS])),
        used=draw(
            st.sampled_from([(1, 1, 1), (1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 1, 1)])
        ),
        seed=draw(st.integers(0, 10**6)),
    )


# Threads, then the team size and block length to force; a team of 0 leaves the planner its choice.
plans = st.tuples(
    st.sampled_from([1, 2, 3, 4, 6]), st.integers(0, 3), st.sampled_from([1, 5, 16, 300])
)

# Between them these use every cell, layers, both directions, projection, lengths and resets.
SAMPLES = {
    "lstm": Case(),
    "lstm-proj-lengths-resets": Case(proj=3, lengths=(2, 4, 0), reset_rate=0.3, batch_first=True),
    "gru-lengths-resets": Case("gru", lengths=(3, 1, 4), reset_rate=0.3, has_hx=False),
    "rnn-lengths-resets": Case("rnn_tanh", lengths=(4, 2, 3), reset_rate=0.3),
}


class Model(nn.Module):
    """A parent that takes and returns plain tensors, as exporters and tracers want."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, h=None, c=None, lengths=None, resets=None):
        extras = {k: v for k, v in (("lengths", lengths), ("resets", resets)) if v is not None}
        return tuple(flat(self.layer(x, h if c is None else (h, c), **extras)))


def model_arguments(case, device="cpu", dtype=torch.float64):
    """Keyword arguments for a Model."""
    return dict(zip("xhc", case.inputs(device, dtype), strict=False)) | case.keywords(device)


def run_model(model, arguments):
    inputs = [tensor for tensor in arguments.values() if tensor.requires_grad]
    return with_gradients(model(**arguments), [*inputs, *model.parameters()])


def expected_of_model(model, arguments):
    with on_reference():
        return run_model(copy.deepcopy(model), arguments)


def resized(case, steps, batch):
    lengths = case.lengths and tuple((5 * i + 1) % (steps + 1) for i in range(batch))
    return dataclasses.replace(case, steps=steps, batch=batch, lengths=lengths)


def dynamic_axes(case, arguments):
    """Where the steps and the batch lie in each of a Model's arguments."""
    sequence = dict(enumerate(["batch", "steps"] if case.batch_first else ["steps", "batch"]))
    axes = {"x": sequence, "resets": sequence, "lengths": {0: "batch"}}
    return {name: axes.get(name, {1: "batch"}) for name in arguments}


def description(case):
    """The sizes and keywords that the flat functions take."""
    direction = "bidirectional" if case.bidirectional else "unidirectional"
    input_mode = "skip_input" if case.skip else "linear_input"
    options = {
        "rnn_mode": case.cell,
        "input_mode": input_mode,
        "direction": direction,
        "num_proj": case.proj,
    }
    return (case.layers, case.hidden, case.input_size), options
