"""Turns activation checkpointing on, by a model's own switch or else around its repeated blocks."""

from __future__ import annotations

import inspect
import re
import weakref
from typing import Any, Callable

import torch
from torch import nn

from ..torch.checkpointing import is_idle, switches_of
from .models import block_classes
from .outcome import report_impossible, report_made


class Checkpointing:
    def __init__(self) -> None:
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def before_call(self, model: nn.Module, run: Callable[..., Any]) -> Callable[..., Any]:
        if model not in self._seen and torch.is_grad_enabled():
            if any(parameter.requires_grad for parameter in model.parameters()):
                _turn_on(model)
            self._seen.update(model.modules())
        return run


def _turn_on(model: nn.Module) -> None:
    paths = {module: re.sub(r"\.(\d+)\b", r"[\1]", path) for path, module in model.named_modules(prefix="model")}
    calls = [_call(switch, paths) for switch in switches_of(model)]
    if is_idle(model):
        model.train()
        calls.append("model.train()")
    if calls:
        return report_made("checkpointing", " ".join(dict.fromkeys(filter(None, calls))))
    classes = block_classes(model)
    if not classes:
        return report_impossible("checkpointing", "the model has neither a switch for it nor repeated blocks")
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    apply_activation_checkpointing(model, check_fn=lambda module: type(module) in classes)
    report_made("checkpointing", " ".join(kind.__name__ for kind in classes))


def _call(switch: Any, paths: dict[nn.Module, str]) -> str | None:
    """Returns the call as Python, or None if the script has made it already."""
    if getattr(switch.__self__, "is_gradient_checkpointing", False):
        return None
    method = f"{paths.get(switch.__self__, 'model')}.{switch.__name__}"
    if "gradient_checkpointing_kwargs" not in inspect.signature(switch).parameters:
        switch()
        return f"{method}()"
    # The reentrant kind would leave adapters without gradients.
    switch({"use_reentrant": False})
    return f"{method}({{'use_reentrant':False}})"
