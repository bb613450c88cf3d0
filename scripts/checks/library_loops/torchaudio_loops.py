"""Tacotron 2's decoder at a quarter of its width. It adds to one of its states in place."""

from typing import Any

import torch
from torchaudio.models import Tacotron2

from . import Pair

_STEPS, _BATCH, _SOURCE, _WIDTH = 60, 4, 50, 128


def _decoder() -> Pair:
    widths = {"attention_rnn_dim": 256, "decoder_rnn_dim": 256, "prenet_dim": 64}
    model = Tacotron2(symbol_embedding_dim=_WIDTH, encoder_embedding_dim=_WIDTH, **widths)
    decoder, lengths = model.decoder, torch.linspace(_SOURCE, 30, _BATCH).long()
    memory, frames = torch.randn(_BATCH, _SOURCE, _WIDTH), torch.randn(_BATCH, 80, _STEPS)

    def scanned(scan: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            frame, gate, *state = decoder.decode(x, *state, memory, keys, padding)
            return state, (frame, gate.squeeze(1), state[4])

        padding = torch.arange(_SOURCE) >= lengths[:, None]
        inputs = [decoder._get_initial_frame(memory)[None], decoder._parse_decoder_inputs(frames)]
        *start, keys = decoder._initialize_decoder_states(memory)
        outputs = scan(step, start, decoder.prenet(torch.cat(inputs))[:-1])[1]
        return decoder._parse_decoder_outputs(*outputs)

    return Pair(lambda: decoder(memory, frames, lengths), scanned, decoder.parameters(), decoder)


CASES = {"Tacotron 2 decoder": _decoder}
