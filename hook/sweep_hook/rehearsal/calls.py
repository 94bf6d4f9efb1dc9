"""Skips each outermost call of a module that repeats an earlier one, and runs those that are new."""

from __future__ import annotations

import collections
import threading
import weakref
from typing import Any, Callable, Hashable

import torch

from ..timing.records import Record
from . import activities
from .activities import Activity
from .course import Course, Shortcuts
from .skeleton import Skeleton, take_apart
from .stand_ins import SkippedCall, StandIn, is_plain

# A call is skipped once it has run this often. If equal calls have allocated differently, as when a model resizes its
# input at random, the second number applies.
_RUNS_IF_STEADY = 2
_RUNS_IF_VARYING = 16
# A plain argument that has had this many values and never changed the allocations is a counter, and is ignored.
_VALUES_OF_A_COUNTER = 6
# Within the first steps, an evaluation's call is skipped once it has run this often, and while memory has not gained
# more than this share of its peak.
_EARLY_RUNS = 8
_EARLY_GROWTH_SHARE = 0.001

_Module = torch.nn.Module


def is_in_compiled_code() -> bool:
    """Whether torch.compile is tracing the caller, or would trace what it calls. Nothing is skipped there."""
    if torch.compiler.is_compiling():
        return True
    set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
    compiler = set_compiler(None)
    set_compiler(compiler)
    return compiler is not None


class _Call:
    """What is known of the calls of one module in one mode, with tensors of the same shapes."""

    def __init__(self) -> None:
        self.runs: collections.Counter[Hashable] = collections.Counter()  # By the plain arguments.
        self.allocations: list[int] = []  # The sum of each run's requests.
        self.stand_in: StandIn | None = None
        self.activity: Activity | None = None  # None for a part of the training step.
        self.held_bytes = self.peak_bytes = 0  # Before and during its last run.
        self.record = Record()  # The ops of that run, if it lay between two steps.

    def repeats(self, plain_arguments: Hashable) -> bool:
        # The first run also allocates what libraries keep, such as a workspace.
        is_steady = len(set(self.allocations[1:])) <= 1
        if not is_steady:
            return len(self.allocations) >= _RUNS_IF_VARYING
        return self.runs[plain_arguments] >= _RUNS_IF_STEADY or len(self.runs) >= _VALUES_OF_A_COUNTER


class _Model:
    """What is known of a module that the script calls itself."""

    def __init__(self, module: Any) -> None:
        self.parameters = list(module.parameters())
        self.children = list(module.modules())[1:]
        self.calls: dict[Hashable, _Call] = collections.defaultdict(_Call)
        self.last_record = Record()  # That of its last call between two steps.
        self.most_trained = -1  # The most parameters that have needed a gradient in a training step.
        self.modes_in_step: set[tuple[bool, bool]] = set()  # In which it has been part of a training step.


