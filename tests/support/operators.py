"""Watching what reaches the operators."""

from cases import running_stacks_by
from torch.utils._python_dispatch import TorchDispatchMode

from torch_cudnnrnn._core.native import ops


class Recorder(TorchDispatchMode):
    """Collects (name, results) of `rnn`, `rnn_forward` and `rnn_backward`."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        if op.name().startswith("torch_cudnnrnn::rnn"):
            self.calls.append((op.name().split("::")[1], results))
        return results

    def names(self):
        return [name for name, _ in self.calls]


def operator_call(case, device):
    calls = []
    with running_stacks_by(lambda call: calls.append(call) or ops.rnn.default(*call)):
        case.call(case.layer(device=device), *case.inputs(device))
    call = calls[0]
    return call._replace(
        input=call.input.detach().requires_grad_(),
        states=[s.detach().requires_grad_() for s in call.states],
    )
