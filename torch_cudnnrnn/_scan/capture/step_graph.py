"""The adapter from the graph that Dynamo makes of a step to an explicit step."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from ..._core.private import storage_identity, version_of
from ..allowance import Allowance
from ..errors import USES_TORCH_FUNC, NotNativeError, users_line
from ..trees import FlatStep, Tensors
from .explicit import ExplicitStep, Listener, Operands
from .markers import enter, leave
from .numbers import (
    are_polynomial,
    as_text,
    can_be_a_tensor,
    example,
    from_text,
    host_arithmetic,
    is_made_of,
)
from .operator_python import OperatorPython
from .substitutes import METHODS, SUBSTITUTES

# By a word in the name of a node's target.
_OBSTACLES = {
    "register_hook": "it registers a hook",
    "_saved_tensors_hooks_disable": USES_TORCH_FUNC,
    "higher_order cond": "it branches on a tensor's value, with torch.cond",
    "higher_order while_loop": "it has a loop of its own, torch.while_loop",
    "_numpy.random": "it draws from NumPy's generator",
}
_KNOWN_OPERATORS = (".aten", ".prims", ".torch_cudnnrnn")


def _line_of(node: fx.Node) -> str:
    return users_line(re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or ""))


def _as_tensor(operand: Any) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    return torch.scalar_tensor(operand, dtype=torch.float64, device="cpu")


def _keep_custom_gradients_differentiable(module: fx.GraphModule) -> None:
    """Makes each custom backward start in the grad mode that autograd gives it, and return to that.

    Under a user's torch.compile, Dynamo writes no_grad around all of it. That is harmless, since a
    compiled graph has no second derivatives.
    """
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", "") == "autograd_function_apply":
            backward = getattr(module, node.args[1].target)
            nodes = list(backward.graph.nodes)
            switches = [
                n for n in nodes if getattr(n.target, "__name__", "") == "_set_grad_enabled"
            ]
            if not switches:
                continue
            with backward.graph.inserting_before(next(n for n in nodes if n.op != "placeholder")):
                at_entry = backward.graph.call_function(torch.is_grad_enabled)
            for switch in switches:
                switch.args = (switch.args[0] and at_entry,)
            backward.recompile()


def _calls_a_custom_operator(module: fx.GraphModule) -> bool:
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    targets = {node.target for graph in graphs for node in graph.nodes}
    return any(
        home.startswith(("torch._ops.", "torch.ops.")) and not home.endswith(_KNOWN_OPERATORS)
        for target in targets
        if getattr(target, "__name__", "") != "autograd_function_apply"
        for home in [str(getattr(target, "__module__", ""))]
    )


def _without_idle_sizes(nodes: list[fx.Node]) -> list[fx.Node]:
    """Checking shapes leaves arithmetic on sizes behind, which makes operands of its tensors."""
    idle: set[fx.Node] = set()
    for node in reversed(nodes):
        is_size = node.target in ("size", operator.getitem) or isinstance(
            example(node), (torch.SymInt, torch.SymBool, bool, int)
        )
        if is_size and idle.issuperset(node.users):
            idle.add(node)
    return [node for node in nodes if node not in idle]


class StepGraph(ExplicitStep):
    """What Dynamo hands over at a call is `given`: one value for each of its placeholders."""

    allowance: Allowance | None = None  # the one that paid for the trace
    # Each takes the user's step, and fetches a Python value that a custom backward reads.
    read_in_backward: Sequence[Callable[[Any], Any]] = ()

    def __init__(self, module: fx.GraphModule) -> None:
        _keep_custom_gradients_differentiable(module)
        self.module, nodes = module, list(module.graph.nodes)
        self._enter = next(node for node in nodes if node.target is enter)
        self._leave = next(node for node in reversed(nodes) if node.target is leave)
        self._placeholders = [node for node in nodes if node.op == "placeholder"]
        self._returned = nodes[-1].args[0]
        traced = _without_idle_sizes(
            [n for n in nodes[: nodes.index(self._leave)] if n.op != "placeholder"]
        )
        on_host = host_arithmetic([*self._placeholders, *traced])
        self._on_host = _with_the_sizes_they_need(on_host, traced)
        body = [node for node in traced if node not in on_host and node is not self._enter]
        self._lines = {node: _line_of(node) for node in body}
        self._find_operands({*self._placeholders, *on_host})
        self.draws_in_python = any(n.name.startswith("random_value_") for n in self._placeholders)
        self.obstacle = self._first_obstacle()
        self.takes_any_size = are_polynomial(body)
        self.operator_python = OperatorPython() if _calls_a_custom_operator(module) else None
        self._find_fates()

    def _find_fates(self) -> None:
        """Finds the states that the step returns as they came, and those that it writes to."""
        new, ys = self._leave.args[:2]  # type: ignore[misc]
        states = example(self._enter)[: len(new)]  # type: ignore[arg-type]
        results = [*map(example, (*new, *ys))]  # type: ignore[misc]
        statistics = [
            storage_identity(example(argument))  # type: ignore[arg-type]
            for node in self._lines
            if node.target is functional.batch_norm
            and (*node.args[5:6], node.kwargs.get("training"))[0]
            for argument in node.args[1:3]
            if argument is not None
        ]
        self.kept = {i for i, state in enumerate(states) if results[i] is state}
        self.written = {
            i
            for i, state in enumerate(states)
            if version_of(state) or storage_identity(state) in statistics
        }
        storages = [*map(storage_identity, results)]
        # The next step of the loop would then change that other result too.
        self.writes_what_it_returned = any(storages.count(storages[i]) > 1 for i in self.written)

    @functools.cached_property
    def on_copies(self) -> ExplicitStep:
        return _OnCopies(self) if self.written else self

    def _find_operands(self, outside: set[fx.Node]) -> None:
        users: dict[fx.Node, list[fx.Node]] = {}
        for node in self._lines:
            for used in node.all_input_nodes:
                users.setdefault(used, []).append(node)
        fx.node.map_arg(self._leave.args[:2], lambda used: users.setdefault(used, []))
        operands = [node for node in users if node in outside]
        self._tensors = [
            n for n in operands if isinstance(example(n), Tensor) or can_be_a_tensor(n, users[n])
        ]
        # A size that one of the step's tensors has is read from that, so no plan is tied to it.
        examples = [*example(self._enter), *map(example, self._tensors)]
        self._places = {
            str(size): (index, dim)
            for index, tensor in enumerate(examples)
            for dim, size in enumerate(getattr(tensor, "shape", ()))
            if isinstance(size, torch.SymInt)
        }
        numbers = [node for node in operands if node not in self._tensors]
        self._sizes = {
            node: as_text(example(node))
            for node in numbers
            if node.op == "placeholder" and is_made_of(example(node), self._places)
        }
        self._numbers = [node for node in numbers if node not in self._sizes]

    def _first_obstacle(self) -> NotNativeError | None:
        if self.draws_in_python:
            draws = [n for n in self._placeholders if n.name.startswith("random_value_")]
            lines = [_line_of(user) for draw in draws for user in draw.users]
            return NotNativeError("it draws from Python's random module", (*lines, "")[0])
        for i, node in enumerate(self._lines):
            function = getattr(node.target, "f", node.target)  # Dynamo wraps NumPy's
            target = f"{getattr(function, '__module__', '')} {function}"
            for word, reason in _OBSTACLES.items():
                if word in target:
                    line = next(filter(None, [*self._lines.values()][i:]), "")
                    return NotNativeError(reason, line)
        return None

    def custom_function_with_several_results(self) -> str:
        """Gives the line of the first one, if there is any."""
        for node, line in self._lines.items():
            is_custom = getattr(node.target, "__name__", "") == "autograd_function_apply"
            if is_custom and len(example(node)) > 1:
                return line or "a custom autograd function"
        return ""

    def stack_traces(self) -> str:
        return "\n".join(node.meta.get("stack_trace") or "" for node in self._lines)

    def read_on_host(self, given: Sequence[Any]) -> list[Tensor]:
        """The tensors from which `operands` computes numbers."""
        used = {used for node in self._on_host for used in node.all_input_nodes}
        pairs = zip(self._placeholders, given, strict=True)
        return [value for node, value in pairs if node in used and isinstance(value, Tensor)]

    def operands(self, given: Sequence[Any]) -> Operands:
        values = dict(zip(self._placeholders, given, strict=True))
        for node in self._on_host:
            values[node] = self._call(node, values)
        numbers = tuple([values[node] for node in self._numbers])
        return Operands([_as_tensor(values[node]) for node in self._tensors], numbers)

    def arguments(self, given: Sequence[Any]) -> Any:
        """The scan's own, in the order in which `enter` takes them."""
        values = dict(zip(self._placeholders, given, strict=True))
        return fx.node.map_arg(self._enter.args, values.__getitem__)

    def in_returned_order(self, results: Tensors) -> tuple[Tensor, ...]:
        return tuple(results[node.args[1]] for node in self._returned)

    def stand_ins(self, given: Sequence[Any]) -> tuple[Tensor, ...]:
        """Fake tensors like the scan's results. Its operands have no numbers that could be read."""
        readable = [
            torch.tensor(0.5, device="cpu").to(t.dtype)
            if isinstance(t, Tensor) and not t.dim() and t.is_cpu
            else t
            for t in given
        ]
        states, xs = self.arguments(given)[:2]
        return leave(*self.bind(*self.operands(readable))(states, [x[0] for x in xs]), xs[0])

    def bind(
        self, tensors: Tensors, numbers: Sequence[Any], listener: Listener | None = None
    ) -> FlatStep:
        fixed = dict(zip((*self._tensors, *self._numbers), (*tensors, *numbers), strict=True))

        def run(states: Tensors, xs: Tensors) -> tuple[Tensors, Tensors]:
            values, shown = fixed | {self._enter: (*states, *xs)}, (*states, *xs, *tensors)
            known = {text: shown[index].shape[dim] for text, (index, dim) in self._places.items()}
            values |= {node: from_text(text, known) for node, text in self._sizes.items()}
            # The graph sets grad mode back to what Dynamo saw.
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                for node, line in self._lines.items():
                    if listener:
                        listener(line, None)
                    values[node] = self._call(node, values)
                    if listener:
                        listener(line, values[node])
            return fx.node.map_arg(self._leave.args[:2], values.__getitem__)  # type: ignore[return-value]

        return run

    def _call(self, node: Any, values: dict[fx.Node, Any]) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)  # type: ignore[misc]
        if node.op == "call_function":
            return SUBSTITUTES.get(node.target, node.target)(*args, **kwargs)
        if node.target == "register_hook" and not args[0].requires_grad:
            return None  # Dynamo took every state for one that needs a gradient
        if node.op == "call_method":
            if node.target in METHODS and isinstance(args[0], Tensor):
                return METHODS[node.target](*args, **kwargs)
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        found = operator.attrgetter(node.target)(self.module)
        return found if node.op == "get_attr" else found(*args, **kwargs)


class _OnCopies(ExplicitStep):
    """Gives a step copies of the states that it writes to."""

    def __init__(self, graph: StepGraph) -> None:
        self._graph = graph
        self.obstacle, self.takes_any_size = graph.obstacle, graph.takes_any_size
        self.operator_python = graph.operator_python and OperatorPython()

    def bind(
        self, tensors: Tensors, numbers: Sequence[Any], listener: Listener | None = None
    ) -> FlatStep:
        step, written = self._graph.bind(tensors, numbers, listener), self._graph.written
        return lambda states, xs: step(
            [state.clone() if i in written else state for i, state in enumerate(states)], xs
        )


def _with_the_sizes_they_need(
    on_host: Sequence[fx.Node], nodes: Sequence[fx.Node]
) -> list[fx.Node]:
    needed = set(on_host)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in nodes if node in needed]
