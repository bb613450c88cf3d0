"""Has Dynamo trace a step, and later only check its guards and fetch what it closes over."""

import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdRef

from ..._core import private
from ..allowance import Allowance
from ..call import ScanCall
from ..errors import NotNativeError
from ..locks import planning
from ..python_loop import code_of
from ..trees import leaves, rebuild, signature
from .branches import Guesser, assume
from .explicit import Operands
from .failures import explain_failure
from .markers import marked_scan
from .reach import Reach
from .step_graph import StepGraph
from .unguarded import Reads, Watched, is_users_code

_MOST_GRAPHS = _MOST_SHAPES = 64
# A trace costs about as much as this many steps of the loop.
_PRICE, _FREE_TRACES = 3000, 8
_names = itertools.count()


class _Traced(private.for_scan("BaseHOP")):  # type: ignore[misc]
    def __call__(self, body: Any, *given: Any) -> Any:
        raise AssertionError("_fetcher takes this operator out of every graph")


_traced = _Traced("torch_cudnnrnn_step")
private.allow_aliased_operands(_traced.name())


def _trace(step: Any, init: Any, xs: Any) -> Any:
    # Dynamo runs this as it is when no guard holds.
    if not is_dynamo_compiling():
        return None
    states, y = marked_scan(_traced, ScanCall(step, init, xs), None)
    return (*states, *leaves("y", y), None)[0], y


class _Trace(NamedTuple):
    graph: StepGraph
    codes: list[Any]  # that Dynamo followed
    operands: Callable[..., Any]  # from what Dynamo fetched, gives what the graph takes


def _fetcher(module: fx.GraphModule, example: Any) -> Callable[..., Any]:
    """A Dynamo back end. In place of each result it returns the trace and what it fetched."""
    call = next(node for node in module.graph.nodes if node.target is _traced)
    graph = StepGraph(getattr(module, call.args[0].target))
    count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
    outer, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in itertools.takewhile(lambda node: node is not call, module.graph.nodes):
        if node is not call.args[0]:
            copies[node] = outer.node_copy(node, copies.__getitem__)
    outer.output(fx.node.map_arg(call.args[1:], copies.__getitem__))
    operands = fx.GraphModule(module, outer).forward
    trace = _Trace(graph, private.traced_code(), operands)
    return lambda *inputs: [types.SimpleNamespace(trace=trace, inputs=inputs)] * count


def _circumstances(thing: Any, depth: int = 4) -> Any:
    """Tells steps with the same code apart, for what Dynamo keeps no guards on, as a failure."""
    if isinstance(thing, torch.nn.Module):
        members = [value for module in thing.modules() for value in vars(module).values()]
        return WeakIdRef(thing), type(thing), *[v for v in members if v is None or type(v) is bool]
    if isinstance(thing, torch.nn.Parameter):
        return WeakIdRef(thing)
    if isinstance(thing, (bool, str, type(None))):
        return thing
    if isinstance(thing, functools.partial):
        parts = [thing.func, *thing.args, *thing.keywords.values()]
    elif isinstance(thing, (tuple, list, dict)):
        parts = [*itertools.islice(thing.values() if isinstance(thing, dict) else thing, 1)]
    elif isinstance(thing, types.MethodType):
        parts = [thing.__func__, thing.__self__]
    elif isinstance(thing, types.FunctionType):
        parts = [*(thing.__defaults__ or ()), *map(_contents, thing.__closure__ or ())]
    else:
        return thing if isinstance(thing, types.BuiltinFunctionType) else type(thing)
    return getattr(thing, "__code__", None), *[_circumstances(p, depth - 1) for p in parts if depth]


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _example(tree: Any, leading: tuple[int, ...]) -> Any:
    """Guards on the caller's own tensors would see their length, strides and aliasing."""
    with torch.inference_mode(False):
        made = [
            torch.zeros((), dtype=t.dtype, device=t.device).expand(
                leading + t.shape[len(leading) :]
            )
            for t in leaves("", tree)
        ]
        grad = torch.is_grad_enabled()
    return rebuild(tree, (t.requires_grad_(grad and t.is_floating_point()) for t in made))


