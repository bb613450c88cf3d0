"""Names a kernel's arguments and buffers, and writes the index at which an operand is read."""

from typing import Any

from ...program.printer import names_of
from ...program.views import Buffer, Role
from ...sizes import Size
from .expressions import ROW, Index
from .layout import Layout
from .tasks import Access

# A kernel's one parameter is an array of words. After these come an address for each tensor, a
# stride for each that has time in front, and the numbers.
LEADING_WORDS = ("batch", "steps", "reverse", "workspace", "packed")
_TIMED = (Role.STREAM, Role.RESULT, Role.RESERVE)


class Operands:
    def __init__(self, layout: Layout) -> None:
        self._batch = layout.batch
        self.names = names_of(layout.buffers)
        self.timed = [b for b in layout.arguments if b.role in _TIMED and layout.loops]
        self.numbers: list[Any] = []  # those that depend on the batch, or on another size

    def number(self, value: Any) -> str:
        if value not in self.numbers:
            self.numbers.append(value)
        return f"number{self.numbers.index(value)}"

    def size(self, value: Any) -> Any:
        return Index(f"int({self.number(value)})") if isinstance(value, Size) else value

    def in_source(self, access: Access) -> Access:
        """Puts expressions in place of its numbers. An index into a tensor has 64 bits."""
        if not access.buffer.is_tensor:
            return access.with_numbers(self.size, self.size)
        whole_batch = access.row_stride * self._batch

        def stride(value: Any) -> Any:
            is_static = isinstance(value, int)
            if not is_static or (isinstance(whole_batch, int) and 0 < whole_batch <= abs(value)):
                return Index(self.number(value))
            return value if value in (0, 1) else Index(f"{value}LL")

        found = access.with_numbers(self.size, stride)
        return found._replace(row_stride=stride(access.row_stride))

    def complete(self, buffer: Buffer, row_stride: Any, within_row: Any, time: str) -> Any:
        step = Index(time) * Index(f"{self.names[buffer]}_step") if buffer in self.timed else 0
        return step + ROW * row_stride + within_row
