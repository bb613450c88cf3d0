"""The steps of gpu_check.py. Each takes a device, "cpu" meaning the stand-in.

It returns JSON, or if it is long, yields a name and JSON for each result.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Entries = Iterator[tuple[str, Any]]
NEEDS_GPU = "not rehearsed: the stand-in cannot answer this"


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """A refusal is an answer too, and so is any other error, under another word."""
    try:
        return function(*arguments)
    except RuntimeError as error:
        is_refusal = any(sign in str(error) for sign in ("NOT_SUPPORTED", "cannot serve"))
        return f"{'refused' if is_refusal else 'failed'}: {str(error)[:300]}"


def record(path: Path, key: str, value: Any) -> None:
    """A later value replaces an earlier one of that key."""
    with path.open("a") as file:
        file.write(json.dumps([key, value]) + "\n")
