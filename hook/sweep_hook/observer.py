"""The interface through which `sweep profile` and `sweep leak` follow a PyTorch script's training loop."""

from __future__ import annotations

import enum
from typing import Any


class Event(enum.Enum):
    """Something that a training loop does."""

    OPTIMIZER_CREATED = enum.auto()
    FORWARD_START = enum.auto()  # The outermost module is called, with gradients.
    VALIDATION_START = enum.auto()  # The outermost module is called in evaluation mode, without gradients.
    BACKWARD_START = enum.auto()
    BACKWARD_END = enum.auto()
    UPDATE_START = enum.auto()  # `optimizer.step()` is called.
    UPDATE_END = enum.auto()


class StepObserver:
    """This base class ignores everything, and is the observer of `sweep exec` on the CPU."""

    def on_event(self, event: Event, optimizer: Any = None) -> None:
        """`optimizer` is given with UPDATE_START and UPDATE_END.

        FORWARD_START and VALIDATION_START need a hook on every module, so only an observer that sets one gets them.
        """

    def is_skipping(self) -> bool:
        """Whether the step under way is one that a rehearsal skips."""
        return False

    def on_step(self, count: int) -> None:
        """Called when step number `count`, from 1, has ended, and before it is reported to sweep."""
