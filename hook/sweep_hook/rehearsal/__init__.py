"""Rehearses the rest of a run on the emulated GPU, after a trial's first steps.

An emulated step computes nothing, so one that repeats an earlier step need not run. The script's own loop goes on, but
each repeated call of its model gives back empty tensors, its loader repeats a batch, and its epochs end early. Whatever
is new runs as it always does: a validation, a thawed layer, another shape. src/script/rehearsal.rs is the other half.
"""

from __future__ import annotations

import functools
import sys
import time
from typing import TYPE_CHECKING, Any, Callable, Iterator

import torch
from torch.autograd.graph import GradientEdge

from .. import link
from ..observer import Event, StepObserver
from ..patching import wrap
from ..steps import StepCounter
from ..timing.recorder import Recorder
from ..torch import sites
from ..torch.cuda_history import TraceObserver
from . import activities, checkpoints, frameworks
from .calls import is_in_compiled_code
from .course import Course
from .epochs import Pass
from .largest_batches import repeated_batch_sampler
from .later_work import LaterWork
from .observer import Rehearsal
from .updates import Updates

if TYPE_CHECKING:
    from ..torch.profile import ProfileObserver

# The settings of a trial that ends with its first steps, and is followed only to skip the repeats of an evaluation.
_FIRST_STEPS_ALONE = {
    "steps": 1,
    "shortcuts": "repeated_calls",
    "route": {"steps": [0, 0, 0], "epochs": 0},
    "goes_beyond_route": False,
    "sought": [],
    "until_bytes": None,
}


class RehearsalObserver(StepObserver):
    """Scripts bind PyTorch's functions as they import them, and a template does that before it knows its trials.

    So the functions are wrapped in every emulated process, and only a trial that may skip calls gets a `Rehearsal`.
    """

    def __init__(
        self,
        steps: StepCounter,
        on_leaving_step: Callable[[], None],
        profile: ProfileObserver | None,
        recorder: Recorder | None,
    ) -> None:
        trace = None if profile else TraceObserver(torch)
        self._other = profile or trace or StepObserver()
        self._profile = profile
        self._recording = trace.recording if trace else None  # A profile records all steps, and has no passages.
        self._steps, self._on_leaving_step, self._recorder = steps, on_leaving_step, recorder
        self._current: Rehearsal | None = None
        self._unread_loaders: dict[int, sites.Line] = {}  # By the id of each one's data set.
        self._read_data: set[int] = set()
        self._loader_classes: set[type] = {torch.utils.data.DataLoader}
        torch.cuda._lazy_call(self._start)
        wrap(torch.utils.data.DataLoader, "__init__", self._create_loader)
        wrap(torch.utils.data.DataLoader, "__iter__", functools.partial(self._iterate, False))
        wrap_step = torch.optim.Optimizer.profile_hook_step
        torch.optim.Optimizer.profile_hook_step = staticmethod(lambda step: wrap_step(self._skippable(step)))  # type: ignore[method-assign,assignment]
        for owner, name, method in (
            (torch.nn.utils, "clip_grad_norm_", Updates.clip),
            (torch.amp.GradScaler, "unscale_", Updates.unscale),
            (torch.amp.GradScaler, "step", Updates.scaled_step),
            (torch.amp.GradScaler, "update", Updates.update_scale),
        ):
            self._wrap_when_rehearsing(owner, name, functools.partial(_call_updates, method))
        self._wrap_when_rehearsing(torch.autograd, "grad", _differentiate)
        self._wrap_when_rehearsing(time, "sleep", _sleep)
        checkpoints.install(lambda: self._current is not None and self._current.is_here() and self._current.on_save())
        frameworks.install(self._wrap_when_rehearsing)

    def on_event(self, event: Event, optimizer: Any = None) -> None:
        self._other.on_event(event, optimizer)
        if self._current is not None:
            self._current.on_event(event, optimizer)

    def is_skipping(self) -> bool:
        return self._current is not None and self._current.course.is_skipping

    def on_step(self, count: int) -> None:
        self._other.on_step(count if self._current is None else self._current.course.step + 1)
        if self._current is not None:
            self._current.on_step(self._steps.updates_in_last_step)

    def _start(self) -> None:
        if (link.REHEARSAL is not None or link.SKIPS_EVALUATIONS) and self._current is None:
            recording = self._recording if link.REHEARSAL else None
            course = Course(link.REHEARSAL or _FIRST_STEPS_ALONE, recording, LaterWork(self._recorder))
            self._current = Rehearsal(course, self._unread_loaders)
            self._current.on_leaving_step = self._on_leaving_step
            if self._profile is not None:
                self._current.course.before_end = self._profile.finish

    def _wrap_when_rehearsing(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the rehearsal, and then the original function."""

        def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if is_in_compiled_code() or self._current is None or not self._current.is_here():
                return original(*args, **kwargs)
            return wrapper(self._current, original, *args, **kwargs)

        wrap(owner, name, call)

    def _skippable(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def skippable(*args: Any, **kwargs: Any) -> Any:
            if is_in_compiled_code() or self._current is None:
                return step(*args, **kwargs)
            return self._current.updates.step(step, *args, **kwargs)

        return skippable

    def _create_loader(self, initialize: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
        """A framework may build its own loader over the data set of the script's."""
        initialize(loader, *args, **kwargs)
        iterating_class = next(kind for kind in type(loader).__mro__ if "__iter__" in vars(kind))
        if iterating_class not in self._loader_classes:
            self._loader_classes.add(iterating_class)
            wrap(iterating_class, "__iter__", functools.partial(self._iterate, True))
        line = activities.current_line() if link.REHEARSAL is not None else None
        if line is not None and id(loader.dataset) not in self._read_data:
            self._unread_loaders.setdefault(id(loader.dataset), line)

    def _iterate(self, is_of_subclass: bool, start: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
        """A pass is PyTorch's own iterator, unless that never ends and a subclass cuts it into epochs."""
        has_own_passes = type(loader).__iter__ is not torch.utils.data.DataLoader.__iter__
        if is_of_subclass != (has_own_passes and repeated_batch_sampler(loader) is not None):
            return start(loader)
        for dataset in (loader.dataset, getattr(loader.dataset, "dataset", None)):
            self._read_data.add(id(dataset))
            self._unread_loaders.pop(id(dataset), None)
        if torch.utils.data.get_worker_info() is None:
            self._start()
        if self._current is None or not self._current.is_here():
            return start(loader)
        return Pass(self._current.loaders, loader, functools.partial(start, loader))


def _differentiate(
    rehearsal: Rehearsal, grad: Callable[..., Any], outputs: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    inputs = inputs if isinstance(inputs, (torch.Tensor, dict, GradientEdge)) else tuple(inputs)
    rehearsal.before_differentiating(inputs if type(inputs) is tuple else [inputs])
    return grad(outputs, inputs, *args, **kwargs)


def _sleep(rehearsal: Rehearsal, sleep: Callable[[float], None], seconds: float) -> None:
    """A pause in each of the script's steps would add up to minutes. A library's pause waits for something."""
    caller = sites.user_file_name(sys._getframe(3).f_code.co_filename)
    sleep(0 if caller and rehearsal.course.has_begun else seconds)


def _call_updates(method: Callable[..., Any], rehearsal: Rehearsal, /, *args: Any, **kwargs: Any) -> Any:
    return method(rehearsal.updates, *args, **kwargs)
