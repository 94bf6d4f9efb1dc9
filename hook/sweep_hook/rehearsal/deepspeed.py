"""Skips the backward pass and the update of DeepSpeed's engine, whose buffers only a real backward pass can fill."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Callable

import torch

from .stand_ins import parameters_leaf

if TYPE_CHECKING:
    from .observer import Rehearsal

_engines_without_gradients: weakref.WeakSet[Any] = weakref.WeakSet()  # Their last backward pass was skipped.


def backward(rehearsal: Rehearsal, run: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    course = rehearsal.course
    rehearsal.before_differentiating(())  # The step may turn out to be new here.
    if not (course.is_skipping and course.has_skipped_call):
        _engines_without_gradients.discard(engine)
        return run(engine, loss, *args, **kwargs)
    _engines_without_gradients.add(engine)
    if engine.optimizer is not engine.basic_optimizer:
        course.gradients.leave_out(engine.basic_optimizer)
    # This frees what the loss has saved, and reaches no parameter, each of which has hooks of DeepSpeed's.
    torch.autograd.backward(loss, inputs=[parameters_leaf()], retain_graph=kwargs.get("retain_graph"))
    return loss


def update(rehearsal: Rehearsal, run: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    """The engine's counters and scheduler go on, and so does PyTorch's optimizer, by which steps are counted."""
    if engine not in _engines_without_gradients or engine.optimizer is engine.basic_optimizer:
        return run(engine, *args, **kwargs)
    step, engine.optimizer.step = engine.optimizer.step, engine.basic_optimizer.step
    try:
        return run(engine, *args, **kwargs)
    finally:
        engine.optimizer.step = step
