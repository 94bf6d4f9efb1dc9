"""Keeps large weights on the host out of its memory, from their fill or their file until they reach the emulated GPU.

`torch.empty` touches no page. So a fill, a cast or a copy of weights is deferred: its result is left empty, and the
storage notes how its values could be computed. That is done only if the script reads them on the CPU. Random weights
and those that came back from the GPU are made up, so reading them seals the caches.
"""

from __future__ import annotations

from . import exports, loading, running, saving
from .contents import holds_weights, is_made_up, later_values, leave_without_values
from .running import run
from .transfers import are_weights, without_values

__all__ = [
    "are_weights",
    "holds_weights",
    "install",
    "is_made_up",
    "later_values",
    "leave_without_values",
    "run",
    "saving",
    "without_values",
]


def install() -> None:
    running.install()
    exports.install()
    loading.install()
    saving.install()
