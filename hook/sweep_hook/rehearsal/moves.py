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
    """Only a trace function can make a move, or see a function's names as it returns. It slows the script."""

    def __init__(self, is_wanted: Callable[[CodeType], bool], on_return: Callable[[FrameType], None]) -> None:
        """`on_return` gets each returning frame whose code `is_wanted`."""
        self._is_wanted, self._on_return = is_wanted, on_return
        self._waiting: list[Move] = []

    def start(self) -> None:
        sys.settrace(self._on_call)

    def is_waiting(self, move: Move) -> bool:
        return move in self._waiting

    def add(self, move: Move) -> None:
        self._waiting.append(move)
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code is move.code:
                frame.f_trace = self._in_frame
            frame = frame.f_back

    def cancel(self, move: Move) -> None:
        if move in self._waiting:
            self._waiting.remove(move)

    def _is_traced(self, code: CodeType) -> bool:
        return self._is_wanted(code) or bool(self._waiting and any(move.code is code for move in self._waiting))

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        return self._in_frame if self._is_traced(frame.f_code) else None

    def _in_frame(self, frame: FrameType, event: str, argument: object) -> Any:
        due = [move for move in self._waiting if move.code is frame.f_code and frame.f_lineno in move.lines]
        if due and event == "line":
            with contextlib.suppress(Exception):  # The counter may be a property, or Python may refuse the jump.
                due[0].make(frame)
            self.cancel(due[0])
        elif event == "return" and self._is_wanted(frame.f_code):
            self._on_return(frame)
        if not self._is_traced(frame.f_code):
            frame.f_trace = None
        return frame.f_trace
