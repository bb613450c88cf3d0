"""LSTM, GRU and RNN. Pickles name this module, so the classes must stay importable from it."""

import functools
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ._core.call import ALGORITHMS
from ._core.listening import is_listening
from ._cudnn.flattening import fill_its_storage
from ._frontend import fx, route
from ._frontend.conversion import Twinned
from ._frontend.conversion import new_converted as new_converted  # Pickles look for it here.
from ._frontend.frames import LayerFrames, repeated, run_remembering
from ._frontend.layer import flatten_weights, run_layer
from ._frontend.options import clip_bounds, one_of, plain_int, skips_input
from ._frontend.short import run_short_frozen, run_short_trainable
from ._frontend.variants import (
    Default,
    Variant,
    adopt,
    changed_options,
    reset_gains,
    set_if_option,
)
from ._frontend.weights import WeightsByName, current_weights, remove_input_matrices

__all__ = ["GRU", "LSTM", "RNN"]

Activation = Callable[[Tensor], Tensor]
ClipArgument = float | tuple[float, float] | None


def _forward_in_fx_graph(
    settings: dict[str, Any],
    weights: list[Tensor],
    input: Any,
    hx: Any,
    lengths: Any,
    resets: Any,
    return_states: bool = False,
    mask: Any = None,
) -> Any:
    """Stands for our forward where fx finds it called directly: on the root, or through super().

    Pickled graphs name this function, and trace it again as they load.
    """
    arguments = weights, input, hx, lengths, resets, return_states, mask
    if tracer := fx.tracer_of(arguments):
        return tracer.create_proxy(
            "call_function", _forward_in_fx_graph, (settings, *arguments), {}
        )
    layer = SimpleNamespace(**settings)
    runner, reason = route.layer_route(layer, *arguments)
    route.note_route(runner, reason)
    return run_layer(runner, layer, *arguments)


