"""The error of each precision on pretrained models, beside that of torch's quantize_dynamic; and
`interop.load` on Silero's ONNX files.

The weights and the speech come from their makers' wheels, which are downloaded but not installed.
"""

import io
import re
import subprocess
import sys
import wave
import zipfile
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import safetensors.torch
import torch
from bench.serving import torch_int8
from bench.timing import heading, row
from building.native import ROOT
from torch import Tensor, nn
from torch.nn import functional as F

import torch_cudnnrnn as cr

_FOLDER = ROOT / "build/pretrained"
_RATE = 16000
_PRECISIONS = ("float16", "bfloat16", "int8")
_MOST_INT8_ERROR = 0.03


class Trial(NamedTuple):
    name: str
    module: nn.Module
    run: Callable[[Any], Tensor]


def _from_wheel(requirement: str, member: str) -> bytes:
    folder = _FOLDER / requirement.replace("==", "-")
    if not list(folder.glob("*.whl")):
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
        subprocess.run([sys.executable, "-m", "pip", *download, requirement], check=True)
    return zipfile.ZipFile(next(folder.glob("*.whl"))).read(member)


def _speech() -> Tensor:
    """Half a minute of two people talking."""
    file = _from_wheel("pyannote.audio==4.2.0", "pyannote/audio/sample/sample.wav")
    with wave.open(io.BytesIO(file)) as reader:
        samples = bytearray(reader.readframes(reader.getnframes()))
    return torch.frombuffer(samples, dtype=torch.int16) / 32768


def _loaded(module: nn.Module, weights: dict[str, Tensor], prefix: str) -> nn.Module:
    module.load_state_dict({name: weights[prefix + name] for name in module.state_dict()})
    return module


def _silero_vad(speech: Tensor) -> Trial:
    file = _from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad_16k.safetensors")
    weights = safetensors.torch.load(file)
    frames = F.pad(F.pad(speech, (64, 0)).unfold(0, 576, 512)[:, None], (0, 64), "reflect")
    x = torch.hypot(*F.conv1d(frames, weights["stft_conv.weight"], stride=128).chunk(2, 1))
    for i, stride in enumerate((1, 2, 2, 1), 1):
        x = F.conv1d(x, weights[f"conv{i}.weight"], weights[f"conv{i}.bias"], stride, 1).relu()

    def run(cell: Any) -> Tensor:
        state = None
        return torch.stack([(state := cell(frame.t(), state))[0] for frame in x])

    cell = _loaded(nn.LSTMCell(128, 128), weights, "lstm_cell.")
    return Trial("Silero VAD, LSTMCell(128), frame by frame", cell, run)


def _mel_spectrogram(speech: Tensor, bands: int = 40) -> Tensor:
    """Power, on Slaney's scale: linear up to 1 kHz, and then logarithmic."""
    window, growth = torch.hann_window(400), np.log(6.4) / 27
    power = torch.stft(speech, 400, 160, window=window, return_complex=True).abs().square()
    mels = torch.linspace(0, 15 + np.log(_RATE / 2000) / growth, bands + 2)
    edges = torch.where(mels < 15, mels * 200 / 3, 1000 * ((mels - 15) * growth).exp())[:, None]
    low, middle, high, hertz = edges[:-2], edges[1:-1], edges[2:], torch.linspace(0, _RATE / 2, 201)
    filters = torch.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    return (filters.relu() * 2 / (high - low) @ power).t()


def _resemblyzer(speech: Tensor) -> Iterator[Trial]:
    file = _from_wheel("Resemblyzer==0.1.4", "resemblyzer/pretrained.pt")
    weights = torch.load(io.BytesIO(file), "cpu")["model_state"]
    at_minus_30_db = speech * 10**-1.5 / speech.square().mean().sqrt()
    x = _mel_spectrogram(at_minus_30_db).unfold(0, 160, 80).permute(2, 0, 1).contiguous()
    layer, name = _loaded(nn.LSTM(40, 256, 3), weights, "lstm."), "Resemblyzer, 3 x LSTM(256)"
    yield Trial(f"{name}, in a batch", layer, lambda f: f(x)[0])
    yield Trial(
        f"{name}, one by one", layer, lambda f: torch.cat([f(s)[0] for s in x.split(1, 1)], 1)
    )


