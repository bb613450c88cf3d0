"""Keeps a step that changes at every call from being compiled at every call."""

import torch

from .._core import private


class Allowance:
    """Credit for tracing or planning anew, counted in steps of the Python loop.

    Steps that run natively earn half of what they save. Those that take the loop earn a tenth, so
    a step that has settled becomes native again, and one that never does loses a tenth at most.
    """

    def __init__(self, price: int, purchases: int) -> None:
        self._price = price
        self._credit = self._most = float(price * purchases)

    def note_native(self, steps: int) -> None:
        self._credit += steps / 2

    def spend(self, steps: int, draws_noise: bool) -> bool:
        """If it declines, the call's `steps` take the loop."""
        self._credit = min(self._credit, self._most)
        if self._credit < self._price and not _may_be_run_again(draws_noise):
            self._credit += steps / 10
            return False
        self._credit = max(0, self._credit - self._price)
        return True


class WrongGuesses:
    """After a run that was in vain, some calls go straight to the loop."""

    def __init__(self) -> None:
        self._calls_left = 0

    def add(self) -> None:
        self._calls_left = 30

    def advise_the_loop(self) -> bool:
        if not self._calls_left or _may_be_run_again(draws_noise=True):
            return False
        self._calls_left -= 1
        return True


def _may_be_run_again(draws_noise: bool) -> bool:
    """A checkpoint runs a call twice, and needs the same saved tensors and noise from both."""
    if private.has_saved_tensor_hooks() or private.in_backward_pass():
        return True
    return draws_noise and not torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
