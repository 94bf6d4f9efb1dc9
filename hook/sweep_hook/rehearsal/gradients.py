"""Gives the parameters the gradients that a skipped backward pass would have given them."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..emulation import weights


class Gradients:
    """Skipped steps share one set of gradients, since making them anew would take most of such a step's time."""

    def __init__(self) -> None:
        # For each optimizer, the parameters that had a gradient in its last real update.
        self._trained: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self._shared: list[tuple[Any, Any]] = []  # Pairs of a parameter and its gradient.
        self.shared_bytes = 0  # What they took when they were last made.

    def note_trained(self, optimizer: Any) -> None:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        self._trained[optimizer] = [parameter for parameter in parameters if parameter.grad is not None]

    def leave_out(self, optimizer: Any) -> None:
        """For an optimizer whose gradients exist only during its update."""
        self._trained[optimizer] = []

    def knows(self, optimizer: Any) -> bool:
        return optimizer in self._trained

    def attach(self) -> None:
        if not self._shared:
            parameters = (parameter for trained in self._trained.values() for parameter in trained)
            with _disable_current_modes():
                self._shared = [(it, _stand_in_for(it) if it.grad is None else it.grad) for it in parameters]
            self.shared_bytes = sum(_bytes_of(gradient) for _, gradient in self._shared)
        for parameter, gradient in self._shared:
            if parameter.grad is None and parameter.requires_grad:
                parameter.grad = gradient

    def release(self) -> None:
        """Frees the gradients that the script has let go, so that memory holds just what a real run's would."""
        self._shared = []

    def extra_bytes(self) -> int:
        """What `release` would free."""
        return sum(_bytes_of(gradient) for parameter, gradient in self._shared if parameter.grad is not gradient)


def _stand_in_for(parameter: Any) -> Any:
    gradient = torch.empty_like(parameter)
    weights.leave_without_values(getattr(gradient, "_local_tensor", gradient))
    return gradient


def _bytes_of(tensor: Any) -> int:
    return int(getattr(tensor, "_local_tensor", tensor).nbytes)
