"""Takes a rehearsal to the steps at which something is due, to the end of each epoch, and to the end of the run.

A loop that is written by hand says when things are due in its conditions, such as `step % 5000 == 0`. Their counters
are known by rising from step to step. A framework declares such steps instead.
"""

from __future__ import annotations

import ast
import collections
import functools
import sys
from types import CodeType, FrameType
from typing import Any, Callable, Hashable, NamedTuple

from ..torch import sites
from . import loops
from .budget import Pace
from .course import Course, Shortcuts
from .epochs import Loaders, Pass
from .moves import Move, Moves, leave_loop

# So many steps follow a jump to the end of an epoch or a run, so that one can run with the memory that was projected.
_STEPS_BEFORE_END = 2
# A counter must be seen to rise twice, and one in a function between the steps is first seen a step late.
_STEPS_TO_WATCH = 3
# A move is given up after this many steps, since its line may lie in a branch that is not taken.
_STEPS_FOR_A_MOVE = 3
_STEPS_FOR_A_MOVE_BY_EPOCH = 20


class _Counter:
    """A whole number that is read after each step."""

    def __init__(self) -> None:
        self.value: int | None = None
        self.step = -1  # At which it was last read.
        self.changes: list[tuple[int, int]] = []  # The last two values that it rose to, each with its step.
        self.rises_in_a_row = 0

    def see(self, value: int, step: int) -> bool:
        """Returns whether it has begun again."""
        has_restarted = self.value is not None and value < self.value
        has_risen = self.value is not None and value > self.value
        self.changes = [*self.changes[-1:], (value, step)] if has_risen else [] if has_restarted else self.changes
        self.rises_in_a_row = self.rises_in_a_row + 1 if has_risen else 0
        self.value, self.step = value, step
        return has_restarted

    def counts_steps(self) -> bool:
        return self.rises_in_a_row >= 2

    def step_at(self, value: int) -> int | None:
        """The step that ends while it has this value."""
        if len(self.changes) < 2:
            return None
        (earlier_value, earlier_step), (last_value, last_step) = self.changes
        return last_step - (last_value - value) * (last_step - earlier_step) // (last_value - earlier_value)


class _Due(NamedTuple):
    step: int
    is_by_step: bool  # Otherwise its counter counts epochs.
    move: Move | None  # None for a step that a framework has declared.


class _RunningLoop:
    def __init__(self, code: CodeType, loop: loops.Loop) -> None:
        self.counter = _Counter()
        self.last_step: int | None = None
        self.is_by_step = False
        self.is_ending = False
        self.exit = Move(code, loop.lines[:1], functools.partial(leave_loop, loop.lines[0], loop.function))


