"""Tells sweep what the emulator had to guess, and when it cannot go on."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Iterator, NoReturn

from .. import link
from ..torch import sites

_sent: set[tuple[sites.Line, str]] = set()
_thread = threading.local()


def refuse(reason: str) -> NoReturn:
    """`reason` completes "this script cannot be estimated, because"."""
    link.end_trial("not_emulated", reason=reason)


def current_line() -> sites.Line:
    """The user's line, or else a library's. A backward pass has a thread of its own, and is asked of the main one."""
    site = sites.of_frame(sys._getframe(), with_library=True)
    if site == sites.NO_SITE:
        site = sites.of_frame(sys._current_frames().get(threading.main_thread().ident or 0), with_library=True)
    return site.user or site.library or ("(unknown)", 0)


def guess(what: str, line: sites.Line | None = None) -> None:
    if is_silenced():
        return
    line = line or current_line()
    if (line, what) not in _sent:
        _sent.add((line, what))
        link.send("guess", file=line[0], line=line[1], what=what)


def is_silenced() -> bool:
    return bool(getattr(_thread, "is_silenced", False))


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """For code whose guesses cannot change what the script allocates afterwards."""
    before, _thread.is_silenced = is_silenced(), True
    try:
        yield
    finally:
        _thread.is_silenced = before
