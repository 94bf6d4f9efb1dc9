"""Skips what a step does with its gradients: scaling, clipping and the optimizer's update."""

from __future__ import annotations

import weakref
from typing import Any, Callable

import torch

from . import activities
from .course import Course


class Updates:
    """Each method stands for a function of PyTorch's, which it gets as its first argument."""

    def __init__(self, course: Course) -> None:
        self._course = course
        self.under_way = 0  # The real updates that are running, and have no passes inside.
        self._idle_scalers: weakref.WeakSet[Any] = weakref.WeakSet()  # Those that have checked no gradient this step.

    def step(self, step: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Lightning runs both passes in the closure, where the step may turn out to be new."""
        course = self._course
        closure = args[0] if args else kwargs.get("closure")
        if not course.gradients.knows(optimizer):
            course.found_new_training(activities.NEW_OPTIMIZER)
        if course.is_skipping:
            with torch.enable_grad():
                losses = [closure() if callable(closure) else None]
            if course.is_skipping:
                return losses[0]
            args, kwargs = (), {"closure": lambda: losses.pop() if losses else closure()}
        self.under_way += not callable(closure)
        try:
            return step(optimizer, *args, **kwargs)
        finally:
            self.under_way -= not callable(closure)
            course.gradients.note_trained(optimizer)

    def clip(self, clip: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return torch.empty((), device="cuda") if self._course.is_skipping else clip(*args, **kwargs)

    def unscale(self, unscale: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        if not self._skips(scaler):
            unscale(scaler, *args, **kwargs)

    def scaled_step(self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._skips(scaler):
            return step(scaler, optimizer, *args, **kwargs)
        self._idle_scalers.add(scaler)
        return optimizer.step(*args, **kwargs)

    def update_scale(self, update: Callable[..., None], scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        if scaler in self._idle_scalers:
            self._idle_scalers.remove(scaler)
            scaler._per_optimizer_states.clear()
        else:
            update(scaler, *args, **kwargs)

    def _skips(self, scaler: Any) -> bool:
        """FSDP's scaler has an `update` of its own, which needs the checks."""
        is_plain = type(scaler).update is torch.amp.GradScaler.update
        return bool(self._course.is_skipping and scaler.is_enabled() and is_plain)
