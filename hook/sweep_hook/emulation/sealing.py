"""Keeps made-up values out of the caches and the paths of `--keep`, where a real run would find them."""

from __future__ import annotations

import os
import threading
from typing import Any, Callable

from .. import link
from ..guard import listener
from ..patching import wrap

_sealed_by_pid: int | None = None  # A fork inherits this, and may belong to another trial than its parent.
_thread = threading.local()


def before_made_up_value() -> None:
    """Must be called before the script gets a value on the host that a real run would not have given it."""
    global _sealed_by_pid
    if not is_sealed() and not getattr(_thread, "is_hidden", False):
        listener.seal_kept_paths()
        link.send("made_up_value")
        _sealed_by_pid = os.getpid()


def is_sealed() -> bool:
    return _sealed_by_pid == os.getpid()


def hide_reads(owner: Any, name: str) -> None:
    """For a library's function that reads made-up values only for its own checks, and passes none of them on."""
    wrap(owner, name, _call_hidden)


def _call_hidden(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before, _thread.is_hidden = getattr(_thread, "is_hidden", False), True
    try:
        return function(*args, **kwargs)
    finally:
        _thread.is_hidden = before
