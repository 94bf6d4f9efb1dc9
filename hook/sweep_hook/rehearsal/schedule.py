"""Takes a rehearsal to the steps at which something is due, to the end of each epoch, and to the end of the run.

A loop that is written by hand says when things are due in its conditions, such as `step % 5000 == 0`. Their counters
are known by rising from step to step. A framework declares such steps instead.
"""

from __future__ import annotations

import ast
import functools
import sys
from types import CodeType, FrameType
from typing import Callable, Hashable, Iterator, NamedTuple

from ..torch import sites
from . import loops
from .budget import Pace
from .course import Course, Shortcuts
from .epochs import Loaders, Pass
from .moves import Move, Moves, leave_to

# So many steps follow a jump to the end of an epoch or a run, so that one can run with the memory that was projected.
_STEPS_BEFORE_END = 2
# A move that is to happen within a step is given up after this many.
_STEPS_FOR_A_MOVE = 3


class _Counter:
    """A whole number that is read after each step."""

    def __init__(self) -> None:
        self.value: int | None = None
        self.changes: list[tuple[int, int]] = []  # The last two values that it rose to, each with its step.
        self.rises_in_a_row = 0

    def see(self, value: int, step: int) -> bool:
        """Returns whether it has begun again."""
        has_restarted = self.value is not None and value < self.value
        has_risen = self.value is not None and value > self.value
        self.changes = [*self.changes[-1:], (value, step)] if has_risen else [] if has_restarted else self.changes
        self.rises_in_a_row = self.rises_in_a_row + 1 if has_risen else 0
        self.value = value
        return has_restarted

    def counts_steps(self) -> bool:
        return self.rises_in_a_row >= 2

    def step_at(self, value: int) -> int | None:
        """The step that ends while it has this value."""
        if len(self.changes) < 2:
            return None
        (earlier_value, earlier_step), (last_value, last_step) = self.changes
        return last_step + (value - last_value) * (last_step - earlier_step) // (last_value - earlier_value)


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
        self.exit = None if loop.next_line is None else Move(code, [loop.first_line], leave_to(loop.next_line))


