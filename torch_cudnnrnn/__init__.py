"""Drop-in LSTM, GRU and RNN for PyTorch, on cuDNN and on a SIMD CPU engine."""

from . import _cudnn, functional, interop
from ._accelerate import accelerate
from ._config import show_config
from ._convert import convert, revert
from ._core.version import __version__
from ._freeze import freeze
from ._frontend import conversion as _conversion
from ._ops import flops  # noqa: F401  (the first two register themselves)
from ._ops import registration as _registration
from .cells import GRUCell, LSTMCell, RNNCell
from .modules import GRU, LSTM, RNN
from .recurrent import Recurrent, explain, scan

_registration.register()
_cudnn.register()
_conversion.register()

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "Recurrent",
    "__version__",
    "accelerate",
    "convert",
    "explain",
    "freeze",
    "functional",
    "interop",
    "revert",
    "scan",
    "show_config",
]
