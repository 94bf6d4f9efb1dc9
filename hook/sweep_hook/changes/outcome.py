"""Tells sweep what has come of a change."""

from __future__ import annotations

import functools

from .. import link


@functools.lru_cache(maxsize=None)
def report_made(change: str, detail: str = "") -> None:
    """`detail` is what the advised line needs to know, such as the classes of the blocks."""
    link.send("changed", change=change, outcome={"Ok": detail})


@functools.lru_cache(maxsize=None)
def report_impossible(change: str, reason: str) -> None:
    link.send("changed", change=change, outcome={"Err": reason})
