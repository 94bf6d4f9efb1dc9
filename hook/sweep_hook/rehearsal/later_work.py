"""Records the ops of what a run does beside its first steps. src/trial/later_work.rs adds up their times."""

from __future__ import annotations

import collections
import contextlib
from typing import Hashable, Iterator

from .. import link
from ..timing.recorder import Recorder
from ..timing.records import Record
from . import activities

# Each step may have other shapes than the one before, and the first few tell enough.
_MOST_STEPS_OF_OTHER_SHAPES = 4
# A generation makes a new call for each token. After so many of an occurrence's calls, one in so many is recorded.
_CALLS_RECORDED = 12


class LaterWork:
    """An occurrence is all the work of one activity between two steps, or a training step that is new."""

    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder
        self._name: str | None = None
        self._step = 0
        self._whole, self._of_batch = Record(), Record()  # Before and since a loader's last batch.
        self._batches: collections.Counter[str] = collections.Counter()  # By the name of their data.
        self._written_bytes = self._calls = 0
        self._is_whole = True
        self._sent: dict[Hashable, int] = {}  # The number of each record that sweep has.
        self._steps_of_other_shapes = 0

    def begin(self, name: str, step: int) -> None:
        """Ends the present occurrence, unless it is of the same activity."""
        if name == self._name or self._recorder is None:
            return
        self.end()
        self._steps_of_other_shapes += name == activities.OTHER_SHAPES
        if name != activities.OTHER_SHAPES or self._steps_of_other_shapes <= _MOST_STEPS_OF_OTHER_SHAPES:
            self._name, self._step = name, step
            self._recorder.divert_to(self._of_batch)

    def end_work_between_steps(self) -> None:
        if self._name in activities.BETWEEN_STEPS:
            self.end()

    def end(self, is_whole: bool = True) -> None:
        if self._name is None:
            return
        self._divert_to(None)
        self._whole.extend(self._of_batch)
        if self._written_bytes:
            self._whole.add({"name": "write", "options": {"bytes": [self._written_bytes]}})
        key = (
            self._name,
            self._whole.count_ops(),
            self._written_bytes,
            self._name in activities.BETWEEN_STEPS or self._step,
        )
        record = None if key in self._sent else self._whole.as_json()
        occurrence = {"name": self._name, "step": self._step, "is_whole": is_whole and self._is_whole}
        occurrence["record"] = self._sent.setdefault(key, len(self._sent))
        link.send("later_work", occurrence=occurrence, record=record, batches=self._batches)
        self.withdraw()

    def withdraw(self) -> None:
        """Forgets the present occurrence."""
        self._divert_to(None)
        self._name, self._written_bytes, self._calls, self._is_whole = None, 0, 0, True
        self._whole, self._of_batch, self._batches = Record(), Record(), collections.Counter()

    @contextlib.contextmanager
    def recording_call(self, last: Record) -> Iterator[Record]:
        """Gives the record that a skipped call will count as. `last` is that of the model's last call."""
        self._calls += 1
        is_recorded = self._calls <= _CALLS_RECORDED or self._calls % _CALLS_RECORDED == 0 or not last.count_ops()
        record = Record() if is_recorded else last
        if self._name is not None and self._recorder is not None:
            self._recorder.divert_to(record if is_recorded else None, is_silent=not is_recorded)
        try:
            yield record
        finally:
            self._divert_to(self._of_batch)
            self.add_call(record)

    def add_call(self, record: Record) -> None:
        if self._name is not None:
            self._of_batch.extend(record)

    def add_written(self, size: int) -> None:
        self._written_bytes += size if self._name is not None else 0

    def next_batch(self, data: str, more: int | None = 0) -> None:
        """`more` batches like the last one were left out before it. It is None if their number is not known."""
        if self._name is not None:
            self._is_whole &= more is not None
            self._batches[data] += 1 + (more or 0)
            self._whole.extend(self._of_batch, 1 + (more or 0))
            self._of_batch = Record()
            self._divert_to(self._of_batch)

    def _divert_to(self, record: Record | None) -> None:
        if self._name is not None and self._recorder is not None:
            self._recorder.divert_to(record)
