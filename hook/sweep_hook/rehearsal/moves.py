"""Changes a running function when it next reaches a line: gives a counter another value, or leaves a loop."""

from __future__ import annotations

import contextlib
import sys
import warnings
from types import CodeType, FrameType
from typing import Any, Callable, Container, NamedTuple


class Move(NamedTuple):
    code: CodeType
    lines: Container[int]
    make: Callable[[FrameType], None]


def leave_loop(line: int, function: str, frame: FrameType) -> None:
    """Python has no way to break a loop from outside. So it starts the loop again, and `range` is empty this once."""
    names = frame.f_globals
    original = names.get(function)

    def empty_range(*_: Any, **__: Any) -> range:
        if original is None:
            del names[function]
        else:
            names[function] = original
        return range(0)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python 3.12 warns that it gives None to the names without a value.
        frame.f_lineno = line  # type: ignore[misc]  # A trace function may set it.
    names[function] = empty_range


class Moves:
    """Only a trace function can make a move. One is set only while a move waits, since it slows the script."""

    def __init__(self) -> None:
        self._waiting: list[Move] = []
        self._other_tracer: Any = None

    def is_waiting(self, move: Move) -> bool:
        return move in self._waiting

    def add(self, move: Move) -> None:
        if not self._waiting:
            self._other_tracer = sys.gettrace()
        self._waiting.append(move)
        sys.settrace(self._on_call)
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code is move.code:
                frame.f_trace = self._on_line
            frame = frame.f_back

    def cancel(self, move: Move) -> None:
        if move in self._waiting:
            self._waiting.remove(move)
            if not self._waiting:
                sys.settrace(self._other_tracer)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        return self._on_line if any(move.code is frame.f_code for move in self._waiting) else None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        due = [move for move in self._waiting if move.code is frame.f_code and frame.f_lineno in move.lines]
        if due and event == "line":
            with contextlib.suppress(Exception):  # The counter may be a property, or Python may refuse the jump.
                due[0].make(frame)
            self.cancel(due[0])
        if any(move.code is frame.f_code for move in self._waiting):
            return self._on_line
        frame.f_trace = None
        return None
