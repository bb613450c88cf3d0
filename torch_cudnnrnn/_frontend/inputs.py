"""Brings the modules' kinds of input into the operator's form, and results back into theirs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core.arguments import Call
from .._core.call import state_shapes
from .._core.private import compiling, is_tracing


def check_dense(name: str, tensor: Tensor) -> None:
    if tensor.is_nested:
        advice = "pad it with to_padded_tensor(0.0) and pass its lengths as lengths="
        raise TypeError(
            f"{name}: expected a dense tensor, got a nested one"
            + (f"; {advice}" if name in ("input", "data") else "")
        )
    if tensor.layout != torch.strided:
        raise TypeError(f"{name}: expected a dense tensor, got the layout {tensor.layout}")


def as_step_tensor(name: str, value: Any, input: Tensor, rank: int = 1) -> Tensor:
    """Lengths or resets, from a tensor on any device, an array, or lists of those or of numbers."""
    if isinstance(value, Tensor):
        check_dense(name, value)
        if value.is_meta and not input.is_meta:
            raise RuntimeError(f"{name}: expected a tensor with data, got one on the meta device")
        return value if value.device == input.device or value.is_cpu else value.cpu()
    try:
        if isinstance(value, (list, tuple)) and value and all(isinstance(v, Tensor) for v in value):
            return _stacked(value, rank)
        plain = _plain(value)
        return torch.tensor(plain, device="cpu") if compiling() else _exact(plain)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(
            f"{name}: expected a tensor, a list or an array of numbers, "
            f"got {type(value).__name__} ({error})"
        ) from None


def _stacked(rows: Any, rank: int) -> Tensor:
    """By torch's operators, so that a trace follows the tensors."""
    alike = all(row.dtype == rows[0].dtype for row in rows)
    rows = [row.cpu() if alike else row.cpu().double() for row in rows]
    return torch.stack([row.squeeze() if rank == 1 else row for row in rows])


def _plain(value: Any) -> Any:
    """Python's lists and numbers: torch refuses some of NumPy's scalars and strides."""
    if isinstance(value, (list, tuple)):
        return [item if isinstance(item, int) else _plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _exact(values: Any) -> Tensor:
    """Python's floats in the default dtype could round a fractional length to a whole one."""
    tensor = torch.tensor(values, device="cpu")
    if tensor.is_floating_point():
        return torch.tensor(values, dtype=torch.float64, device="cpu")
    return tensor


def state_list(hx: Any, count: int) -> list[Tensor]:
    if hx is None:
        return []
    if count == 1:
        if not isinstance(hx, Tensor):
            raise TypeError(f"hx: expected a tensor, got {_describe(hx)}")
        return [hx]
    if isinstance(hx, (tuple, list)) and len(hx) == 2:
        h, c = hx
        if isinstance(h, Tensor) and isinstance(c, Tensor):
            return [h, c]
    raise TypeError(f"hx: expected a pair of tensors (h_0, c_0), got {_describe(hx)}")


def _describe(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of ({', '.join(type(v).__name__ for v in value)})"
    return f"one {type(value).__name__}"


def check_state_rank(states: list[Tensor], rank: int) -> None:
    for state in states:
        if state.dim() != rank:
            raise RuntimeError(
                f"For {'batched 3-D' if rank == 3 else 'unbatched 2-D'} input, hx should also be "
                f"{rank}-D but got {state.dim()}-D tensor"
            )


def check_state_count(call: Call) -> None:
    """Slicing the states by layer would hide a wrong number of them."""
    for state, shape in zip(call.states, state_shapes(call, 0), strict=False):
        if state.dim() != 3 or state.shape[0] != shape[0]:
            raise RuntimeError(
                f"hx: expected shape [{shape[0]}, batch, {shape[2]}], got {list(state.shape)}"
            )


def time_major_resets(resets: Any, input: Tensor, batch_first: bool) -> Tensor:
    resets = as_step_tensor("resets", resets, input, input.dim() - 1)
    if not is_tracing() and resets.shape != input.shape[:-1]:
        raise RuntimeError(
            f"resets: expected shape {list(input.shape[:-1])}, the input's without its last "
            f"dimension, got {list(resets.shape)}"
        )
    if input.dim() == 2:
        return resets.unsqueeze(1)
    return resets.t() if batch_first else resets


def packed_resets(resets: Any, input: PackedSequence, name: str = "resets") -> Tensor:
    if not isinstance(resets, PackedSequence):
        return as_step_tensor(name, resets, input.data)
    if not compiling():
        for ours, theirs in (
            (resets.batch_sizes, input.batch_sizes),
            (_order(resets), _order(input)),
        ):
            if ours.tolist() != theirs.tolist():
                raise RuntimeError(
                    f"{name}: expected it packed with the input's lengths and order, "
                    f"got {ours.tolist()} where the input has {theirs.tolist()}"
                )
    return as_step_tensor(name, resets.data, input.data)


def _order(packed: PackedSequence) -> Tensor:
    order = packed.sorted_indices
    return torch.arange(int(packed.batch_sizes[0])) if order is None else order


def packed_batch(input: PackedSequence) -> Any:
    if input.sorted_indices is not None:
        return input.sorted_indices.shape[0]
    if is_tracing():
        return input.batch_sizes[0]  # an int would be baked into the trace
    sizes, rows = input.batch_sizes, input.data.shape[0]
    if sizes.dim() != 1 or sizes.shape[0] == 0:
        raise RuntimeError(
            f"batch_sizes: expected one entry per step, got shape {list(sizes.shape)}"
        )
    batch = int(sizes[0])
    if not compiling() and not 1 <= batch <= rows:
        raise RuntimeError(f"batch_sizes[0]: expected an integer from 1 to {rows}, got {batch}")
    return batch


def reorder(states: list[Tensor], order: Tensor | None) -> list[Tensor]:
    if order is None:
        return states
    for state in states:
        if not is_tracing() and state.shape[-2] != order.shape[0]:
            raise RuntimeError(
                f"hx: expected a batch of {order.shape[0]}, got shape {list(state.shape)}"
            )
    return [state.index_select(state.dim() - 2, order) for state in states]
