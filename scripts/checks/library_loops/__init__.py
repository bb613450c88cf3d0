"""Libraries' own time loops, beside `scan` over their unchanged modules.

Each module here has `CASES`, whose functions make a `Pair` from seeded weights.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

LIBRARIES = ["snntorch", "spikingjelly", "ncps", "speechbrain", "torchcrf", "torchaudio"]


class Pair(NamedTuple):
    own: Callable[[], Any]
    scanned: Callable[[Any], Any]  # takes the function to scan with
    weights: Iterable[Tensor]
    # What to put in eval mode for a comparison of values, since its noise would differ.
    noisy: Any = None
