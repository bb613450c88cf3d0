"""The Python numbers in a graph that Dynamo traced: floats that change, and sizes."""

import operator
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)
# As Dynamo prints it. A division, a minimum or a size that depends on data has other characters.
_POLYNOMIAL = re.compile(r"[\ds*+\-() ]+")


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def is_number(node: fx.Node) -> bool:
    return isinstance(example(node), _NUMBERS)


def host_arithmetic(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """The nodes that compute with the operands' floats alone, as `math.exp(-1 / tau)` does.

    Python evaluates them at each call, so a plan sees only their results.
    """
    known = {node for node in nodes if node.op == "placeholder" and is_number(node)}
    found = {node for node in known if not isinstance(example(node), (torch.SymInt, int))}
    for node in nodes:
        reads_an_operand = (node.op, node.target) == ("call_method", "item") and (
            node.all_input_nodes[0].op == "placeholder"
        )
        on_numbers = node.all_input_nodes and known.issuperset(node.all_input_nodes)
        if reads_an_operand or (on_numbers and (is_number(node) or _is_assertion(node))):
            known.add(node)
            is_size = isinstance(example(node), torch.SymInt) and found.isdisjoint(
                node.all_input_nodes
            )
            if reads_an_operand or not is_size:
                found.add(node)
    return [node for node in nodes if node in found and node.op != "placeholder"]


def _is_assertion(node: fx.Node) -> bool:
    return "_assert" in str(node.target) or getattr(node.target, "__name__", "") == "_check"


def can_be_a_tensor(number: fx.Node, users: Iterable[fx.Node]) -> bool:
    """Whether a float only meets arithmetic, where a tensor of no dimensions does the same. Then an
    annealed one needs no new plan."""

    def allows(user: fx.Node) -> bool:
        others = [example(node) for node in user.all_input_nodes]
        return user.target in _ARITHMETIC and any(
            isinstance(t, Tensor) and t.is_floating_point() and t.dim() > 0 for t in others
        )

    return isinstance(example(number), torch.SymFloat) and all(map(allows, users))


def symbols_in(value: Any) -> Iterator[Any]:
    """The numbers in an example, or in its shapes, that Dynamo does not take for constants."""
    if isinstance(value, (tuple, list, Tensor)):
        for item in value.shape if isinstance(value, Tensor) else value:
            yield from symbols_in(item)
    elif isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        yield value


def is_made_of(value: Any, sizes: Container[str]) -> bool:
    """Whether it is one of these sizes, or a shape that has only them and constants."""
    if isinstance(value, torch.Size):
        return all(type(size) is int or is_made_of(size, sizes) for size in value)
    return isinstance(value, torch.SymInt) and str(value) in sizes


def as_text(value: Any) -> Any:
    """A size or a shape, with Dynamo's text in place of each symbol."""
    if isinstance(value, torch.Size):
        return tuple(map(as_text, value))
    return str(value) if isinstance(value, torch.SymInt) else value


def from_text(text: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(text, tuple):
        return torch.Size([from_text(item, sizes) for item in text])
    return sizes.get(text, text)


def are_polynomial(nodes: Iterable[fx.Node]) -> bool:
    """Whether sizes meet nothing but sums and products here. Code that Dynamo did not look into,
    such as the gradient of a user's operator, could do anything with them."""
    for node in nodes:
        for number in symbols_in(example(node)):
            if not isinstance(number, torch.SymInt) or not _POLYNOMIAL.fullmatch(str(number)):
                return False
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(node.graph.owning_module)  # type: ignore[arg-type]
            inner = held.graph.nodes if isinstance(held, fx.GraphModule) else ()
            if not are_polynomial(n for n in inner if not _is_float(n)):
                return False
        elif node.op == "call_function" and not _is_torchs(node.target):
            return False
    return True


def _is_float(node: fx.Node) -> bool:
    """A float that comes from outside is an operand, and is no function of the sizes."""
    return node.op == "placeholder" and isinstance(example(node), torch.SymFloat)


def _is_torchs(function: Any) -> bool:
    owner = getattr(function, "__module__", None) or "torch"
    if owner.startswith("torch._ops.") or owner.startswith("torch.ops."):
        return owner.split(".")[2] in ("aten", "prims", "higher_order")
    is_wrapper = "trampoline" in getattr(function, "__name__", "")
    return not is_wrapper and owner.partition(".")[0] in ("torch", "_operator", "math", "builtins")
