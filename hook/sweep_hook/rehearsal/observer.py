"""Follows the script through a rehearsal, and hands each thing that it does to the part that deals with it."""

from __future__ import annotations

import atexit
import contextlib
import math
import multiprocessing.util
import os
import sys
import threading
from typing import Any, Callable

import torch

from .. import link
from ..emulation import sealing, tracker, values
from ..emulation.weights import saving
from ..guard import listener
from ..observer import Event
from ..patching import wrap
from ..torch import sites
from ..torch.ops import Op
from . import activities, host_data, originals
from .activities import Activity
from .budget import Pace
from .calls import ModuleCalls
from .course import Course
from .epochs import Loaders
from .schedule import Schedule
from .updates import Updates

# An op outside the model is looked at if its result takes this share of a training step's peak.
_NOTABLE_OP_SHARE = 0.005
# It is new if its result is larger than any before at its line, by this factor.
_NOTABLY_LARGER = 1.05
# How fast made-up values fall. Many scripts save a checkpoint only when their loss has improved.
_FALL_OF_LOSS = 0.2
_TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")
_HOOK_FOLDER = os.path.join(os.path.dirname(link.__file__), "")


class Rehearsal:
    def __init__(self, course: Course, unread_loaders: dict[int, sites.Line]) -> None:
        self.course = course
        self.loaders, self.updates = Loaders(self.course), Updates(self.course)
        self.schedule = Schedule(self.course, self.loaders)
        self.is_all_declared = False  # Whether a framework has declared every step at which something can happen.
        self.on_leaving_step: Callable[[], None] = lambda: None
        self.calls = ModuleCalls(self.course, self._between_steps, self.loaders.is_reading_other_data)
        self._unread_loaders = unread_loaders
        self._training_functions: set[str] = set()
        self._largest_results: dict[Any, int] = {}  # By an op, its line and whether gradients were on.
        self._differentiating_lines: set[Any] = set()
        self._saving_lines: set[sites.Line | None] = set()
        self._ops_before_step = 0
        self._has_failed = False
        self._pid = os.getpid()
        tracker.listeners.append(self._on_op)
        saving.on_written.append(course.later_work.add_written)
        self._run_aten, tracker.handlers["aten"] = tracker.handlers["aten"], self._run_op
        wrap(sys, "exit", self._note_exit_status)
        atexit.register(self._on_exit)
        if multiprocessing.parent_process() is not None:  # If it was forked, it calls no atexit function.
            multiprocessing.util.Finalize(None, self._on_exit, exitpriority=-sys.maxsize)
        self.course.send_coverage()

    def is_here(self) -> bool:
        """A loader's worker is a fork, and must do nothing of this."""
        return os.getpid() == self._pid

    def on_event(self, event: Event, optimizer: Any = None) -> None:
        course = self.course
        if event is Event.OPTIMIZER_CREATED and course.has_begun:
            course.run_steps(0)
        elif event is Event.BACKWARD_START:
            self.calls.before_backward()
            if not course.has_begun:
                self._training_functions.update(activities.function_names())
            course.begin_forward_pass()
            self.before_differentiating(())
        elif event is Event.BACKWARD_END:
            course.is_in_forward_pass = False
            if course.has_skipped_call:
                course.gradients.attach()
            if not course.is_skipping:
                course.gradients.release()

    def before_differentiating(self, sources: Any) -> None:
        """`sources` are those of `torch.autograd.grad`. No stand-in depends on a parameter."""
        if self.calls.is_inside or torch._C._current_graph_task_id() != -1:
            return
        if any(isinstance(source, torch.nn.Parameter) for source in sources):
            self.course.may_skip_steps = False
        line = _calling_line()
        if line not in self._differentiating_lines:
            self._differentiating_lines.add(line)
            self.course.found_new_training()
        self.calls.run_skipped_calls()

    def on_step(self, updates: int) -> None:
        """A step has several updates if it has waited in vain for an optimizer."""
        course, budget = self.course, self.course.budget
        self.loaders.before_end_of_step()
        self.calls.end_step()
        course.step += updates - 1
        course.end_step()
        if budget.steps == link.STEPS:
            budget.start(budget.ops - self._ops_before_step)
            _protect_from_now_on()
            self._send_coverage()
        self._ops_before_step = budget.ops
        if course.has_begun:
            values.highest_made_up = 0.99 / (1 + _FALL_OF_LOSS * math.log1p(course.step))
            self.schedule.after_step()
            if budget.pace is Pace.OVER:
                self._finish()

    def on_save(self) -> bool:
        course = self.course
        if course.has_begun and threading.current_thread() is threading.main_thread():
            line = activities.current_line()
            if line not in self._saving_lines or not course.is_skipping:
                self._saving_lines.add(line)
                course.begin(Activity(activities.CHECKPOINT, line))
            course.later_work.begin(activities.CHECKPOINT, course.step)
        return course.has_begun

    def _between_steps(self, is_in_evaluation_mode: bool) -> Activity:
        self.on_leaving_step()
        name = activities.named_by_stack(self._training_functions)
        if name is None:
            loaders = self.loaders
            is_validation = is_in_evaluation_mode or loaders.is_after_epoch or loaders.is_reading_other_data()
            is_validation |= self.course.activity.name == activities.VALIDATION
            name = activities.VALIDATION if is_validation else activities.SAMPLING
        return Activity(name, activities.current_line())

    def _run_op(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.course.has_begun:
            zeros = host_data.in_place_of(op, args, kwargs, self.course.is_skipping)
            if zeros is not None and self.is_here():
                return zeros
        return self._run_aten(op, args, kwargs)

    def _on_op(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        course, budget = self.course, self.course.budget
        budget.ops += 1 + (host_data.work_for_sorting(result) if op.name == "_coalesce" else 0)
        if type(result) is not torch.Tensor or not op.has_new_results or result.layout is not torch.strided:
            return
        if result.is_nested or not self.is_here():
            return
        if course.has_begun:
            budget.ops += host_data.work_for(args[0] if result.is_cuda and op.name == "_to_copy" else result)
        if threading.current_thread() is not threading.main_thread() or torch._C._current_graph_task_id() != -1:
            return
        if budget.is_overdrawn():
            course.coverage["is_overdrawn"] = True
            self._finish()
        if not result.is_cuda:
            return
        course.ballast.on_op(op.name, args, result)
        size = result.nbytes
        if self.calls.is_inside or self.updates.under_way or size < _NOTABLE_OP_SHARE * course.training_peak_bytes:
            return
        key = op, _calling_line(), torch.is_grad_enabled()
        largest = self._largest_results.get(key, 0)
        if size > _NOTABLY_LARGER * largest:
            self._largest_results[key] = size
            if course.has_begun:
                self._on_new_op(is_larger=largest > 0)

    def _on_new_op(self, is_larger: bool) -> None:
        course = self.course
        is_named = activities.named_by_stack(self._training_functions) is not None
        is_apart = is_named or self.loaders.is_after_epoch or not (torch.is_grad_enabled() or course.is_in_step)
        if is_apart and not course.is_in_forward_pass:
            course.begin(self._between_steps(False), is_a_guess=not is_named)
        elif self.loaders.is_reading_other_data() and not course.is_in_forward_pass:
            course.stop_skipping()  # The call of the model will show whether this is a validation or new training data.
        elif course.activity.name in activities.BETWEEN_STEPS and not is_larger:
            course.budget.note_news()
        else:
            course.found_new_training(activities.OTHER_SHAPES if is_larger else None)

    def _send_coverage(self) -> None:
        self.course.coverage["unread_loaders"] = list(map(sites.as_text, dict.fromkeys(self._unread_loaders.values())))
        self.course.send_coverage()

    def _finish(self) -> None:
        self._send_coverage()
        self.course.finish()

    def _note_exit_status(self, exit: Callable[..., None], status: object = None) -> None:
        self._has_failed = bool(status)
        exit(status)

    def _on_exit(self) -> None:
        """A script that has failed must exit, so that sweep reads its error. After any other, a wrapper would go on."""
        sys.settrace(None)
        with contextlib.suppress(Exception):  # The script may be ending because the device has failed.
            if self.is_here():
                self.course.coverage["has_exited"] = True
                if self.course.has_begun and not (self._has_failed or hasattr(sys, "last_value")):
                    self._finish()
                self.course.send_last_passage()
                self._send_coverage()


def _protect_from_now_on() -> None:
    """All that follows is made up, so it must reach no cache and no server, even one that `--network` names."""
    sealing.before_made_up_value()
    link.GUARD["network"] = []
    listener.revoke_network_allowance()
    if not link.GUARD["overlay"]:
        originals.protect()


def _calling_line() -> tuple[Any, int]:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((_TORCH_FOLDER, _HOOK_FOLDER)):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti
