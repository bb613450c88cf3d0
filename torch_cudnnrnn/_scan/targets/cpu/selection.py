"""Renames a program's operations to the interpreter's, which has int64 and one floating type.

Truth values are 0 and 1 of that type, and narrower numbers are held in it after rounding.
"""

from collections.abc import Iterator

import torch

from ...program.builder import scratch
from ...program.dtypes import INTEGERS
from ...program.instructions import COMPARISONS, Constants, Instruction, Program
from ...program.views import Buffer, Role, View

_FOR_TRUTHS = {"and": "mul", "or": "maximum", "xor": "ne"}
_ROUNDING = {
    torch.float32: "to_float32",
    torch.float16: "to_float16",
    torch.bfloat16: "to_bfloat16",
}
# Their result is one of their operands, or a truth value, so it needs no rounding.
_EXACT = COMPARISONS | {"copy", "neg", "abs", "where", "maximum", "minimum", "amax", "amin", "pick"}


def real_type(program: Program) -> torch.dtype:
    """float32, unless something is computed in float64 or needs all its digits."""

    def needs_float64(instruction: Instruction) -> bool:
        reads_doubles = any(view.buffer.dtype == torch.float64 for view in instruction.inputs)
        return instruction.dtype == torch.float64 or (
            reads_doubles and instruction.dtype in INTEGERS
        )

    return torch.float64 if any(map(needs_float64, program.instructions)) else torch.float32


def with_interpreters_operations(program: Program, real: torch.dtype) -> Program:
    selected = [new for old in program.instructions for new in _selected(old, real)]
    return program.with_instructions(selected)


def _selected(instruction: Instruction, real: torch.dtype) -> Iterator[Instruction]:
    operation, dtype, result, _ = instruction
    if operation == "convert":
        yield from _conversion(instruction, real)
        return
    name = "dot" if operation == "contract" else operation
    if dtype in INTEGERS:
        yield instruction._replace(operation=f"integer_{'bit_' * (name in _FOR_TRUTHS)}{name}")
        return
    yield instruction._replace(operation=_FOR_TRUTHS.get(name, name))
    if dtype == torch.float32 != real and name not in _EXACT and not result.buffer.is_tensor:
        kept = result.without_repeats()
        yield Instruction("to_float32", dtype, kept, (kept,))


def _conversion(instruction: Instruction, real: torch.dtype) -> Iterator[Instruction]:
    _, dtype, result, (source,) = instruction
    wanted, from_integer = result.buffer.dtype, source.buffer.dtype in INTEGERS
    if wanted in INTEGERS and from_integer:
        yield from _wrapped(result, source)
    elif wanted in INTEGERS:
        yield instruction._replace(operation="integer_from_real")
    elif from_integer:
        yield instruction._replace(operation=f"integer_to_{str(dtype).removeprefix('torch.')}")
    else:
        yield instruction._replace(operation="copy" if wanted == real else _ROUNDING[wanted])


def _wrapped(result: View, source: View) -> Iterator[Instruction]:
    """Wraps x into a narrower dtype, as ((x - least) mod 2^bits) + least."""
    limits, shape = torch.iinfo(result.buffer.dtype), result.shape
    pool = Buffer(Role.FIXED, (2,), torch.int64, Constants([limits.min, limits.max - limits.min]))
    least, mask = (View(pool, index, (), ()).expand(shape) for index in range(2))
    shifted, masked = (scratch(shape, torch.int64, [result]) for _ in range(2))
    yield Instruction("integer_sub", torch.int64, shifted, (source, least))
    yield Instruction("integer_bit_and", torch.int64, masked, (shifted, mask))
    yield Instruction("integer_add", torch.int64, result, (masked, least))
