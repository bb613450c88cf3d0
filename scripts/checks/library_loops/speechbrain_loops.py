"""The attentional decoder, whose attention fills its caches at the first step."""

import functools
from typing import Any

import torch
from speechbrain.nnet.RNN import AttentionalRNNDecoder

from . import Pair

_STEPS, _BATCH, _SOURCE, _WIDTH = 40, 8, 60, 128


def _decoder(cell: str, attention: str) -> Pair:
    sizes = {"channels": 10, "kernel_size": 15, "dropout": 0.0}
    decoder = AttentionalRNNDecoder(cell, attention, _WIDTH, _WIDTH, 2, _WIDTH, 32, **sizes)
    inputs, encoded = torch.randn(_BATCH, _STEPS, 32), torch.randn(_BATCH, _SOURCE, _WIDTH)
    if attention == "location":  # Its first weights are always float32.
        decoder.attn.conv_loc.register_forward_pre_hook(lambda _, given: given[0].to(inputs.dtype))
    shares = torch.linspace(0.5, 1, _BATCH)

    def scanned(scan: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            output, hidden, context, weights = decoder.forward_step(x, *state, encoded, lengths)
            return (hidden, context), (output, weights)

        decoder.attn.reset()
        lengths, zeros = torch.round(_SOURCE * shares).long(), torch.zeros(2, _BATCH, _WIDTH)
        start = (zeros, zeros) if cell == "lstm" else zeros, zeros[0]
        return scan(step, start, inputs, batch_first=True)[1]

    return Pair(lambda: decoder(inputs, encoded, shares), scanned, decoder.parameters())


CASES = {
    f"{cell.upper()} decoder, {attention}": functools.partial(_decoder, cell, attention)
    for cell, attention in [("gru", "content"), ("lstm", "location"), ("gru", "keyvalue")]
}
