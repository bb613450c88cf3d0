"""Joins two instructions where the interpreter has one function for both."""

from collections import Counter

from ...program.instructions import Instruction, Program
from ...program.views import View

# By an operation: the one that made an operand, and the function that does both.
_JOINED = {"add": ("mul", "muladd"), "mul": ("sub", "submul")}


def sole_writers(program: Program) -> dict[View, Instruction]:
    """The instructions that alone write a buffer, by their results."""
    writes = Counter(found.result.buffer for found in program.instructions)
    return {
        found.result.without_repeats(): found
        for found in program.instructions
        if writes[found.result.buffer] == 1
    }


def fused(program: Program) -> Program:
    """The first of the two is then dropped, unless something else needs it."""
    writers = sole_writers(program)

    def joined(instruction: Instruction) -> Instruction:
        if instruction.operation == "dot" and len(set(instruction.inputs)) == 1:
            writer = writers.get(instruction.inputs[0])
            if writer and writer.operation == "sub":
                return instruction._replace(operation="distance", inputs=writer.inputs)
        inner, both = _JOINED.get(instruction.operation, ("", ""))
        for first, second in (instruction.inputs, instruction.inputs[::-1]) if inner else ():
            if (writer := writers.get(first)) and writer.operation == inner:
                return instruction._replace(operation=both, inputs=(*writer.inputs, second))
        return instruction

    return program.with_instructions([joined(found) for found in program.instructions])
