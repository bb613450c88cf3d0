"""How much reserve space a traced graph allows cuDNN, whose sizes are not documented."""

from .._core.arguments import Call
from .._core.call import batch_size, directions, step_count
from .._core.cells import CELLS

# Resets never make cuDNN see more than this times steps * batch; see stretches.py.
MOST_SLOTS_PER_STEP = 2


def reserve_bound(call: Call) -> int:
    """A generous guess. cuDNN goes by the longest sequence and the batch; resets add sequences."""
    slots = (
        (step_count(call) + 2)
        * batch_size(call)
        * (1 if call.resets is None else MOST_SLOTS_PER_STEP)
    )
    per_slot = (CELLS[call.cell].gates + 4) * (call.hidden_size + call.proj_size + 16)
    passes = call.num_layers * directions(call)
    return passes * (slots * per_slot * call.input.dtype.itemsize + 2**15)
