"""The switches that libraries have for activation checkpointing, and whether one is on in vain."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from .. import link
from ..patching import on_import, wrap

SWITCHES = ("gradient_checkpointing_enable", "enable_gradient_checkpointing", "set_grad_checkpointing")

_switched_on: weakref.WeakSet[Any] = weakref.WeakSet()


def switches_of(module: Any) -> list[Callable[[], None]]:
    """The methods of the outermost modules that have one, such as a backbone inside the user's own class."""
    if all(getattr(module, f"{prefix}supports_gradient_checkpointing", True) for prefix in ("", "_")):
        for name in SWITCHES:
            if callable(getattr(module, name, None)):
                return [getattr(module, name)]
    return [switch for child in module.children() for switch in switches_of(child)]


def is_idle(model: Any) -> bool:
    """A layer of transformers is checkpointed only in training mode."""
    layers = [it for it in model.modules() if getattr(it, "gradient_checkpointing", None) is True]
    is_trained = any(parameter.requires_grad for parameter in model.parameters())
    return is_trained and bool(layers) and not any(layer.training for layer in layers)


def watch_switches() -> None:
    def switch_on(switch: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        _switched_on.add(model)
        return switch(model, *args, **kwargs)

    on_import(
        "transformers.modeling_utils", lambda it: wrap(getattr(it, "PreTrainedModel", None), SWITCHES[0], switch_on)
    )


def report_if_idle() -> None:
    """For the time of a backward pass."""
    if any(map(is_idle, _switched_on)):
        link.send("idle_checkpointing")