class _Recurrent(Twinned, WeightsByName):
    # These defaults serve converted modules, and pickles from before an option existed.
    input_mode = "linear_input"
    algorithm = "auto"
    cell_clip: tuple[float, float] | None = None
    clip_nan = False
    packed_weights: Tensor  # Only a plain frozen layer has this buffer.
    _scans_are_frozen = False  # One with options has this flag instead, and keeps its weights.
    # A layer that has been given one of the six options below has this flag, and their names.
    # An attribute by any of the other names is a subclass's own. Older pickles have all six.
    _varied = False
    _options: tuple[str, ...] = Variant._fields
    layer_norm: Any = Default()
    recurrent_dropout: Any = Default()
    zoneout: Any = Default()
    activation: Any = Default()
    recurrent_activation: Any = Default()
    reset_after: Any = Default()

    def __init__(
        self,
        mode: str,
        *torch_arguments: Any,
        input_mode: str,
        algorithm: str,
        cell_clip: ClipArgument,
        clip_nan: bool,
        variant: Variant,
    ) -> None:
        nn.RNNBase.__init__(self, mode, *map(plain_int, torch_arguments))
        self.algorithm = one_of("algorithm", algorithm, ALGORITHMS)
        self.cell_clip = clip_bounds("cell_clip", cell_clip)
        if not isinstance(clip_nan, bool):
            raise TypeError(f"clip_nan: expected a bool, got {type(clip_nan).__name__}")
        if mode != "LSTM" and (cell_clip is not None or clip_nan):
            raise ValueError(f"cell_clip and clip_nan are only supported for LSTM, not {mode}")
        if clip_nan and cell_clip is None:
            raise ValueError("clip_nan: expected cell_clip to give it a lower bound, got None")
        self.clip_nan = clip_nan
        if skips_input(input_mode, self.input_size, self.hidden_size):
            self.input_mode = "skip_input"
            remove_input_matrices(self)
        adopt(self, variant)
        flatten_weights(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in Variant._fields or not set_if_option(self, name, value):
            super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        if not self._varied:
            return super().reset_parameters()
        # Torch's method would also draw the gains, and an activation's own parameters.
        bound = self.hidden_size**-0.5
        for weight in current_weights(self):
            nn.init.uniform_(weight, -bound, bound)
        reset_gains(self)

    def flatten_parameters(self) -> None:
        """On a GPU, moves the weights to where cuDNN reads them in place. `.to()` calls it."""
        flatten_weights(self)

    def _load_from_state_dict(self, found: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        super()._load_from_state_dict(found, prefix, metadata, *rest)
        if metadata.get("assign_to_params_buffers"):
            flatten_weights(self)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        before = len(kwargs.get("destination") or ())
        found = super().state_dict(*args, **kwargs)
        # A parametrized weight has moved to a submodule.
        for weight in itertools.islice(reversed(found.values()), len(found) - before):
            if type(weight) is Tensor and not kwargs.get("keep_vars"):
                fill_its_storage(weight)
        return found

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        *,
        lengths: Any = None,
        resets: Any = None,
        mask: Any = None,
        return_states: bool = False,
    ) -> Any:
        """Returns the output and the final state, as the torch.nn layer does.

        Args:
            lengths: One integer from 0 to the number of steps per sequence. The padding's output
                is zero, and nothing in the padding reaches any result.
            resets: Booleans shaped like the input without its last dimension. True starts a new
                sequence at that step, from zero state.
            mask: Booleans of that shape too. Where it is false the step is skipped: the state is
                carried on, the output is zero, and the input reaches nothing.
            return_states: Adds a third result, structured like hx with time in front: the state
                after each step.
        """
        # The arguments are spelled out each time, since Python calls with *arguments are slower.
        weights = [] if self._is_prepacked else current_weights(self)
        runner, reason = route.layer_route(
            self, weights, input, hx, lengths, resets, return_states, mask
        )
        if is_listening():
            route.note_route(runner, reason)
        if runner == route.ENGINE_SHORT:
            if results := run_short_trainable(self, weights, input, hx):
                return results
            runner = route.ENGINE  # The call is malformed, and the general path says how.
        elif runner == route.FROZEN_SHORT:
            if results := run_short_frozen(self, input, hx):
                return results
            runner = route.FROZEN
        elif runner == route.FX_NODE:
            arguments = input, hx, lengths, resets, return_states, mask
            settings = fx.settings_of(fx.tracer_for(self, arguments), self)
            return _forward_in_fx_graph(settings, weights, *arguments)
        elif runner == route.TORCH_FORWARD:
            return super().forward(input, hx)
        elif (
            self._scans_are_frozen and lengths is resets is mask is None and return_states is False
        ):
            general = functools.partial(
                run_layer, runner, self, weights, input, hx, None, None, False
            )
            is_scan = runner == route.SCAN
            return (is_scan and repeated(self, input, hx)) or run_remembering(
                self, input, hx, general, LayerFrames
            )
        weights = weights or [self.packed_weights]
        return run_layer(runner, self, weights, input, hx, lengths, resets, return_states, mask)

    def extra_repr(self) -> str:
        options = (f", {name}={value!r}" for name, value in changed_options(self).items())
        return super().extra_repr() + "".join(options)


class LSTM(_Recurrent, nn.LSTM):
    """A drop-in for :class:`torch.nn.LSTM`, with more keyword-only arguments.

    Args:
        input_mode: "skip_input" adds the input to every gate of the first layer, with no matrix;
            "auto_select" does so when input_size equals hidden_size.
        algorithm: Which of cuDNN's algorithms to use. The CPU ignores it.
        cell_clip: A bound, or (min, max), to which the cell state is clamped at every step.
        clip_nan: Whether clipping turns NaN into the lower bound.
        layer_norm: Normalises each product over all its gates, and c before the output. It adds
            the weights gain_ih, gain_hh and gain_c, which start at 1, and bias_c, at 0.
        recurrent_dropout: In training, drops units of the h that enters the recurrent product,
            with one mask for each sequence, layer and direction.
        zoneout: In training, the probability that a unit of h keeps its previous value; in
            evaluation, the share of it that is kept.
        activation, recurrent_activation: Elementwise functions, for every tanh and every sigmoid.
        reset_after: For a GRU, False applies the reset gate before the recurrent product.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
        *,
        input_mode: str = "linear_input",
        algorithm: str = "auto",
        cell_clip: ClipArgument = None,
        clip_nan: bool = False,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        activation: Activation = torch.tanh,
        recurrent_activation: Activation = torch.sigmoid,
        reset_after: bool = True,
    ) -> None:
        super().__init__(
            "LSTM",
            *(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional),
            *(proj_size, device, dtype),
            input_mode=input_mode,
            algorithm=algorithm,
            cell_clip=cell_clip,
            clip_nan=clip_nan,
            variant=Variant(
                layer_norm,
                recurrent_dropout,
                zoneout,
                activation,
                recurrent_activation,
                reset_after,
            ),
        )


def _refuse_projection(unknown: dict[str, Any]) -> None:
    if "proj_size" in unknown:
        raise ValueError("proj_size argument is only supported for LSTM, not RNN or GRU")
    if unknown:
        raise TypeError(f"got an unexpected keyword argument {next(iter(unknown))!r}")


class GRU(_Recurrent, nn.GRU):
    """A drop-in for :class:`torch.nn.GRU`; see :class:`LSTM` for the keyword-only arguments."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        input_mode: str = "linear_input",
        algorithm: str = "auto",
        cell_clip: None = None,
        clip_nan: bool = False,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        activation: Activation = torch.tanh,
        recurrent_activation: Activation = torch.sigmoid,
        reset_after: bool = True,
        **unknown: Any,
    ) -> None:
        _refuse_projection(unknown)
        super().__init__(
            "GRU",
            *(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional),
            *(0, device, dtype),
            input_mode=input_mode,
            algorithm=algorithm,
            cell_clip=cell_clip,
            clip_nan=clip_nan,
            variant=Variant(
                layer_norm,
                recurrent_dropout,
                zoneout,
                activation,
                recurrent_activation,
                reset_after,
            ),
        )


class RNN(_Recurrent, nn.RNN):
    """A drop-in for :class:`torch.nn.RNN`; see :class:`LSTM` for the keyword-only arguments."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        input_mode: str = "linear_input",
        algorithm: str = "auto",
        cell_clip: None = None,
        clip_nan: bool = False,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        activation: Activation = torch.tanh,
        recurrent_activation: Activation = torch.sigmoid,
        reset_after: bool = True,
        **unknown: Any,
    ) -> None:
        _refuse_projection(unknown)
        super().__init__(
            "RNN_" + one_of("nonlinearity", nonlinearity, ("tanh", "relu")).upper(),
            *(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional),
            *(0, device, dtype),
            input_mode=input_mode,
            algorithm=algorithm,
            cell_clip=cell_clip,
            clip_nan=clip_nan,
            variant=Variant(
                layer_norm,
                recurrent_dropout,
                zoneout,
                activation,
                recurrent_activation,
                reset_after,
            ),
        )
        self.nonlinearity = nonlinearity
