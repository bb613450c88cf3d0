"""Viterbi decoding. The library has no module for one step, so only its weights are used here."""

from typing import Any

import torch
from torchcrf import CRF

from . import Pair

_STEPS, _BATCH, _TAGS = 100, 32, 17


def _decoding() -> Pair:
    crf, emissions = CRF(_TAGS), torch.randn(_STEPS, _BATCH, _TAGS)
    lengths = torch.randint(_STEPS // 2, _STEPS + 1, (_BATCH,))
    mask = torch.arange(_STEPS)[:, None] < lengths

    def forwards(score: Any, emission: Any) -> Any:
        return (score[:, :, None] + crf.transitions + emission[:, None]).max(1)

    def backwards(tag: Any, pointers: Any) -> Any:
        return pointers.gather(1, tag[:, None])[:, 0], tag

    def scanned(scan: Any) -> Any:
        start = crf.start_transitions + emissions[0]
        score, pointers = scan(forwards, start, emissions[1:], lengths=lengths - 1)
        last = (score + crf.end_transitions).argmax(1)
        first, rest = scan(backwards, last, pointers, lengths=lengths - 1, reverse=True)
        paths = torch.cat([first[None], rest]).t().tolist()
        return joined([path[:length] for path, length in zip(paths, lengths.tolist(), strict=True)])

    def joined(paths: list[list[int]]) -> torch.Tensor:
        return torch.tensor([tag for path in paths for tag in path])

    return Pair(lambda: joined(crf.decode(emissions, mask)), scanned, [])


CASES = {"decoding": _decoding}
