"""Tells sweep what the emulator had to guess, and when it cannot go on."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Iterator, NoReturn

from .. import link
from ..torch import sites

_sent: set[tuple[sites.Line, str]] = set()
_UNKNOWN_LINE = ("(unknown)", 0)
_thread = threading.local()


def refuse(reason: str) -> NoReturn:
    """`reason` completes "this script cannot be estimated, because"."""
    link.end_trial("not_emulated", reason=reason)


def current_site() -> sites.Site:
    """A backward pass has a thread of its own, so the main one is asked if this one runs no line of the script."""
    site = sites.of_frame(sys._getframe(), with_library=True)
    if site == sites.NO_SITE:
        site = sites.of_frame(sys._current_frames().get(threading.main_thread().ident or 0), with_library=True)
    return site


def current_line() -> sites.Line:
    """The user's line, or else a library's."""
    site = current_site()
    return site.user or site.library or _UNKNOWN_LINE


def innermost_line(site: sites.Site) -> sites.Line:
    """It stays the same when checkpointing repeats a library's code, with none of the user's lines above it."""
    return site.library or site.user or _UNKNOWN_LINE


def guess(what: str, site: sites.Site | None = None, kind: str | None = None) -> None:
    """A guess with a `kind` has ends that sweep can ask for, as `ends.py` describes."""
    if is_silenced():
        return
    site = site or current_site()
    if (innermost_line(site), what) not in _sent:
        _sent.add((innermost_line(site), what))
        file, line = site.user or innermost_line(site)
        library_file, library_line = site.library or (None, None)
        link.send(
            "guess", file=file, line=line, library_file=library_file, library_line=library_line, what=what, kind=kind
        )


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
