"""Names a captured step by what it computes, so that a compiler's cache cannot mix two up."""

import hashlib
import operator
import secrets
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from .numbers import example, symbols_in

# What these compute is settled by the versions that torch's caches are keyed on already.
_KNOWN_PACKAGES = ("torch", "torch_cudnnrnn", "operator", "_operator", "math", "builtins")
_THIS_PROCESS = secrets.token_hex(8)


def content_name(module: fx.GraphModule) -> str:
    return hashlib.sha256("\n".join(_lines(module)).encode()).hexdigest()[:32]


def _lines(module: fx.GraphModule) -> Iterator[str]:
    numbers = {node: f"%{number}" for number, node in enumerate(module.graph.nodes)}
    for node in numbers:
        value = example(node)
        arguments = fx.node.map_arg((node.args, node.kwargs), numbers.__getitem__)
        # How a step is captured and generalised depends on the examples too.
        yield f"{node.op} {arguments} {type(value).__name__} {[*map(str, symbols_in(value))]}"
        yield f"{getattr(value, 'dtype', '')} {getattr(value, 'shape', '')}"
        yield node.meta.get("stack_trace") or ""  # so that a warning names the right line
        if node.op in ("get_attr", "call_module"):
            held = operator.attrgetter(node.target)(module)
            yield from _lines(held) if isinstance(held, fx.GraphModule) else [_identity(held)]
        else:
            yield node.target if isinstance(node.target, str) else _identity(node.target)


def _identity(thing: Any) -> str:
    """Whatever is not plainly a library's function is told apart by its address."""
    owner, name = getattr(thing, "__module__", None) or "", getattr(thing, "__name__", "")
    is_named = not isinstance(thing, Tensor) and owner.partition(".")[0] in _KNOWN_PACKAGES
    if is_named and (
        owner.startswith("torch.ops") or getattr(sys.modules.get(owner), name, None) is thing
    ):
        return f"{owner}.{name}"
    return f"{_THIS_PROCESS} {id(thing)}"
