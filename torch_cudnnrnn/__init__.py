"""Drop-in LSTM, GRU and RNN for PyTorch, on cuDNN and on a SIMD CPU engine."""

from . import _flops  # noqa: F401
from ._convert import convert, revert
from ._version import __version__
from .modules import GRU, LSTM, RNN
