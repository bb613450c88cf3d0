"""The graph that Dynamo makes of a step, between two markers, and how to run it."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from ..errors import NotNativeError, users_line
from ..python_loop import FlatStep, Tensors


@torch.compiler.allow_in_graph
def enter(states: Any, xs: Any, lengths: Any, resets: Any, reverse: bool, strict: bool) -> Any:
    """Marks a scan's arguments, and gives stand-ins for one step's.

    Dynamo drops a custom backward whose inputs need no gradient, as a first state may not.
    """
    grad = torch.is_grad_enabled()
    stand_ins = [s.new_zeros(s.shape, requires_grad=grad and s.is_floating_point()) for s in states]
    slices = [x[0] for x in xs]
    return tuple(t.clone(memory_format=torch.contiguous_format) for t in (*stand_ins, *slices))


@torch.compiler.allow_in_graph
def leave(new: Any, ys: Any, x: Tensor) -> Any:
    """Marks a step's results, and gives stand-ins for the scan's."""
    stacked = [y.expand(x.shape[0], *y.shape) for y in ys]
    return tuple(t.clone(memory_format=torch.contiguous_format) for t in (*new, *stacked))


class Operands(NamedTuple):
    """What the step closes over, at this call."""

    tensors: list[Tensor]
    numbers: tuple[Any, ...]  # a plan holds for one value of each


def _one_hot(index: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's reads the indices on the host to check them. This one raises as well."""
    if num_classes < 0:
        return functional.one_hot(index)
    return index.new_zeros(*index.shape, num_classes).scatter(-1, index.unsqueeze(-1), 1)


def _group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Torch's decomposition goes by strides."""
    if not input.is_cpu:
        return functional.group_norm(input, num_groups, weight, bias, eps)
    groups, each = input.reshape(len(input), num_groups, -1), (-1, *[1] * (input.dim() - 2))
    y = functional.layer_norm(groups, groups.shape[2:], eps=eps).reshape(input.shape)
    y = y if weight is None else y * weight.reshape(each)
    return y if bias is None else y + bias.reshape(each)


_SUBSTITUTES: dict[Any, Any] = {functional.one_hot: _one_hot, functional.group_norm: _group_norm}
# By a word in the name of a node's target.
_OBSTACLES = {
    "register_hook": "it registers a hook",
    "_saved_tensors_hooks_disable": "it uses torch.func",
    "_numpy.random": "it draws from NumPy's generator",
}
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)


def _line_of(node: fx.Node) -> str:
    return users_line(re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or ""))


def _is_item(node: fx.Node) -> bool:
    return (
        node.op == "call_method"
        and node.target == "item"
        and node.all_input_nodes[0].op == "placeholder"
    )


def _can_stay_a_tensor(number: fx.Node) -> bool:
    """Whether a float only meets arithmetic, where a tensor of no dimensions does the same. Then an
    annealed one needs no new plan."""

    def allows(user: fx.Node) -> bool:
        if user.target not in _ARITHMETIC:
            return False
        if isinstance(user.meta.get("example_value"), torch.SymFloat):
            return _can_stay_a_tensor(user)
        others = [
            node.meta.get("example_value") for node in user.all_input_nodes if node is not number
        ]
        return any(isinstance(t, Tensor) and t.is_floating_point() and t.dim() > 0 for t in others)

    sources = [node.meta.get("example_value") for node in number.all_input_nodes]
    is_double = all(getattr(source, "dtype", torch.float64) == torch.float64 for source in sources)
    return is_double and all(map(allows, number.users))


def _goes_as_a_tensor(operand: fx.Node) -> bool:
    """Torch 2.16 hands a step the float itself, where earlier ones read it from a tensor."""
    example = operand.meta["example_value"]
    return isinstance(example, Tensor) or (
        isinstance(example, torch.SymFloat) and _can_stay_a_tensor(operand)
    )


def _as_tensor(operand: Any) -> Tensor:
    return (
        operand
        if isinstance(operand, Tensor)
        else torch.tensor(operand, dtype=torch.float64, device="cpu")
    )


def _keep_custom_gradients_differentiable(module: fx.GraphModule) -> None:
    """Dynamo writes no_grad around a custom backward, which would lose second derivatives."""
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", "") == "autograd_function_apply":
            backward = getattr(module, node.args[1].target)
            for inner in list(backward.graph.nodes):
                if getattr(inner.target, "__name__", "") == "_set_grad_enabled":
                    backward.graph.erase_node(inner)
            backward.recompile()


def _without_idle_sizes(nodes: list[fx.Node]) -> list[fx.Node]:
    """Checking shapes leaves arithmetic on sizes behind, which makes operands of its tensors."""
    idle: set[fx.Node] = set()
    for node in reversed(nodes):
        is_size = node.target in ("size", operator.getitem) or isinstance(
            node.meta.get("example_value"), (torch.SymInt, torch.SymBool, bool, int)
        )
        if is_size and idle.issuperset(node.users):
            idle.add(node)
    return [node for node in nodes if node not in idle]


