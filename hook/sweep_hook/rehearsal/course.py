"""The course of a rehearsal: at which step of the run it is, whether it is skipping, and what it has covered."""

from __future__ import annotations

import enum
from typing import Any, Callable, NoReturn

from .. import link
from ..torch.cuda_history import Recording
from . import activities, memory
from .activities import Activity, Passages
from .budget import Budget
from .gradients import Gradients

# A skipped call or step runs again once memory has risen so far that its peak would be higher by this share.
_RERUN_SHARE = 0.1
# Less growth than this share of the peak is not projected.
_NOTABLE_SHARE = 0.002
# If skipped steps keep less than half of what real ones did over this many, the growth is inside the model.
_STEPS_TO_COMPARE_GROWTH = 4


class Shortcuts(enum.IntEnum):
    """What a rehearsal may leave out. Each allows those before it. After an error sweep tries again with fewer."""

    NONE = 0
    REPEATED_CALLS = 1
    TRAINING_BATCHES = 2
    ALL = 3


class Course:
    def __init__(self, settings: dict[str, Any], recording: Recording | None) -> None:
        self.shortcuts = Shortcuts[settings["shortcuts"].upper()]
        self.budget = Budget(settings)
        self.passages = Passages(recording)
        self.meter, self.ballast, self.gradients = memory.Meter(), memory.Ballast(), Gradients()
        self.step = 0  # The last step of the real run that is over. It is ahead of the steps that were gone through.
        self.total_steps: int | None = None  # The length of the real run, once that is known.
        self.coverage: dict[str, Any] = {}  # More fields for the report of `send_coverage`.
        self.before_end: Callable[[], None] = lambda: None
        self._until_bytes: float = settings["until_bytes"] or float("inf")
        self.is_skipping = False
        self.may_skip_steps = self.shortcuts >= Shortcuts.REPEATED_CALLS
        self.is_in_step = False  # Whether a forward pass of this step has begun.
        self.has_skipped_call = False  # Whether a forward pass of this step was skipped.
        self.training = Activity(activities.TRAINING)  # What a real training step now belongs to.
        self.activity = self.training
        self.training_peak_bytes = 0  # That of the first steps.
        self._next_training: Activity | None = None  # What the training steps return to after a special batch.
        self._real_steps: set[int] = set()  # The coming steps that must run, counted as the budget does.
        self._passage_peak_bytes = self._step_peak_bytes = self._highest_step_peak_bytes = 0
        self._highest_peak_bytes = 0  # That of any passage.
        self._last_real = (0, 0)  # The peak of the last real step, and what was held after it.
        self._held_in_epoch: list[tuple[int, int]] = []  # A step, and what was held after it.
        self._held_by_epoch: list[tuple[int, int]] = []  # The same, for the first step of each epoch.
        self._growth_of_real_steps: tuple[int, float] | None = None  # Until which step to compare it, and its slope.

    @property
    def has_begun(self) -> bool:
        """Whether the trial's first steps, in which nothing is left out, are over."""
        return self.budget.steps >= link.STEPS

    def held_bytes(self) -> int:
        return self.meter.read()[0] - self.gradients.extra_bytes()

    def take_peak(self) -> int:
        """The peak since the last call, which also counts for the present passage."""
        peak_bytes = self.meter.take_peak()
        self._passage_peak_bytes = max(self._passage_peak_bytes, peak_bytes)
        return peak_bytes

    def is_worth_rerun(self, peak_bytes: int, earlier_peak_bytes: int) -> bool:
        return peak_bytes > (1 + _RERUN_SHARE) * earlier_peak_bytes

    def stop_skipping(self) -> None:
        if self.is_skipping:
            self.is_skipping = False
            self.gradients.release()
            self.passages.resume()
            self.meter.take_peak()

    def run_steps(self, *distances: int) -> None:
        """Makes coming steps real. The step under way is at distance 0."""
        self._real_steps.update(self.budget.steps + distance for distance in distances)
        if 0 in distances:
            self.stop_skipping()

    def found_new_training(self, name: str | None = None) -> None:
        """The next step runs too, because a step's peak depends on what the one before has left."""
        if self.has_begun:
            self.budget.note_news()
            self.run_steps(0, 1)
            if name is not None and self._next_training is None:
                self._rename_training(Activity(name, self.training.line))

    def expect_batch(self, name: str, detail: str | None) -> None:
        """Names the steps until skipping starts again after a batch that a loader has just delivered."""
        self.found_new_training()
        self._next_training = self._next_training or self.training
        self._rename_training(Activity(name, self.training.line, detail))

    def begin(self, activity: Activity) -> None:
        """Ends the present passage, unless it is of the same activity."""
        if activity.name in activities.BETWEEN_STEPS and self.has_begun:
            self.budget.note_news()
        self.stop_skipping()
        if activity.name != self.activity.name:
            self._end_passage()
            self.activity = activity

    def begin_forward_pass(self) -> None:
        self.is_in_step = True
        if not self.is_skipping:
            if self.training.line is None:
                self._rename_training(self.training._replace(line=activities.current_line()))
            self.begin(self.training)

    def end_step(self) -> None:
        held_bytes = self.held_bytes()
        if self.is_skipping:
            self._end_skipped_step(held_bytes)
        else:
            self._end_passage()
            self._highest_step_peak_bytes = max(self._highest_step_peak_bytes, self._step_peak_bytes)
            if not self.has_skipped_call:
                self._last_real = self._step_peak_bytes, held_bytes
        self.step += 1
        self.budget.count_step()
        self.is_in_step = self.has_skipped_call = False
        self._step_peak_bytes = 0
        self._follow_growth(held_bytes)
        if self.budget.steps == link.STEPS:
            self.training_peak_bytes = self._highest_step_peak_bytes
            self.training = self.training._replace(name=activities.LATER_STEPS)
        is_real = self.budget.steps in self._real_steps or not (self.has_begun and self.may_skip_steps)
        if self._next_training is not None and not is_real:
            self.training, self._next_training = self._next_training, None
        self.activity = self.training
        if is_real:
            self.stop_skipping()
        elif not self.is_skipping:
            self._start_skipping()

    def begin_epoch(self) -> None:
        self.budget.epochs += bool(self._held_in_epoch)
        self._held_in_epoch = []

    def knows_growth(self) -> bool:
        """Whether this epoch has had enough steps to project from."""
        return not self.ballast.is_watching or len(self._held_in_epoch) > _STEPS_TO_COMPARE_GROWTH

    def growth_per_step(self, across_epochs: bool = False) -> float:
        has_epochs = across_epochs and len(self._held_by_epoch) > 2
        return memory.slope(self._held_by_epoch if has_epochs else self._held_in_epoch)

    def advance_to(self, step: int, across_epochs: bool = False) -> None:
        """Leaves out the steps up to this one, and takes the memory that they would have kept."""
        step = min(step, self.total_steps - 1) if self.total_steps else step
        if step > self.step:
            self.project(self.growth_per_step(across_epochs) * (step - self.step))
            self.step = step

    def is_notable(self, growth_bytes: float) -> bool:
        return growth_bytes > _NOTABLE_SHARE * self.training_peak_bytes

    def project(self, growth_bytes: float) -> None:
        if self.is_notable(growth_bytes):
            self.ballast.add(int(growth_bytes))
            self.coverage["is_projected"] = True
            self.budget.note_news()

    def send_coverage(self) -> None:
        """It is sent again and again, in case the script dies."""
        growth_bytes = self.growth_per_step(across_epochs=True)
        link.send(
            "rehearsed",
            last_step=self.step,
            total_steps=self.total_steps,
            epochs=self.budget.epochs,
            growth_bytes_per_step=int(growth_bytes) if self.is_notable(growth_bytes * self.step) else None,
            route=self.budget.route_taken(),
            **self.coverage,
        )

    def send_last_passage(self) -> None:
        self.stop_skipping()
        self._end_passage()

    def finish(self) -> NoReturn:
        self._until_bytes = float("inf")
        self.send_last_passage()
        self.send_coverage()
        self.before_end()
        link.end_trial("rehearsal_over")

    def _rename_training(self, training: Activity) -> None:
        self.activity = training if self.activity is self.training else self.activity
        self.training = training

    def _end_passage(self) -> None:
        self.take_peak()
        is_step = self.activity.name not in activities.BETWEEN_STEPS
        self.passages.end(self.activity, self.step + is_step, self._passage_peak_bytes)
        if is_step:
            self._step_peak_bytes = max(self._step_peak_bytes, self._passage_peak_bytes)
        self._highest_peak_bytes = max(self._highest_peak_bytes, self._passage_peak_bytes)
        self._passage_peak_bytes = 0
        if self.has_begun:
            self.send_coverage()
            if self._highest_peak_bytes >= self._until_bytes:
                self.finish()

    def _start_skipping(self) -> None:
        recent = self._held_in_epoch[-3:]
        if self._growth_of_real_steps is None and self.is_notable(memory.slope(recent) * self.budget.allowed_steps):
            self._growth_of_real_steps = self.step + _STEPS_TO_COMPARE_GROWTH, memory.slope(recent)
        self.is_skipping = True
        self.passages.pause()

    def _end_skipped_step(self, held_bytes: int) -> None:
        """A skipped step would have peaked as the last real one did, plus what memory has gained since."""
        real_peak_bytes, real_held_bytes = self._last_real
        peak_bytes = real_peak_bytes + held_bytes - real_held_bytes
        activity = self.training._replace(name=activities.GROWTH, detail=None)
        # Code that is not skipped, such as a compiled function, may have gone higher by itself.
        own_peak_bytes = self.meter.read()[1] - self.gradients.shared_bytes
        if own_peak_bytes > max(peak_bytes, self._highest_peak_bytes):
            peak_bytes, activity = own_peak_bytes, activity._replace(name=activities.LATER_STEPS)
            self._highest_peak_bytes = peak_bytes
        if peak_bytes > self._highest_step_peak_bytes and self.is_notable(peak_bytes - real_peak_bytes):
            self.passages.note_skipped(activity, self.step + 1, peak_bytes)
            self.budget.note_news()
            if self.is_worth_rerun(peak_bytes, self._highest_step_peak_bytes):
                self._highest_step_peak_bytes = peak_bytes
                self._rename_training(activity)
                self.run_steps(1)

    def _follow_growth(self, held_bytes: int) -> None:
        if not self._held_in_epoch:
            self._held_by_epoch.append((self.step, held_bytes))
        self._held_in_epoch.append((self.step, held_bytes))
        if not self.ballast.is_watching:
            self.ballast.is_watching = self.growth_per_step() > 0 or self.growth_per_step(across_epochs=True) > 0
        if self._growth_of_real_steps is not None and self.step == self._growth_of_real_steps[0]:
            skipped = self._held_in_epoch[-_STEPS_TO_COMPARE_GROWTH:]
            if len(skipped) > 2 and memory.slope(skipped) < self._growth_of_real_steps[1] / 2:
                self.may_skip_steps, self._held_in_epoch = False, []
                self._rename_training(self.training._replace(name=activities.GROWTH))