class ModuleCalls:
    def __init__(
        self, course: Course, between_steps: Callable[[bool], Activity], is_reading_other_data: Callable[[], bool]
    ) -> None:
        """`between_steps` names the work outside a step, given whether its model is in evaluation mode."""
        self.course = course
        self.between_steps, self._is_reading_other_data = between_steps, is_reading_other_data
        self.is_inside = False
        self.may_skip = True
        self._models: weakref.WeakKeyDictionary[Any, _Model] = weakref.WeakKeyDictionary()
        self._settings: dict[tuple[int, str], Hashable] = {}  # The plain attributes that the script has given modules.
        self._skipped: list[SkippedCall] = []  # Those of this step.
        self._in_doubt: tuple[_Model, _Call, tuple[bool, bool]] | None = None  # It had gradients in evaluation mode.
        self._call, self._set = _Module.__call__, _Module.__setattr__
        call, set_attribute = self._call, self._set

        def watched_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return call(module, *args, **kwargs) if is_in_compiled_code() else self._on_call(module, args, kwargs)

        def watched_set(module: Any, name: str, value: Any) -> None:
            if not is_in_compiled_code() and name != "training" and self._models:
                self._note_setting(module, name, value)
            set_attribute(module, name, value)

        self._watched = watched_call, watched_set
        self._patch(*self._watched)

    def before_backward(self) -> None:
        """A script may train a model that it has never put into training mode."""
        if self._in_doubt is not None:
            (model, call, mode), self._in_doubt = self._in_doubt, None
            model.modes_in_step.add(mode)
            call.activity, self.course.activity = None, self.course.training
            self.course.later_work.withdraw()

    def run_skipped_calls(self) -> None:
        """Once a step has turned out to be new, the activations of its earlier calls count too."""
        if not self.course.is_skipping and self._skipped and not self.is_inside:
            skipped, self._skipped = self._skipped, []
            for call in skipped:
                call.run_after_all()

    def end_step(self) -> None:
        for call in self._skipped:
            call.forget()
        self._skipped = []

    def _patch(self, call: Any, set_attribute: Any) -> None:
        _Module.__call__, _Module.__setattr__ = call, set_attribute  # type: ignore[method-assign]

    def _note_setting(self, module: Any, name: str, value: Any) -> None:
        if isinstance(value, (_Module, torch.nn.Parameter)):
            changed = [it for it, model in self._models.items() if it is module or module in model.children]
            for it in changed:
                del self._models[it]
        elif isinstance(value, (bool, int, float, str)) and hasattr(module, name):
            self._settings[id(module), name] = value

    def _on_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_recomputed = torch._C._current_graph_task_id() != -1
        if is_recomputed or threading.current_thread() is not threading.main_thread() or self.is_inside:
            return self._call(module, *args, **kwargs)
        model = self._models.get(module) or self._models.setdefault(module, _Model(module))
        if not model.parameters:  # It is a loss, a metric or a transform, whose state the script may need.
            return self._call(module, *args, **kwargs)

        course, mode = self.course, (module.training, torch.is_grad_enabled())
        trained = tuple([parameter.requires_grad for parameter in model.parameters])
        skeleton, inputs = take_apart((args, kwargs)) or (None, [])
        layouts = tuple([(it.shape, it.dtype, it.requires_grad) if is_plain(it) else None for it in inputs])
        key = mode, torch.is_autocast_enabled(), trained, tuple([child.training for child in model.children]), layouts
        plain_arguments = skeleton and skeleton.pickled, tuple(self._settings.values())
        call, is_new = model.calls[key], not model.calls[key].repeats(plain_arguments)
        if not call.allocations or not course.is_skipping:
            call.activity = self._activity_of(model, mode, any(trained)) if is_new else call.activity
        self._in_doubt = (model, call, mode) if call.activity and mode[1] else None
        course.calls_between_steps += call.activity is not None

        may_skip = self.may_skip and (course.has_begun or self._may_skip_in_first_steps(module, call))
        stand_in = call.stand_in if skeleton and all(layouts) and not is_new and may_skip else None
        if call.activity is None:
            model.modes_in_step.add(mode)
            if not call.runs[plain_arguments] and is_new:
                self._found_new_training(model, sum(trained))
            elif is_new:
                course.run_steps(0)
            model.most_trained = max(model.most_trained, sum(trained))
            course.begin_forward_pass()
            stand_in = stand_in if course.is_skipping else None
            course.has_skipped_call |= stand_in is not None
        elif stand_in is None or not self._skips_between_steps(call, call.activity):
            stand_in = None
            course.begin(call.activity, is_news=is_new or self.may_skip)
        if stand_in is None or skeleton is None:
            self.run_skipped_calls()
            return self._run(model, call, plain_arguments, module, args, kwargs)
        return self._skip(stand_in, module, skeleton, inputs)

    def _skip(self, stand_in: StandIn, module: Any, skeleton: Skeleton, inputs: list[Any]) -> Any:
        autocast = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled()

        def run(tensors: list[Any]) -> Any:
            with torch.enable_grad(), torch.autocast("cuda", *autocast):
                return self._call_inside(module, *skeleton.build(tensors))

        skipped = SkippedCall(run, inputs)
        result, tensors = stand_in.make(inputs, skipped)
        skipped.stand_ins = [weakref.ref(tensor) for tensor in tensors]
        self._skipped += [skipped] if any(tensor.requires_grad for tensor in tensors) else []
        self.course.skipped_input_bytes += sum(tensor.nbytes for tensor in inputs if tensor.is_cuda)
        for tensor in tensors:
            self.course.ballast.note(tensor)
        return result

    def _may_skip_in_first_steps(self, module: Any, call: _Call) -> bool:
        """An evaluation's call may be skipped if that changes neither the first steps' figures nor any known value."""
        is_evaluation = not (module.training or torch.is_grad_enabled()) and call.activity is not None
        if not is_evaluation or len(call.allocations) < _EARLY_RUNS:
            return False
        if call.stand_in is None or call.stand_in.has_known_values():
            return False
        has_hooks = any(it._forward_hooks or it._forward_pre_hooks for it in (module, *self._models[module].children))
        return not has_hooks and self.course.held_bytes() - call.held_bytes <= _EARLY_GROWTH_SHARE * call.peak_bytes

    def _activity_of(self, model: _Model, mode: tuple[bool, bool], is_trainable: bool) -> Activity | None:
        """None for a part of the training step, such as a frozen teacher's pass."""
        course, (is_training, has_gradients) = self.course, mode
        if course.is_in_forward_pass or (mode in model.modes_in_step and course.activity is course.training):
            return None
        if has_gradients and is_trainable and (is_training or mode in model.modes_in_step):
            return None
        if course.activity is not course.training:
            return None if mode in model.modes_in_step else self.between_steps(not is_training)
        is_validation = not is_training and (is_trainable or (course.step > 0 and self._is_reading_other_data()))
        return self.between_steps(not is_training) if is_validation or course.has_begun else None

    def _found_new_training(self, model: _Model, trained: int) -> None:
        if model.most_trained < 0:
            self.course.found_new_training()
        else:
            is_thawed = trained > model.most_trained
            self.course.found_new_training(activities.THAWED_LAYERS if is_thawed else activities.OTHER_SHAPES)

    def _skips_between_steps(self, call: _Call, activity: Activity) -> bool:
        """Such a call would peak as in its last run, plus what memory has gained since."""
        course = self.course
        course.gradients.release()
        peak_bytes = call.peak_bytes + course.held_bytes() - call.held_bytes
        if course.shortcuts < Shortcuts.REPEATED_CALLS or course.is_worth_rerun(peak_bytes, call.peak_bytes):
            return False
        if not course.is_skipping:
            course.begin(activity)
        course.later_work.begin(activity.name, course.step)
        course.later_work.add_call(call.record)
        if not course.has_begun:
            course.coverage["has_skipped_early"] = True
        if course.is_notable(peak_bytes - call.peak_bytes):
            course.note_skipped(activity, peak_bytes)
        return True

    def _run(self, model: _Model, call: _Call, plain_arguments: Hashable, module: Any, args: Any, kwargs: Any) -> Any:
        course = self.course
        if call.activity is not None:
            course.take_peak()
            call.held_bytes = course.held_bytes()
        requested_bytes = course.meter.requested_bytes()
        if call.activity is None:
            result = self._call_inside(module, args, kwargs)
        else:
            with course.later_work.recording_call(model.last_record) as record:
                result = self._call_inside(module, args, kwargs)
            call.record = model.last_record = record
        call.runs[plain_arguments] += 1
        call.allocations.append(course.meter.requested_bytes() - requested_bytes)
        call.stand_in = StandIn.for_result(result)
        if call.activity is not None:
            call.peak_bytes = course.take_peak()
        return result

    def _call_inside(self, module: Any, args: Any, kwargs: Any) -> Any:
        """Inner modules run at full speed, and the compiler sees PyTorch's own code."""
        self._patch(self._call, self._set)
        self.is_inside = True
        try:
            return self._call(module, *args, **kwargs)
        finally:
            self.is_inside = False
            self._patch(*self._watched)