class StepGraph:
    def __init__(self, module: fx.GraphModule) -> None:
        _keep_custom_gradients_differentiable(module)
        self.module, self.plans = module, dict[Any, Any]()
        nodes = list(module.graph.nodes)
        self._enter = next(node for node in nodes if node.target is enter)
        self._leave = next(node for node in reversed(nodes) if node.target is leave)
        self._body = _without_idle_sizes(
            [n for n in nodes[: nodes.index(self._leave)] if n.op != "placeholder"]
        )
        self._lines = {node: _line_of(node) for node in self._body}
        self._placeholders = [node for node in nodes if node.op == "placeholder"]
        self._returned = nodes[-1].args[0]

        self._items = {node for node in self._body if _is_item(node) and _can_stay_a_tensor(node)}
        used: dict[fx.Node, None] = {}
        for node in self._body:
            if node is not self._enter:
                used |= dict.fromkeys(node.all_input_nodes)
        fx.node.map_arg(self._leave.args[:2], used.setdefault)
        operands = [(node, i) for i, node in enumerate(self._placeholders) if node in used]
        self._tensors = [pair for pair in operands if _goes_as_a_tensor(pair[0])]
        self._numbers = [pair for pair in operands if pair not in self._tensors]
        # Of the tensors, from the end: a plan holds for one value of each of these too.
        self.read: list[int] = []
        self.obstacle = ""
        self.draws_in_python = any(
            node.name.startswith("random_value_") for node in self._placeholders
        )

    def stack_traces(self) -> str:
        return "\n".join(node.meta.get("stack_trace") or "" for node in self._body)

    def operands(self, given: Sequence[Any]) -> Operands:
        numbers = tuple([given[i] for _, i in self._numbers])
        return Operands([_as_tensor(given[i]) for _, i in self._tensors], numbers)

    def arguments(self, given: Sequence[Any]) -> Any:
        """Those of `enter`."""
        values = dict(zip(self._placeholders, given, strict=True))
        return fx.node.map_arg(self._enter.args, values.__getitem__)

    def in_returned_order(self, results: Tensors) -> tuple[Tensor, ...]:
        return tuple(results[node.args[1]] for node in self._returned)

    def stand_ins(self, given: Sequence[Any]) -> tuple[Tensor, ...]:
        """With the shapes of the scan's results. Fake tensors have no numbers to read."""
        tensors, numbers = self.operands(given)
        tensors = [
            t if t.dim() or not t.is_cpu else torch.tensor(0.5, device="cpu").to(t.dtype)
            for t in tensors
        ]
        states, xs = self.arguments(given)[:2]
        return leave(*self.step(tensors, numbers)(states, [x[0] for x in xs]), xs[0])  # type: ignore[no-any-return]

    def check(self) -> None:
        if self.obstacle:
            raise NotNativeError(self.obstacle)
        if self.draws_in_python:
            raise NotNativeError("it draws from Python's random module")
        for i, node in enumerate(self._body):
            function = getattr(node.target, "f", node.target)  # Dynamo wraps NumPy's
            target = f"{getattr(function, '__module__', '')} {function}"
            for word, reason in _OBSTACLES.items():
                if word in target:
                    lines = filter(None, map(self._lines.get, self._body[i:]))
                    raise NotNativeError(reason, next(lines, ""))

    def step(
        self,
        tensors: Tensors,
        numbers: Sequence[Any],
        report: Callable[[str, Any], None] | None = None,
    ) -> FlatStep:
        """`report` hears the user's line before each operation, and its result after."""
        fixed = {
            node: value
            for (node, _), value in zip(
                (*self._tensors, *self._numbers), (*tensors, *numbers), strict=True
            )
        }

        def run(states: Tensors, xs: Tensors) -> tuple[Tensors, Tensors]:
            values = fixed | {self._enter: (*states, *xs)}
            # The graph sets grad mode back to what Dynamo saw.
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                for node in self._body:
                    if node is self._enter:
                        continue
                    if report:
                        report(self._lines[node], None)
                    values[node] = self._call(node, values)
                    if report:
                        report(self._lines[node], values[node])
            return fx.node.map_arg(self._leave.args[:2], values.__getitem__)  # type: ignore[return-value]

        return run

    def _call(self, node: Any, values: dict[fx.Node, Any]) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)  # type: ignore[misc]
        if node in self._items:
            return args[0].detach()
        if node.op == "call_function":
            return _SUBSTITUTES.get(node.target, node.target)(*args, **kwargs)
        if node.target == "register_hook" and not args[0].requires_grad:
            return None  # Dynamo took every state for one that does
        if node.op == "call_method":
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        found = operator.attrgetter(node.target)(self.module)
        return found if node.op == "get_attr" else found(*args, **kwargs)
