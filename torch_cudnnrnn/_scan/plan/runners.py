"""A forward pass as a function of the states and one input alone, with the least Python."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._core.kept_inputs import check_not_freed
from ..errors import NotNativeError
from ..sizes import Sizes
from ..targets.cpu.interpreted_loop import InterpretedLoop
from ..trees import Tensors
from .forward import ForwardPass

# It raises unless its arguments are dense CPU tensors with the shapes that it was made for, in any
# number of steps. Their dtypes are for its caller to check.
Runner = Callable[[list[Tensor]], list[Tensor]]


def runner_for(forward: ForwardPass, inputs: Tensors, reverse: bool, sizes: Sizes) -> Runner:
    count = forward.state_count
    fixed = [*inputs[count + 1 :]]
    if found := _as_one_program(forward, fixed, reverse, sizes):
        return found
    expected = _forms(inputs[: count + 1])

    def run(given: list[Tensor]) -> list[Tensor]:
        if _forms(given) != expected or not len(given[count]):
            raise NotNativeError("the call is of another form")
        check_not_freed(given + fixed)
        return forward.run(given + fixed, reverse, sizes, keep=False)[0]

    return run


def _forms(given: Tensors) -> list[Any]:
    shapes = [*[state.shape for state in given[:-1]], given[-1].shape[1:]]
    return [*shapes, *[(t.dim(), t.is_cpu, t.layout) for t in given]]


def _as_one_program(
    forward: ForwardPass, fixed: Tensors, reverse: bool, sizes: Sizes
) -> Runner | None:
    """The interpreter checks the shapes itself."""
    inner, results = forward.staged.parts[0].inner, forward.results_of_its_program()
    if results is None or not isinstance(inner, InterpretedLoop):
        return None
    count, executable = forward.state_count, inner.executable
    sources: dict[Any, Any] = dict(
        zip(forward.recording.inputs, [*range(count + 1), *fixed], strict=True)
    )
    given = [(sources | forward.staged.known)[buffer.owner] for buffer in executable.inputs]
    reads_all = {*range(count + 1)} <= {source for source in given if isinstance(source, int)}
    if not reads_all or (run := executable.runner(given, count, reverse, sizes)) is None:
        return None
    # A state's node may be an output too, and then stands for its values before each step.
    written = [(buffer.owner, buffer.is_tensor) for buffer in executable.outputs]
    order = [written.index((node, i >= count)) for i, node in enumerate(results)]
    if order == [*range(len(written))]:
        return run
    return lambda given: [*map(run(given).__getitem__, order)]