def _g2p() -> Iterator[Trial]:
    arrays = np.load(io.BytesIO(_from_wheel("g2p_en==2.1.0", "g2p_en/checkpoint20.npz")))
    weights = {name: torch.from_numpy(array) for name, array in arrays.items()}

    def gru(part: str) -> nn.Module:
        names = {
            f"{r}_{s}_l0": f"{part}_{r[0]}_{s}" for r in ("weight", "bias") for s in ("ih", "hh")
        }
        return _loaded(
            nn.GRU(256, 256), {ours: weights[theirs] for ours, theirs in names.items()}, ""
        )

    words = sorted({*re.findall(r"\b[a-z]{7}\b", " ".join(topics.values()))})
    letters = torch.tensor(
        [[ord(letter) - ord("a") + 3 for letter in word] + [2] for word in words]
    )
    x, encoder, decoder = weights["enc_emb"][letters.t()], gru("enc"), gru("dec")
    yield Trial("g2p_en's encoder, GRU(256)", encoder, lambda f: f(x)[0])

    start, sounds = encoder(x)[1], [torch.full((1, len(words)), 2)]
    h = start
    for _ in range(7):
        h = decoder(weights["dec_emb"][sounds[-1]], h)[1]
        sounds.append(F.linear(h, weights["fc_w"], weights["fc_b"]).argmax(-1))
    spoken = weights["dec_emb"][torch.cat(sounds)]
    yield Trial("g2p_en's decoder, GRU(256)", decoder, lambda f: f(spoken, start)[0])


def _silero_files(speech: Tensor) -> Iterator[tuple[str, float]]:
    """The nodes lie in subgraphs, and their weights are cut from others. The error is against
    ONNX Runtime on the whole file, in the state after one frame."""
    for name in "silero_vad.onnx", "silero_vad_16k_op15.onnx":
        path = _FOLDER / name
        path.write_bytes(_from_wheel("silero-vad==6.0.0", f"silero_vad/data/{name}"))
        layers = {k: v for k, v in cr.interop.load(path).items() if "else_branch" not in k}
        script = _from_wheel("silero-vad==6.0.0", "silero_vad/data/silero_vad.jit")
        model, state = torch.jit.load(io.BytesIO(script))._model, torch.rand(2, 1, 128) - 0.5
        frame = speech[None, 8 * _RATE :][:, :576]
        session = onnxruntime.InferenceSession(path)
        feed = {"input": frame.numpy(), "state": state.numpy(), "sr": np.array(_RATE)}
        exact = torch.tensor(
            session.run(None, {i.name: feed[i.name] for i in session.get_inputs()})[1]
        )
        features = model.encoder(model.run_extractors(frame)).permute(2, 0, 1)
        found = [torch.cat(layer(features, state.chunk(2))[1]) for layer in layers.values()]
        yield name, max(float((each - exact).norm() / exact.norm()) for each in found)


@torch.no_grad()
def main() -> int:
    speech, passed = _speech(), True
    columns = *_PRECISIONS, "torch's int8", "not in int8"
    heading("Relative RMS error of the output", "model", *columns)
    for name, module, run in [_silero_vad(speech), *_resemblyzer(speech), *_g2p()]:
        exact = run(module)
        modules = [*(cr.freeze(module, precision=p) for p in _PRECISIONS), torch_int8(module)]
        errors = [float((run(each) - exact).norm() / exact.norm()) for each in modules]
        wider = re.findall(r"(\w+) in float", repr(modules[-2]))
        row(name, *(f"{error:.2%}" for error in errors), ", ".join(wider))
        passed &= errors[-2] <= min(errors[-1], _MOST_INT8_ERROR)
    heading("Layers from interop.load", "file", "relative RMS error")
    for name, error in _silero_files(speech):
        row(name, f"{error:.1e}")
        passed &= error < 1e-5
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
