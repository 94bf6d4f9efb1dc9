"""Tells sweep of out-of-memory errors as they are raised, so that one counts even if the script catches it.

PyTorch's own count of them does not serve: it includes those from which cuDNN recovers by choosing another algorithm.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable

from . import link
from .patching import around

_MONITORING_TOOL = 4  # One of the two numbers that Python assigns to no kind of tool.

listeners: list[Callable[[str], None]] = []  # They hear of an error before sweep does.


def watch(error_type: type | None) -> None:
    """Reports every error of this type that reaches Python."""

    def made(initialize: Callable[..., None], error: BaseException, *args: Any, **kwargs: Any) -> None:
        initialize(error, *args, **kwargs)
        _report(error)

    if error_type is not None and error_type.__module__ != "builtins":
        with contextlib.suppress(TypeError):  # A type that cannot be changed.
            around(error_type, "__init__", made)


def watch_host() -> None:
    """A failed allocation on the CPU has a built-in type. Those can be watched from Python 3.12 on."""
    monitoring = getattr(sys, "monitoring", None)
    if link.ON_GPU or monitoring is None or monitoring.get_tool(_MONITORING_TOOL):
        return

    def raised(code: object, offset: int, error: BaseException) -> None:
        if isinstance(error, MemoryError) or type(error) is RuntimeError:
            _report(error)

    monitoring.use_tool_id(_MONITORING_TOOL, "sweep")
    monitoring.register_callback(_MONITORING_TOOL, monitoring.events.RAISE, raised)
    monitoring.set_events(_MONITORING_TOOL, monitoring.events.RAISE)


def _report(error: BaseException) -> None:
    text = f"{type(error).__name__}: {error}"[:2000]
    if "memory" in text.lower():  # sweep decides what it means.
        for listener in listeners:
            listener(text)
        link.tell("raised", text=text)
