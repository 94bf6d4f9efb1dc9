"""How far a rehearsal goes. It counts steps and work, never time, so that a busy machine gives the same answer."""

from __future__ import annotations

import enum
from typing import Any

# Work is counted in ops. Each step of `--rehearse` allows this many, or this share of a real step's if that is more.
_OPS_PER_STEP = 150
_REAL_STEPS_PER_STEP = 0.01
# Until this share of the budget is used, the script goes through every step.
_STEPWISE_SHARE = 0.6
# What happens between two epochs takes about as long as this many skipped steps.
_STEPS_PER_EPOCH = 5
# From this share on, it goes to the end of the run.
_CLOSING_SHARE = 0.85
# A route is followed for a few more steps than it needs, since another batch size can shift it.
_ROUTE_MARGIN_STEPS = 4


class Pace(enum.IntEnum):
    STEPWISE = 0  # The script goes through every step.
    BY_EPOCHS = 1  # Epochs are cut short, and counters are moved to the steps at which something is due.
    CLOSING = 2  # Epochs are left out too.
    OVER = 3


class Budget:
    """A route says how far an earlier rehearsal went until it found its last news: `Route` in rehearsal.rs."""

    def __init__(self, settings: dict[str, Any]) -> None:
        """`Rehearsal` in src/script/rehearsal.rs has the fields of the settings."""
        self.allowed_steps: int = settings["steps"]
        self._route: list[int] = settings["route"]["steps"]
        self._route_epochs: int = settings["route"]["epochs"]
        self._goes_beyond_route: bool = settings["goes_beyond_route"]
        self.is_seeking = bool(settings["sought"])  # Whether work that an earlier rehearsal has found is still to come.
        self.pace = Pace.STEPWISE
        self.steps = 0  # Those that the script has gone through.
        self.epochs = 0
        self.ops = 0
        self._allowed_ops = float("inf")
        self._steps_by_pace = [0] * len(Pace)
        self._news_by_pace = [0] * len(Pace)
        self._epochs_until_news = 0

    def start(self, ops_per_real_step: int) -> None:
        """Called after the trial's first steps, which are free."""
        self.ops = 0
        self._allowed_ops = self.allowed_steps * max(_OPS_PER_STEP, _REAL_STEPS_PER_STEP * ops_per_real_step)

    def is_overdrawn(self) -> bool:
        """Whether the rehearsal must stop in the middle of a step or of a validation."""
        return self.ops > 2 * self._allowed_ops

    def is_half_used(self) -> bool:
        return self.ops > self._allowed_ops / 2

    def note_news(self) -> None:
        self._news_by_pace[self.pace] = self._steps_by_pace[self.pace] + 1
        if self.pace > Pace.STEPWISE:
            self._epochs_until_news = self.epochs

    def route_taken(self) -> dict[str, Any]:
        """Closing goes by the length of the epochs before it, so news there needs those too."""
        route = self._news_by_pace[: Pace.OVER]
        if route[Pace.CLOSING]:
            route[Pace.BY_EPOCHS] = self._steps_by_pace[Pace.BY_EPOCHS]
        return {"steps": route, "epochs": self._epochs_until_news}

    def count_step(self) -> None:
        self.steps += 1
        self._steps_by_pace[self.pace] += 1
        work_share = self.ops / self._allowed_ops
        if self.pace is Pace.STEPWISE and work_share >= 1:  # A larger batch has made the route too costly.
            self.pace, self._goes_beyond_route = Pace.BY_EPOCHS, True
            self.ops = int(_STEPWISE_SHARE * self._allowed_ops)
        elif self.pace < Pace.OVER and self._steps_by_pace[self.pace] >= self._least_steps():
            share = max((self.steps + _STEPS_PER_EPOCH * self.epochs) / self.allowed_steps, work_share)
            is_on_route = any(self._route[self.pace + 1 :]) or (self.is_seeking and self.pace is Pace.STEPWISE)
            lacks_epochs = self.pace is Pace.BY_EPOCHS and 0 < self._route_epochs >= self.epochs
            goes_on = self._goes_beyond_route or lacks_epochs
            if share >= (_STEPWISE_SHARE, _CLOSING_SHARE, 1)[self.pace] or (is_on_route and not goes_on):
                self.pace = Pace(self.pace + 1)
            elif not (goes_on or self.is_seeking):
                self.pace = Pace.OVER

    def hurry(self, pace: Pace) -> None:
        self.pace = max(self.pace, pace)

    def _least_steps(self) -> int:
        return self._route[self.pace] + _ROUTE_MARGIN_STEPS
