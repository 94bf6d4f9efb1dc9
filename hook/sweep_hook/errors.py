"""Ends the trial where an out-of-memory error is raised, before the script can catch it or clean up after it.

PyTorch's own count of them cannot be used: it includes those from which cuDNN recovers by choosing another algorithm.
Those never reach Python.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from types import FrameType
from typing import Any, Callable, NoReturn

from . import link
from .patching import wrap

_MONITORING_TOOL_ID = 4  # One of the two ids that `sys.monitoring` reserves for no kind of tool.
_MAX_MESSAGE_LENGTH = 2000
# `failure.rs` in src/script/ decides from the same text whether the host or the GPU ran out.
_OUT_OF_MEMORY = (
    r"(?i)^(_Array)?MemoryError|out.?of.?(device.)?memory|cannot allocate memory|memory allocation of"
    r"|DefaultCPUAllocator|cudaErrorMemoryAllocation"
)
_HOOK_FOLDER = os.path.join(os.path.dirname(__file__), "")

listeners: list[Callable[[str], None]] = []  # Each gets an out-of-memory error's text before the trial ends.


def watch_error_type(error_type: type | None) -> None:
    """Reports errors of a framework's own type, by wrapping its constructor."""

    def construct(initialize: Callable[..., None], error: BaseException, *args: Any, **kwargs: Any) -> None:
        initialize(error, *args, **kwargs)
        _report(error)

    if error_type is not None and error_type.__module__ != "builtins":
        with contextlib.suppress(TypeError):  # Some compiled types cannot be changed.
            wrap(error_type, "__init__", construct)


def watch_cpu_errors() -> None:
    """A failed allocation on the CPU raises a built-in type, which can only be watched from Python 3.12 on."""
    monitoring = getattr(sys, "monitoring", None)
    if link.ON_GPU or monitoring is None or monitoring.get_tool(_MONITORING_TOOL_ID):
        return

    def on_raise(code: object, offset: int, error: BaseException) -> None:
        if isinstance(error, MemoryError) or type(error) is RuntimeError:
            _report(error)

    monitoring.use_tool_id(_MONITORING_TOOL_ID, "sweep")
    monitoring.register_callback(_MONITORING_TOOL_ID, monitoring.events.RAISE, on_raise)
    monitoring.set_events(_MONITORING_TOOL_ID, monitoring.events.RAISE)


def is_out_of_memory(error: BaseException) -> bool:
    return re.search(_OUT_OF_MEMORY, text_of(error)) is not None


def text_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:_MAX_MESSAGE_LENGTH]


def _report(error: BaseException) -> None:
    if not is_out_of_memory(error):
        return
    text = text_of(error)
    for listener in listeners:
        listener(text)
    if sys.version_info >= (3, 12):
        _end_trial(error, text)
    else:
        _before_next_instruction(lambda: _end_trial(error, text))


def _before_next_instruction(action: Callable[[], NoReturn]) -> None:
    """Calls `action` as soon as this thread is about to run Python code outside the hook.

    Before Python 3.12, an error from compiled code is constructed only when it reaches a handler. The frames that it
    has left are in its traceback, which is attached just after the constructor returns.
    """

    def trace(frame: FrameType, event: str, argument: object) -> None:
        action()

    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_HOOK_FOLDER):
        frame = frame.f_back
    if frame is None:  # The error has reached no handler, and the interpreter is about to print it.
        sys.excepthook = lambda *_: action()
        return
    while frame is not None:
        frame.f_trace, frame.f_trace_opcodes = trace, True
        frame = frame.f_back
    sys.settrace(trace)


def _end_trial(error: BaseException, text: str) -> NoReturn:
    import traceback  # It is imported late because every Python process of a trial loads the hook.

    from .torch.sites import user_file_name

    lines: list[str] = []
    with contextlib.suppress(Exception):  # The host may have no memory left for this.
        frames = _frames_with_callers(error)
        lines = [f"{user_file_name(it.filename)}:{it.lineno}" for it in frames if user_file_name(it.filename)]
        parts = traceback.format_list(frames) + traceback.format_exception_only(type(error), error)
        sys.stderr.write("".join(["Traceback (most recent call last):\n", *parts]))
    link.end_trial("raised", text=text, line=lines[-1] if lines else None)


def _frames_with_callers(error: BaseException) -> list[Any]:
    """Those that Python would print if nothing caught the error, less the hook's own."""
    import threading
    import traceback

    passed = error.__traceback__
    caller = passed.tb_frame.f_back if passed else sys._getframe()
    frames = [*(traceback.extract_stack(caller) if caller else ()), *traceback.extract_tb(passed)]
    if type(threading.current_thread()).__name__ == "_DummyThread":  # Autograd's thread works for the main one.
        frames[:0] = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return [frame for frame in frames if not frame.filename.startswith(_HOOK_FOLDER)]
