"""Calls a module once, and reports what ran each of its recurrent layers, cells and scans."""

import collections
import contextlib
import inspect
import textwrap
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.utils.rnn import PackedSequence

from .._core.listening import is_listening, listening, note
from .._scan.trees import leaves, leaves_like, rebuild
from . import route
from .conversion import is_recurrent, own_class
from .undoing import undone_afterwards

_UNSEEN = "Was not called from Python: it is unused, or part of a scan's step or of compiled code."


def explain_module(
    module: nn.Module, args: Any, kwargs: Any, scan_layer: type[nn.Module]
) -> str | None:
    """Returns None if the module is a step of scan, and the arguments are its `init` and `xs`.

    `scan_layer` is the class Recurrent, which this module lies too low to import.
    """
    as_for_a_step = _init_and_xs(args, kwargs)
    may_be_a_step = bool(as_for_a_step) and not (
        is_recurrent(module) or isinstance(module, scan_layer)
    )
    hearing = _Hearing(module, scan_layer)
    try:
        result = hearing.call(args, kwargs, counts_steps=may_be_a_step)
    except Exception:
        if may_be_a_step and _is_step(module, *as_for_a_step):
            return None
        raise
    may_be_a_step = may_be_a_step and not hearing.ran_a_sequence and _is_pair(result)
    return None if may_be_a_step and _is_step(module, *as_for_a_step) else hearing.report()


def _init_and_xs(args: Any, kwargs: Any) -> tuple[Any, ...]:
    """Returns nothing unless the arguments are these two, by position or under these names."""
    names = ("init", "xs")[len(args) :]
    own = {"source"} if isinstance(kwargs.get("source"), bool) else set()  # explain's, for a step
    fits = len(args) <= 2 and kwargs.keys() - own == set(names)
    return (*args, *[kwargs[name] for name in names]) if fits else ()


def _is_pair(result: Any) -> bool:
    return isinstance(result, (tuple, list)) and len(result) == 2


def _is_step(module: nn.Module, init: Any, xs: Any) -> bool:
    """Whether the module maps `init` and the first of `xs` to a state like `init` and an output."""
    with undone_afterwards(module, init, xs) as (_, init, xs), listening(None):
        try:
            first = [x[0] for x in leaves("xs", xs)]
            result = module(init, rebuild(xs, iter(first)))
            if not first or not _is_pair(result):
                return False
            pairs = zip(leaves("init", init), leaves_like("state", init, result[0]), strict=True)
            return all(old.shape == new.shape for old, new in pairs)
        except Exception:
            return False


class _Hearing:
    """Collects the notes of one call, each under the module that was running when it was made."""

    def __init__(self, model: nn.Module, scan_layer: type[nn.Module]) -> None:
        self._model, self._scan_layer = model, scan_layer
        self._modules = dict(model.named_modules())
        self._names = {id(module): name for name, module in self._modules.items()}
        self._notes = {name: collections.Counter[str]() for name in self._modules}
        self._notes_before_call: dict[str, int] = {}
        self._scanned_by = {
            self._names[id(inner)]: name
            for name, module in self._modules.items()
            if isinstance(module, scan_layer)
            for inner in module.modules()
            if is_recurrent(inner)
        }
        self.ran_a_sequence = False  # It is set by a scan, and by a layer with several steps.

    def call(self, args: Any, kwargs: Any, counts_steps: bool) -> Any:
        with contextlib.ExitStack() as stack:
            _, args, kwargs = stack.enter_context(undone_afterwards(self._model, args, kwargs))
            for name, module in self._modules.items():
                if self._needs_hooks(name, module, counts_steps):
                    stack.enter_context(module.register_forward_pre_hook(self._before_forward))
                    stack.enter_context(module.register_forward_hook(self._after_forward))
            stack.enter_context(listening(self._hear))
            return self._model(*args, **kwargs)

    def _needs_hooks(self, name: str, module: nn.Module, counts_steps: bool) -> bool:
        """Hooks are kept to the fewest, since Dynamo traces a hooked module anew."""
        if not is_recurrent(module) or isinstance(module, ScriptModule) or name in self._scanned_by:
            return False
        makes_its_own_notes = type(module).forward.__module__.startswith("torch_cudnnrnn.")
        return not makes_its_own_notes or (counts_steps and isinstance(module, nn.RNNBase))

    def _hear(self, text: str) -> None:
        """Finds the running module on Python's stack, which needs no hook on every module."""
        frame, name = inspect.currentframe(), None
        while frame is not None and name is None:
            if frame.f_code.co_varnames[:1] == ("self",):
                name = self._names.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        self._notes[name or ""][text] += 1
        self.ran_a_sequence |= not is_recurrent(self._modules[name or ""])

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        if is_listening() and (name := self._names.get(id(module))) is not None:
            self._notes_before_call[name] = self._notes[name].total()
            self.ran_a_sequence |= isinstance(module, nn.RNNBase) and _step_count(module, args) > 1

    def _after_forward(self, module: nn.Module, args: Any, result: Any) -> None:
        """A call that made no note reached no code of ours."""
        if not is_listening() or (name := self._names.get(id(module))) is None:
            return
        if self._notes[name].total() > self._notes_before_call[name]:
            return
        if type(module).forward.__module__ != nn.LSTM.__module__:
            note("Runs on its class's own forward, which reached none of our kernels.")
        elif not all(weight.is_cpu for weight in module.parameters()):
            route.note_route(route.TORCH_KERNELS, "it is torch.nn's and not on the CPU")
        elif isinstance(module, nn.RNNCell):
            route.note_route(route.TORCH_KERNELS, "accelerate would make this cell no quicker")
        else:
            route.note_route(route.TORCH_KERNELS, "it is torch.nn's and accelerate is off")

    def report(self) -> str:
        sections = []
        for name, module in self._modules.items():
            if paragraphs := self._paragraphs(name, module):
                kind = getattr(module, "original_name", own_class(module).__name__)
                body = textwrap.indent("\n".join(paragraphs), "  ")
                sections.append(f"{name or 'the model'} ({kind})\n{body}")
        model = own_class(self._model).__name__
        return "\n".join(sections) or f"{model} has no recurrent layer or cell, and ran no scan."

    def _paragraphs(self, name: str, module: nn.Module) -> list[str]:
        paragraphs = []
        if (owner := self._scanned_by.get(name)) is not None and self._notes[owner]:
            paragraphs.append(f"Is part of the step that {owner or 'the model'} scans.")
        for text, count in self._notes[name].items():
            first, newline, rest = text.partition("\n")
            paragraphs.append(text if count == 1 else f"{first} ({count} times){newline}{rest}")
        if paragraphs or not (is_recurrent(module) or isinstance(module, self._scan_layer)):
            return paragraphs
        if isinstance(module, ScriptModule):
            return ["Is TorchScript, which calls torch's operators out of Python's sight."]
        return [_UNSEEN]


def _step_count(layer: nn.RNNBase, args: Any) -> int:
    """Returns 0 for an input that is malformed or was passed by keyword."""
    input = args[0] if args else None
    if isinstance(input, PackedSequence):
        return len(input.batch_sizes)
    if not isinstance(input, Tensor) or input.is_nested or input.dim() != 3:
        return 0
    return input.shape[1 if layer.batch_first else 0]
