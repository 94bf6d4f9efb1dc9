"""Repeats a call that a signal has interrupted while it was waiting for the listener.

Without the listener these calls cannot be interrupted, so Python does not repeat them as it does `open`.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from .replacing import wrap_os_function

_FUNCTIONS = ("mkdir", "rmdir", "remove", "unlink", "rename", "replace", "link", "symlink", "chmod", "utime", "kill")


def repeat_interrupted_calls() -> None:
    for name in _FUNCTIONS:
        wrap_os_function(name, _repeat)


def _repeat(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    while True:
        with contextlib.suppress(InterruptedError):
            return function(*args, **kwargs)
