"""The course of a rehearsal: at which step of the run it is, whether it is skipping, and what it has covered."""

from __future__ import annotations

import enum
from typing import Any, Callable, NoReturn

from .. import link
from ..torch.cuda_history import Recording
from . import activities
from .activities import Activity, Passages
from .budget import Budget
from .gradients import Gradients
from .growth import Ballast, Growth
from .later_work import LaterWork
from .meter import Meter

# A skipped call or step runs again once memory has risen so far that its peak would be higher by this share.
_RERUN_SHARE = 0.1
# Less growth than this share of the first steps' peak is not projected.
_NOTABLE_SHARE = 0.002
# Of several things that are new in one step, the first of these names it.
_CAUSES = (activities.THAWED_LAYERS, activities.NEW_OPTIMIZER, activities.OTHER_SHAPES)
_TIMED_STEPS = (*_CAUSES, activities.LONGEST_BATCH, activities.LARGEST_BATCH)


class Shortcuts(enum.IntEnum):
    """What a rehearsal may leave out. `Shortcuts` in src/script/rehearsal.rs explains each."""

    NONE = 0
    REPEATED_CALLS = 1
    TRAINING_BATCHES = 2
    ALL = 3


class Course:
    def __init__(self, settings: dict[str, Any], recording: Recording | None, later_work: LaterWork) -> None:
        self.shortcuts = Shortcuts[settings["shortcuts"].upper()]
        self.budget, self.passages = Budget(settings), Passages(recording)
        self.later_work = later_work
        self.meter, self.gradients, self.growth, self.ballast = Meter(), Gradients(), Growth(), Ballast()
        self.step = 0  # The last step of the real run that is over. It is ahead of the steps that were gone through.
        self.total_steps: int | None = None  # The length of the real run, once that is known.
        self.coverage: dict[str, Any] = {}  # More fields for `send_coverage`.
        self.before_end: Callable[[], None] = lambda: None
        self._until_bytes: float = (1 - _NOTABLE_SHARE) * (settings["until_bytes"] or float("inf"))

        self._sought = {Activity(name, (file, line) if file else None) for name, file, line in settings["sought"]}

        self.is_skipping = False
        self.may_skip_steps = self.shortcuts >= Shortcuts.REPEATED_CALLS
        self.is_in_step = False  # Whether a forward pass of this step has begun.
        self.is_in_forward_pass = False  # Whether one has begun since the last backward pass.
        self.has_skipped_call = False  # Whether a forward pass of this step was skipped.
        self.skipped_input_bytes = 0  # What this step's skipped calls keep, and real ones may have freed.
        self.calls_between_steps = 0  # Those of a model in the whole run, skipped or not.
        self._real_steps: set[int] = set()  # The coming steps that must run, counted as the budget does.
        self._last_new_step = 0
        self._growth_of_real_steps: tuple[int, float] | None = None  # When to compare it, and its bytes a step.
        self._hides_growth = False  # Whether the model itself keeps memory, which a skipped call would not.

        self.training = Activity(activities.TRAINING)  # What a real training step now belongs to.
        self.activity = self.training
        self._is_activity_a_guess = False
        self._usual_training: Activity | None = None  # What the steps return to after a special batch.

        self.training_peak_bytes = 0  # That of the first steps.
        self._passage_peak_bytes = self._step_peak_bytes = 0
        self._highest_peak_bytes = self._highest_step_peak_bytes = 0
        self._real_peak_bytes = 0  # That of the last step that ran whole.
        self._held_at_real_step = 0
        self._ballast_at_real_step: int | None = None  # It is None once a skipped step has followed.

    @property
    def has_begun(self) -> bool:
        """Whether the trial's first steps, none of which is skipped, are over."""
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

    def is_notable(self, growth_bytes: float) -> bool:
        return growth_bytes > _NOTABLE_SHARE * self.training_peak_bytes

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

    def found_new_training(self, cause: str | None = None) -> None:
        """The next step runs too, because a step's peak depends on what the one before has left."""
        causes = _CAUSES if self._last_new_step >= self.budget.steps - 1 else ()
        self._last_new_step = self.budget.steps
        if not self.has_begun:
            return
        self.budget.note_news()
        self.run_steps(0, 1)
        is_named_better = self.training.name in causes[: _CAUSES.index(cause)] if cause else True
        if cause and not is_named_better and self._usual_training is None:
            self._rename_training(Activity(cause, self.training.line))

    def expect_batch(self, name: str, detail: str | None) -> None:
        """A loader has delivered a special batch. The steps are named for it until skipping starts again."""
        self.found_new_training()
        self._usual_training = self._usual_training or self.training
        self._rename_training(Activity(name, self.training.line, detail))

    def begin(self, activity: Activity, is_a_guess: bool = False, is_news: bool = True) -> None:
        """Ends the present passage, unless it is of the same activity. The next call may correct a guess."""
        if is_news and activity.name in activities.BETWEEN_STEPS and self.has_begun:
            self.budget.note_news()
        self.stop_skipping()
        is_corrected = self._is_activity_a_guess and activity.name in (activities.VALIDATION, activities.SAMPLING)
        # Before its forward pass, a step has only the op that has shown the new activity to begin.
        is_empty = self.activity is self.training and self.has_begun and not self.is_in_step
        if activity.name != self.activity.name and not (is_corrected or is_empty):
            self._end_passage()
        if activity.name != self.activity.name or (is_corrected and not is_a_guess):
            self.activity, self._is_activity_a_guess = activity, is_a_guess
        if activity.name in activities.BETWEEN_STEPS and not is_a_guess:
            self.later_work.begin(activity.name, self.step)

    def begin_forward_pass(self) -> None:
        self.later_work.end_work_between_steps()
        is_new = self.has_begun and self.budget.steps <= self._last_new_step + 1 and not self.is_in_step
        if is_new and not self.is_skipping and self.training.name in _TIMED_STEPS:
            self.later_work.begin(self.training.name, self.step)
        if not self.is_skipping:
            if self.training.line is None:
                self._rename_training(self.training._replace(line=activities.current_line()))
            self.begin(self.training)
        self.is_in_step = self.is_in_forward_pass = True

    def end_step(self) -> None:
        self.later_work.end()
        held_bytes = self.held_bytes()
        if self.is_skipping:
            self._end_skipped_step(held_bytes)
        else:
            self._end_passage()
            self._highest_step_peak_bytes = max(self._highest_step_peak_bytes, self._step_peak_bytes)
            self._real_peak_bytes, self._held_at_real_step = self._step_peak_bytes, held_bytes
            self._ballast_at_real_step = self.ballast.added_bytes
        self.step += 1
        self.growth.add(self.step, held_bytes, is_like_last=self._last_new_step < self.budget.steps)
        self.budget.count_step()
        self.is_in_step = self.is_in_forward_pass = self.has_skipped_call = self._is_activity_a_guess = False
        self._step_peak_bytes = self.skipped_input_bytes = 0
        if self.budget.steps == link.STEPS:
            self.training_peak_bytes = self._highest_step_peak_bytes
            self.training = self.training._replace(name=activities.LATER_STEPS)
        self._look_for_growth()

        is_new = self.budget.steps in self._real_steps
        if self._usual_training is not None and not is_new:
            self.training, self._usual_training = self._usual_training, None
        self.activity = self.training
        if is_new or self._hides_growth or not (self.has_begun and self.may_skip_steps):
            self.stop_skipping()
        elif not self.is_skipping:
            self._start_skipping()

    def begin_epoch(self) -> None:
        self.budget.epochs += self.growth.begin_epoch()

    def knows_growth(self) -> bool:
        return not self.ballast.is_watching or self.growth.within_epoch() is not None

    def advance_to(self, step: int, across_epochs: bool = False) -> None:
        """Leaves out the steps up to this one, and takes the memory that they would have kept."""
        step = min(step, self.total_steps - 1) if self.total_steps else step
        if step > self.step:
            rate = self.growth.across_epochs() if across_epochs else self.growth.within_epoch() or 0
            self.project(rate * (step - self.step))
            self.step = step

    def project(self, growth_bytes: float) -> None:
        if self.is_notable(growth_bytes):
            self.ballast.add(int(growth_bytes))
            self.coverage["is_projected"] = True
            self.budget.note_news()

    def send_coverage(self) -> None:
        """It is sent again and again, in case the script dies."""
        growth_bytes = self.growth.across_epochs()
        link.send(
            "rehearsed",
            has_started=True,
            last_step=self.step,
            total_steps=self.total_steps,
            epochs=self.budget.epochs,
            growth_bytes_per_step=int(growth_bytes) if self.is_notable(growth_bytes * self.step) else None,
            route=self.budget.route_taken(),
            **self.coverage,
        )

    def send_last_passage(self) -> None:
        self._until_bytes = float("inf")
        self.later_work.end(is_whole=self.coverage.get("has_exited", False))
        self.stop_skipping()
        if self.is_in_step or self.activity is not self.training:
            self._end_passage()

    def finish(self) -> NoReturn:
        self.send_last_passage()
        self.send_coverage()
        self.before_end()
        link.end_trial("rehearsal_over")

    def note_skipped(self, activity: Activity, peak_bytes: int) -> None:
        self.passages.note_skipped(activity, self._step_of(activity), peak_bytes)

    def _step_of(self, activity: Activity) -> int:
        step = self.step + (activity.name not in activities.BETWEEN_STEPS)
        return min(step, self.total_steps or step)

    def _rename_training(self, training: Activity) -> None:
        self.activity = training if self.activity is self.training else self.activity
        self.training = training

    def _end_passage(self) -> None:
        self.take_peak()
        peak_bytes, self._passage_peak_bytes = self._passage_peak_bytes, 0
        self.passages.end(self.activity, self._step_of(self.activity), peak_bytes)
        if self.activity.name not in activities.BETWEEN_STEPS:
            self._step_peak_bytes = max(self._step_peak_bytes, peak_bytes)
        self._highest_peak_bytes = max(self._highest_peak_bytes, peak_bytes)
        if self.has_begun:
            self._sought.discard(self.activity)
            self.budget.is_seeking = bool(self._sought)
            self.send_coverage()
            if self._highest_peak_bytes >= self._until_bytes:
                self.activity, self.is_in_step = self.training, False
                self.finish()

    def _start_skipping(self) -> None:
        rate = self.growth.of_last_steps(3) or 0
        if self._growth_of_real_steps is None and self.is_notable(rate * self.budget.allowed_steps):
            self._growth_of_real_steps = self.budget.steps + 3, rate
        self.is_skipping = True
        self.passages.pause()

    def _end_skipped_step(self, held_bytes: int) -> None:
        """A skipped step would have peaked as the last real one did, plus what memory has gained since."""
        rate = int(self.growth.within_epoch() or 0)
        if self._ballast_at_real_step is not None:  # What a skipped step holds beyond a real one is no growth.
            without_growth = held_bytes - rate - (self.ballast.added_bytes - self._ballast_at_real_step)
            self._held_at_real_step, self._ballast_at_real_step = max(self._held_at_real_step, without_growth), None
        peak_bytes = self._real_peak_bytes + held_bytes - self._held_at_real_step
        activity = Activity(activities.GROWTH, self.training.line)
        # Code that is not skipped, such as a compiled function, may have gone higher by itself.
        own_peak_bytes = self.meter.read()[1] - self.gradients.shared_bytes - self.skipped_input_bytes
        if own_peak_bytes > (1 + _NOTABLE_SHARE) * max(peak_bytes, self._highest_peak_bytes):
            peak_bytes = self._highest_peak_bytes = own_peak_bytes
            activity = activity._replace(name=activities.LATER_STEPS)
        if self.is_notable(peak_bytes - self._highest_step_peak_bytes):
            self.note_skipped(activity, peak_bytes)
            self.budget.note_news()
            is_sought = peak_bytes + 2 * rate >= self._until_bytes  # A profile shows only steps that ran.
            if is_sought or self.is_worth_rerun(peak_bytes, self._highest_step_peak_bytes):
                self._rename_training(activity)
                self.run_steps(1)

    def _look_for_growth(self) -> None:
        """If skipped steps keep less than half of what real ones did, the steps run for as long as memory rises."""
        rate = self.growth.of_last_steps(3)
        self.ballast.is_watching |= bool(rate or self.growth.across_epochs())
        if self._hides_growth:
            self._hides_growth = self.growth.within_epoch() != 0
            self.budget.note_news()
        elif self._growth_of_real_steps is not None and self.budget.steps == self._growth_of_real_steps[0]:
            self._hides_growth = rate is not None and rate < self._growth_of_real_steps[1] / 2
            if self._hides_growth:
                self._last_new_step = self.budget.steps
                self._rename_training(Activity(activities.GROWTH, self.training.line))
