"""The table of cells, read from csrc/model.h."""

from typing import NamedTuple

from .native import ops


class Cell(NamedTuple):
    gates: int
    states: int


CELLS: dict[str, Cell] = {name: Cell(*ops.cell_sizes(name)) for name in ops.cell_names()}
PLACES = {name: place for place, name in enumerate(CELLS)}
