"""Tells from a script's bytecode that a number which it reads can decide nothing, so that no trial is spent on it."""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType

_FORMATTING = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")


def is_only_shown() -> bool:
    """Whether the number that is being read goes straight into an f-string, or is dropped."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).split(".")[0] in ("sweep_hook", "torch"):
        frame = frame.f_back
    return _is_only_shown_at(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=None)
def _is_only_shown_at(code: CodeType, offset: int) -> bool:
    instructions = list(dis.get_instructions(code))
    running = [it.opname for it in instructions if it.offset <= offset][-1]
    # A format's specification is loaded between the number and its formatting.
    following = [it.opname for it in instructions if it.offset > offset and it.opname != "LOAD_CONST"][:1]
    is_call = running.startswith(("CALL", "PRECALL"))
    return running in _FORMATTING or (is_call and any(it in (*_FORMATTING, "POP_TOP") for it in following))