class Schedule:
    def __init__(self, course: Course, loaders: Loaders) -> None:
        self._course, self._loaders = course, loaders
        self.on_closing: list[Callable[[], None]] = []  # Each makes a framework end its run.
        self._moves = Moves(self._is_helper_with_conditions, self._read_conditions)
        self._is_helper: dict[CodeType, bool] = {}
        self._loops: dict[Hashable, _RunningLoop] = {}
        self._counters: dict[Hashable, _Counter] = {}
        self._due: dict[Hashable, _Due | None] = {}  # None once it is done, or if it never comes.
        self._later: dict[int, list[Callable[[], None]]] = collections.defaultdict(list)  # By the budget's step.
        self._pauses_until = 0
        self._steps_watched = 0
        self._awaited: Move | None = None  # That of the last jump.

    def declare(self, step: int) -> None:
        self._due.setdefault(step, _Due(step, True, None))

    def after_step(self) -> None:
        course = self._course
        steps = course.budget.steps
        for action in self._later.pop(steps, ()):
            action()
        is_allowed = course.budget.pace > Pace.STEPWISE and course.shortcuts >= Shortcuts.TRAINING_BATCHES
        if not is_allowed or steps < self._pauses_until:
            return
        running = [loop for frame in loops.frames() for loop in self._read(frame)]
        self._moves.start()
        self._steps_watched += 1
        # One rise does not yet tell a loop over steps from one over epochs.
        is_loop_forming = any(loop.counter.rises_in_a_row == 1 and loop.last_step is None for loop in running[:1])
        if self._steps_watched > _STEPS_TO_WATCH and not is_loop_forming and course.knows_growth():
            self._move_on(running)

    def _move_on(self, running: list[_RunningLoop]) -> None:
        """An epoch is a loop that counts steps, or else a pass over the training loader."""
        course = self._course
        inner = next((loop for loop in running if loop.is_by_step), None)
        epoch = self._loaders.training() if inner is None else None
        if inner is None and epoch is None and self._loaders.steps_without_pass <= _STEPS_BEFORE_END:
            return  # A script that reads ahead has dropped its loader's pass before the epoch's last steps.
        epoch_end = inner.last_step if inner else epoch.last_step() if epoch else None
        outer = running[-1] if running and running[-1].last_step is not None else None
        if outer is not None:
            course.total_steps = course.total_steps or outer.last_step
        has_epochs = epoch is not None or (inner is not None and inner is not outer)
        is_waiting = self._awaited is not None and self._moves.is_waiting(self._awaited)
        is_closing = (course.budget.pace >= Pace.CLOSING or not has_epochs) and not is_waiting
        horizon = (course.total_steps if is_closing else epoch_end) or sys.maxsize

        in_reach = ((key, due) for key, due in self._due.items() if due and due.step <= horizon)
        key, due = min((it for it in in_reach if it[1].is_by_step or is_closing), key=_step_of, default=(None, None))
        if due is not None:
            self._due[key] = None
            self._jump(due, across_epochs=epoch_end is not None and due.step > epoch_end)
        elif is_closing and course.total_steps:
            self._close(course.total_steps, [loop for loop in (inner, outer) if loop], epoch)
        elif epoch_end is None or not 0 <= epoch_end - course.step <= _STEPS_BEFORE_END:
            if inner is not None and not inner.is_ending:
                course.advance_to((epoch_end or 0) - self._steps_before_end())
                self._leave(inner)
            elif epoch is not None and epoch.last_batch is None and not epoch.is_over:
                course.advance_to((epoch_end or 0) - self._steps_before_end())
                epoch.end_after(self._steps_before_end())

    def _steps_before_end(self) -> int:
        return _STEPS_BEFORE_END if self._course.ballast.is_watching else 1

    def _after(self, steps: int, action: Callable[[], None]) -> None:
        self._later[self._course.budget.steps + steps].append(action)

    def _leave(self, loop: _RunningLoop) -> None:
        loop.is_ending = True
        self._after(self._steps_before_end(), functools.partial(self._moves.add, loop.exit))

    def _jump(self, due: _Due, across_epochs: bool) -> None:
        course = self._course
        course.advance_to(due.step - 1, across_epochs)
        if due.move is not None:
            self._moves.add(due.move)
            patience = _STEPS_FOR_A_MOVE if due.is_by_step else _STEPS_FOR_A_MOVE_BY_EPOCH
            self._after(patience, functools.partial(self._moves.cancel, due.move))
        self._awaited = due.move
        self._pauses_until = course.budget.steps + (_STEPS_FOR_A_MOVE if due.is_by_step else 0)
        for counter in self._counters.values():
            counter.changes = []  # The jump is no sign of how fast it rises.

    def _close(self, total_steps: int, running: list[_RunningLoop], epoch: Pass | None) -> None:
        """Goes to the end of the run, and on to what follows it."""
        course, steps = self._course, self._steps_before_end()
        course.coverage["has_skipped_to_end"] = True
        course.advance_to(total_steps - steps, across_epochs=True)
        for loop in dict.fromkeys(running):
            self._leave(loop)
        if epoch is not None:
            epoch.end_after(steps)
        for action in self.on_closing:
            self._after(steps, action)
        self._after(steps + _STEPS_FOR_A_MOVE, lambda: course.budget.hurry(Pace.OVER))
        self._pauses_until = sys.maxsize

    def _read(self, frame: FrameType) -> list[_RunningLoop]:
        """Reads the counters of a frame around the step, and returns the loops that it is in, innermost first."""
        self._is_helper[frame.f_code] = False
        around = [loop for loop in reversed(loops.source_of(frame.f_code).loops) if frame.f_lineno in loop.lines]
        if not (around or _conditions_of(frame.f_code)):
            return []
        running = []
        with loops.names_in(frame) as names:
            for loop in around:
                value, values = loops.number_of(loop.counter, frame, names), loops.range_of(loop, frame, names)
                if value is not None and values is not None:
                    running.append(self._read_loop(frame.f_code, loop, value, values))
            self._read_conditions(frame, names)
        return running

    def _is_helper_with_conditions(self, code: CodeType) -> bool:
        """Such a function is called between two steps, as `maybe_validate(step)` or a callback is."""
        if code not in self._is_helper:
            self._is_helper[code] = bool(_conditions_of(code))
        return self._is_helper[code]

    def _read_conditions(self, frame: FrameType, names: dict[str, Any] | None = None) -> None:
        step, names = self._course.step, dict(frame.f_locals) if names is None else names
        for condition in _conditions_of(frame.f_code):
            key = frame.f_code, condition.expression
            for operand in condition.operands if self._due.get(key, True) else ():
                counter = self._counters.setdefault(operand, _Counter())
                value = loops.number_of(operand, frame, names) if counter.step != step else None
                if value is None:
                    continue
                if counter.see(value, step) and key in self._due:
                    self._due[key] = None  # Its counter has begun again, and so never gets there.
                elif key not in self._due and len(counter.changes) == 2 and counter.changes[1][1] == step:
                    turn = loops.next_turn(condition, operand, frame, names)
                    self._add_due(frame.f_code, condition, operand, counter, turn)

    def _read_loop(self, code: CodeType, loop: loops.Loop, value: int, values: range) -> _RunningLoop:
        key = code, loop.lines
        running = self._loops.get(key) or self._loops.setdefault(key, _RunningLoop(code, loop))
        if running.counter.see(value, self._course.step):
            if running.is_by_step and self._loaders.training() is None:
                self._course.begin_epoch()
            running.last_step, running.is_ending = None, False
        if running.last_step is None and values:
            after_last = running.counter.step_at(values[-1] + values.step)
            running.last_step = after_last and after_last - 1
            running.is_by_step = running.counter.counts_steps()
        return running

    def _add_due(
        self, code: CodeType, condition: loops.Condition, operand: ast.expr, counter: _Counter, value: int | None
    ) -> None:
        step = None if value is None else counter.step_at(value)
        due = None
        if value is not None and step is not None:
            move = Move(code, condition.lines, functools.partial(loops.assign, operand, value))
            due = _Due(step, counter.changes[1][1] - counter.changes[0][1] == 1, move)
        self._due[code, condition.expression] = due


def _step_of(item: tuple[Hashable, _Due]) -> int:
    return item[1].step


def _conditions_of(code: CodeType) -> list[loops.Condition]:
    """A library's conditions are left alone: moving its counters could break more than it shows."""
    return loops.source_of(code).conditions if sites.user_file_name(code.co_filename) else []
