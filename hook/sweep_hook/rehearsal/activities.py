"""Divides a rehearsal into passages, and tells sweep to which of the run's activities each belongs."""

from __future__ import annotations

import re
import sys
from types import FrameType
from typing import Iterator, NamedTuple

from .. import link
from ..torch import sites
from ..torch.cuda_history import Recording

# `Kind` in src/trial/activity.rs has the same names.
TRAINING = "training"  # The trial's first steps.
VALIDATION = "validation"
SAMPLING = "sampling"
CHECKPOINT = "checkpoint"
LONGEST_BATCH = "longest batch"
LARGEST_BATCH = "largest batch"
THAWED_LAYERS = "thawed layers"
NEW_OPTIMIZER = "new optimizer"
OTHER_SHAPES = "other shapes"
GROWTH = "growth"
LATER_STEPS = "later steps"

BETWEEN_STEPS = (VALIDATION, SAMPLING, CHECKPOINT)

# What the name of a running function says of the work in it. The first that matches decides.
_FUNCTION_NAMES = (
    (re.compile(r"(^|_)(save|state_dict)($|_)"), CHECKPOINT),
    (re.compile(r"(^|_)(val|valid\w*|eval\w*|test\w*)($|_)"), VALIDATION),
    (re.compile(r"(^|_)(generate|sample)"), SAMPLING),
)


class Activity(NamedTuple):
    name: str
    line: sites.Line | None = None
    detail: str | None = None


def current_line() -> sites.Line | None:
    site = sites.of_frame(sys._getframe(), with_library=True)
    return site.user or site.library


def named_by_stack(training_functions: set[str]) -> str | None:
    """The activity that the innermost function is named for. One that also runs in a training step says nothing."""
    names = (name for name in function_names() if name not in training_functions)
    return next((activity for name in names for pattern, activity in _FUNCTION_NAMES if pattern.search(name)), None)


def function_names() -> Iterator[str]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("sweep_hook"):
            yield frame.f_code.co_name.lower()
        frame = frame.f_back


class Passages:
    """A passage is a stretch of the trace. One that was skipped has no allocations, and only a peak."""

    def __init__(self, recording: Recording | None) -> None:
        self._recording = recording
        self._skipped: dict[Activity, tuple[int, int]] = {}  # The highest peak of each activity, and its step.

    def end(self, activity: Activity, step: int, peak_bytes: int) -> None:
        if self._recording is not None:
            self._recording.end_passage()
        file, line = activity.line or (None, None)
        fields = {"name": activity.name, "detail": activity.detail, "file": file, "line": line}
        link.send("passage", **fields, step=step, allocated_bytes=peak_bytes)

    def note_skipped(self, activity: Activity, step: int, peak_bytes: int) -> None:
        if peak_bytes > self._skipped.get(activity, (0, 0))[0]:
            self._skipped[activity] = peak_bytes, step

    def pause(self) -> None:
        if self._recording is not None:
            self._recording.pause()

    def resume(self) -> None:
        if self._recording is not None:
            self._recording.resume()
        for activity, (peak_bytes, step) in self._skipped.items():
            self.end(activity, step, peak_bytes)
        self._skipped.clear()
