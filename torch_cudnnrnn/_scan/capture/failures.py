"""Puts the errors with which Dynamo refuses a step into the user's words."""

from typing import Any

from ..errors import CHANGES_OUTSIDE, NotNativeError, users_line

_PLAIN_REASONS = {
    "Data-dependent": "it branches on a tensor's value",
    "data-dependent": "it branches on a tensor's value",
    "side effect": "it changes something outside itself",
    "side-effect": "it changes something outside itself",
    "SideEffects": "it changes something outside itself",
    "does not belong to this Graph": "it changes something outside itself",
    "input mutation": f"it {CHANGES_OUTSIDE}",
    "leaf Variable": f"it {CHANGES_OUTSIDE}",
}


def explain_failure(error: BaseException, draws_in_python: bool) -> NotNativeError:
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    text = "\n".join(map(str, reversed(chain)))
    frames: Any = next(filter(None, [getattr(e, "real_stack", None) for e in chain[::-1]]), [])
    line = users_line([(frame.filename, frame.lineno) for frame in frames])
    if draws_in_python:  # Dynamo makes a tensor of such a number, and then blames that.
        return NotNativeError("it draws from Python's random module", line)
    plain = next((reason for words, reason in _PLAIN_REASONS.items() if words in text), None)
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [type(error).__name__]
    detail = next(
        (t.removeprefix("Explanation: ") for t in lines if t.startswith("Explanation: ")), lines[0]
    )
    reason = plain or f"Dynamo cannot trace it ({detail.rstrip('.')[:300]})"
    return NotNativeError(reason, line, uncertain=plain is None, may_settle=True)