class Schedule:
    def __init__(self, course: Course, loaders: Loaders) -> None:
        self._course, self._loaders = course, loaders
        self.on_closing: list[Callable[[], None]] = []  # Each makes a framework end its run.
        self._moves = Moves()
        self._loops: dict[Hashable, _RunningLoop] = {}
        self._counters: dict[Hashable, _Counter] = {}
        self._due: dict[Hashable, _Due | None] = {}  # None once it is done, or if it never comes.
        self._later: list[tuple[int, Callable[[], None]]] = []  # Each is called after this many steps.
        self._pauses_until = 0
        self._steps_watched = 0
        self._has_closed = False

    def declare(self, step: int) -> None:
        self._due.setdefault(step, _Due(step, True, None))

    def after_step(self) -> None:
        course = self._course
        steps, pace = course.budget.steps, course.budget.pace
        due_now, self._later = [it for it in self._later if it[0] <= steps], [it for it in self._later if it[0] > steps]
        for _, action in due_now:
            action()
        if pace is Pace.STEPWISE or course.shortcuts < Shortcuts.TRAINING_BATCHES or steps < self._pauses_until:
            return
        running = [loop for frame in _frames() for loop in self._read(frame)]
        self._steps_watched += 1
        inner = next((loop for loop in running if loop.is_by_step), None)
        outer = next((loop for loop in reversed(running) if loop.last_step is not None), None)
        is_loop_forming = any(loop.counter.rises_in_a_row == 1 and loop.last_step is None for loop in running[:1])
        if self._steps_watched > 2 and not is_loop_forming:
            epoch = self._loaders.training()
            self._move_on(inner, outer, None if epoch is None or epoch.is_over else epoch, running)

    def _move_on(
        self, inner: _RunningLoop | None, outer: _RunningLoop | None, epoch: Pass | None, running: list[_RunningLoop]
    ) -> None:
        course = self._course
        can_leave = inner is not None and inner.exit is not None
        epoch_end = inner.last_step if inner and (can_leave or epoch is None) else epoch.last_step() if epoch else None
        has_epochs = epoch is not None or (inner is not None and inner is not running[-1])
        if outer is not None and outer is running[-1]:
            course.total_steps = course.total_steps or outer.last_step
        is_closing = course.budget.pace >= Pace.CLOSING or not has_epochs
        horizon = course.total_steps if is_closing else epoch_end

        def is_open(due: _Due | None) -> bool:
            is_in_reach = due is not None and (horizon is None or due.step <= horizon)
            return is_in_reach and due is not None and due.step > course.step and (due.is_by_step or is_closing)

        candidates = [
            (due.step, index, key) for index, (key, due) in enumerate(self._due.items()) if due and is_open(due)
        ]
        if candidates:
            self._jump(min(candidates)[2], epoch_end)
        elif is_closing and course.total_steps and not self._has_closed:
            self._close([loop for loop in (inner, outer) if loop], epoch)
        elif inner is not None and inner.exit is not None:
            if not inner.is_ending and self._advance_to_end(inner.last_step):
                self._leave(inner)
        elif epoch is not None and epoch.last_batch is None and self._advance_to_end(epoch.last_step()):
            epoch.end_after(self._steps_before_end())

    def _steps_before_end(self) -> int:
        return _STEPS_BEFORE_END if self._course.ballast.is_watching else 1

    def _advance_to_end(self, last_step: int | None) -> bool:
        """Returns false if the end comes soon anyway, or if more steps must show first how memory grows."""
        course = self._course
        if (last_step is not None and last_step - course.step <= _STEPS_BEFORE_END) or not course.knows_growth():
            return False
        course.advance_to((last_step or 0) - self._steps_before_end())
        return True

    def _leave(self, loop: _RunningLoop) -> None:
        loop.is_ending = True
        if loop.exit is not None:
            leave = functools.partial(self._moves.add, loop.exit)
            self._later.append((self._course.budget.steps + self._steps_before_end(), leave))

    def _jump(self, key: Hashable, epoch_end: int | None) -> None:
        course, due = self._course, self._due[key]
        assert due is not None
        self._due[key] = None
        course.advance_to(due.step - 1, across_epochs=epoch_end is not None and due.step > epoch_end)
        if due.move is not None:
            self._moves.add(due.move)
            if due.is_by_step:
                cancel = functools.partial(self._moves.cancel, due.move)
                self._later.append((course.budget.steps + _STEPS_FOR_A_MOVE, cancel))
        self._pauses_until = course.budget.steps + (_STEPS_FOR_A_MOVE if due.is_by_step else 0)
        self._counters.clear()

    def _close(self, running: list[_RunningLoop], epoch: Pass | None) -> None:
        """Goes to the end of the run, and on to what follows it."""
        course = self._course
        self._has_closed = course.coverage["has_skipped_to_end"] = True
        course.advance_to((course.total_steps or 0) - self._steps_before_end(), across_epochs=True)
        for loop in dict.fromkeys(running):
            if not loop.is_ending:
                self._leave(loop)
        if epoch is not None and not any(loop.is_by_step and loop.exit for loop in running):
            epoch.end_after(self._steps_before_end())
        last = course.budget.steps + self._steps_before_end()
        self._later += [(last, action) for action in self.on_closing]
        # If the loop cannot be left, nothing follows it in its function.
        self._later.append((last + _STEPS_FOR_A_MOVE, lambda: course.budget.hurry(Pace.OVER)))
        self._pauses_until = sys.maxsize

    def _read(self, frame: FrameType) -> list[_RunningLoop]:
        """Reads the frame's counters, and returns the loops that it is in, innermost first."""
        source, step = loops.source_of(frame.f_code), self._course.step
        conditions = source.conditions if sites.user_file_name(frame.f_code.co_filename) else []
        around = [loop for loop in reversed(source.loops) if loop.first_line <= frame.f_lineno <= loop.last_line]
        if not (around or conditions):
            return []
        running = []
        with loops.names_in(frame) as names:
            number_of = functools.partial(loops.number_of, frame=frame, names=names)
            for loop in around:
                value, arguments = number_of(loop.counter), [number_of(argument) for argument in loop.arguments]
                if value is not None and None not in arguments:
                    running.append(self._read_loop(frame.f_code, loop, value, range(*arguments)))  # type: ignore[arg-type]
            for condition in conditions:
                for operand in condition.operands if (frame.f_code, condition.expression) not in self._due else ():
                    value, counter = number_of(operand), self._counters.setdefault(operand, _Counter())
                    if value is not None:
                        counter.see(value, step)
                    if len(counter.changes) == 2 and counter.changes[1][1] == step:
                        turn = loops.next_turn(condition, operand, frame, names)
                        self._add_due(frame.f_code, condition, operand, counter, turn)
        return running

    def _read_loop(self, code: CodeType, loop: loops.Loop, value: int, values: range) -> _RunningLoop:
        key = code, loop.first_line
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
            due = _Due(step, counter.counts_steps(), move)
        self._due[code, condition.expression] = due


def _frames() -> Iterator[FrameType]:
    """Those of the script and of its libraries, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if sites.user_file_name(file) or sites.library_file_name(file):
            yield frame
        frame = frame.f_back