@dataclasses.dataclass
class _Failure:
    problem: NotNativeError
    shapes: Any
    patience: int  # in steps
    steps_since: int = 0

    def stands_for(self, shapes: Any) -> bool:
        """An uncertain one may be the step's own error, at its shapes alone. Any may have been
        mended since, so it lapses once the loop has cost ten times as much as a trace, and ever
        later if it comes again."""
        is_general = not self.problem.uncertain or shapes == self.shapes
        return is_general and self.steps_since < self.patience


class Request(NamedTuple):
    step: Any
    init: Any
    xs: Any
    steps: int
    retry: bool
    may_change: Collection[int]  # the ids of objects
    trial: Callable[[], object]


def _is_same(new: torch.Tensor, old: torch.Tensor) -> bool:
    """A float that has been seen to change becomes a new tensor at each call."""
    return new is old or (not new.dim() and repr(new.item()) == repr(old.item()))


class _Captures:
    """The graphs of one step's code."""

    def __init__(self) -> None:
        self._examples: dict[Any, Any] = {}
        self._failures: dict[Any, _Failure] = {}
        self._allowances: dict[Any, Allowance] = {}
        self._latest: StepGraph | None = None
        self._renew()

    def _renew(self) -> None:
        """Dynamo keeps graphs, and its limit on them, by code object."""
        code = _trace.__code__.replace(co_name=f"scan_{next(_names)}")
        function = types.FunctionType(
            code, {name: globals()[name] for name in ("__name__", "__builtins__", *code.co_names)}
        )
        with planning, private.leaving_the_process_alone():
            self._compile = torch.compile(function, backend=_fetcher, fullgraph=True)
        self._look_up = private.only_compiled_code(function)
        self._graphs = 0
        self._watched = Watched()

    def fetch(self, request: Request) -> Any:
        step, init, xs, steps, retry = request[:5]
        key = signature(init), signature(xs, 1), torch.is_grad_enabled()
        if (examples := self._examples.get(key)) is None:
            if len(self._examples) >= _MOST_SHAPES:
                self._examples = {}
            examples = self._examples[key] = _example(init, ()), _example(xs, (2,))
        if self._watched.have_changed():
            self._renew()
        found = self._look_up(step, *examples)
        if found is not None and found[0] is not None:
            if allowance := found[0].trace.graph.allowance:
                allowance.note_native(steps)
            return found
        circumstances = _circumstances(step)
        at_any_size = torch.is_grad_enabled(), private.any_autocast(), circumstances
        with planning:
            failure = self._failures.get(at_any_size)
            failure = None if retry and failure and not failure.problem.has_settled else failure
            if failure is None or not failure.stands_for(key):
                allowance = self._allowance_for(circumstances)
                if retry or allowance.spend(steps, self._draws_noise()):
                    reads = Reads()
                    try:
                        found = self._trace_anew(request, examples, allowance, reads)
                        self._failures.pop(at_any_size, None)
                        return found
                    except Exception as error:
                        if len(self._failures) >= _MOST_SHAPES:
                            self._failures.clear()
                        is_repeat = failure is not None and failure.steps_since >= failure.patience
                        patience = 4 * failure.patience if failure and is_repeat else 10 * _PRICE
                        failure = _Failure(explain_failure(error, reads.draws), key, patience)
                        self._failures[at_any_size] = failure
        if failure is None:
            raise NotNativeError("a number or a shape changes at most calls, and needs a new trace")
        # Where the step settles, the rest of it is traced as another, whose failures lapse.
        failure.steps_since += 0 if failure.problem.has_settled else steps
        raise failure.problem.anew()

    def check_of_trace(self, step: Any, init: Any, xs: Any) -> Callable[[], bool]:
        given, watched = (step, _example(init, ()), _example(xs, (2,))), self._watched
        look_up = functools.partial(self._look_up, *given)
        if (found := look_up()) is None:
            return lambda: False
        trace, fetched = found[0].trace, found[0].trace.operands(*found[0].inputs)
        tensors, numbers = trace.graph.operands(fetched)

        def guards_hold() -> bool:
            if watched.have_changed() or (now := look_up()) is None or now[0].trace is not trace:
                return False
            operands = trace.graph.operands(trace.operands(*now[0].inputs))
            return operands.numbers == numbers and all(map(_is_same, operands.tensors, tensors))

        reach = Reach.of(step, trace.codes)
        # A number that is read from one of the user's tensors can change in place.
        if reach is None or any(id(t) in reach.seen for t in trace.graph.read_on_host(fetched)):
            return guards_hold
        return lambda: reach.is_unchanged() or guards_hold()

    def _allowance_for(self, circumstances: Any) -> Allowance:
        if circumstances not in self._allowances and len(self._allowances) >= _MOST_SHAPES:
            self._allowances.clear()
        return self._allowances.setdefault(circumstances, Allowance(_PRICE, _FREE_TRACES))

    def _draws_noise(self) -> bool:
        return self._latest is not None and self._latest.draws_noise

    def _traced(self, request: Request, examples: Any, reads: Reads, guesser: Guesser) -> Any:
        with (
            private.careful_tracing(),
            private.leaving_the_process_alone(),
            private.tracing_all_python(reads.see, is_users_code) as read_in_backward,
            private.tracing_changes_to(request.may_change),
            private.tracing_branches(guesser, assume),
        ):
            try:
                with private.math_on_symbols():
                    return self._compile(request.step, *examples), read_in_backward
            except Exception:
                if self._latest is None or guesser.is_needed:
                    raise
                # A number that has changed became a symbol, which not all Python can take.
                guesser.start_again()
                with private.sizes_as_given():
                    return self._compile(request.step, *examples), read_in_backward

    def _trace_anew(
        self, request: Request, examples: Any, allowance: Allowance, reads: Reads
    ) -> Any:
        if self._graphs >= _MOST_GRAPHS:
            self._renew()
        self._graphs += 1
        guesser = Guesser(request.trial)
        try:
            found, read_in_backward = self._traced(request, examples, reads, guesser)
        except Exception:
            if not guesser.is_needed:
                raise
            guesser.learn()
            found, read_in_backward = self._traced(request, examples, reads, guesser)
        if found is None:
            raise NotNativeError("Dynamo is switched off")
        if found[0] is None:
            raise NotNativeError("it has no state")
        graph, codes, _ = found[0].trace
        self._latest = graph
        graph.allowance, graph.read_in_backward = allowance, read_in_backward
        self._watched.add(reads, set(codes))
        try:
            reads.check(graph, codes)
        except NotNativeError as problem:
            graph.obstacle = problem.anew()
        return found


_captures: dict[Any, _Captures] = {}


def check_of_trace(step: Any, init: Any, xs: Any) -> Callable[[], bool]:
    """It tells later whether this step still has the trace and the operands that it has now."""
    captures = _captures.get(code_of(step))
    return captures.check_of_trace(step, init, xs) if captures else lambda: False


def capture(request: Request) -> tuple[StepGraph, Operands, Any]:
    """The step's graph, what it closes over now, and something with the structure of y."""
    key = code_of(request.step)
    if (captures := _captures.get(key)) is None:
        with planning:
            if len(_captures) >= 1024:
                del _captures[next(iter(_captures))]
            captures = _captures.setdefault(key, _Captures())
    found, y = captures.fetch(request)
    graph, given = found.trace.graph, found.trace.operands(*found.inputs)
    try:
        return graph, graph.operands(given), y
    except (ArithmeticError, ValueError, RuntimeError) as error:
        raise NotNativeError(f"its numbers raised {error!r}", uncertain=True) from error
