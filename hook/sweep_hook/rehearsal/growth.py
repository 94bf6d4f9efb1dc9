"""Follows memory that rises by the step, and holds what the steps that were left out would have kept."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, Sequence

import torch
from torch.utils._python_dispatch import _disable_current_modes

_BALLAST = "_sweep_ballast"
_JOINING_OPS = ("cat", "stack")
# An emulated GPU that has no limit still ends somewhere. No real one has nearly this much.
_MAX_BALLAST_BYTES = 1 << 41
# So many steps show a slope if they are alike. What steps of other shapes leave behind varies, so those must be more.
_STEADY_STEPS = 5
_UNSTEADY_STEPS = 32


def slope(points: Sequence[tuple[int, int]]) -> float:
    """The bytes that memory gains in a round, from pairs of a round and what was held then.

    It is the lower slope of the two halves, so that neither one jump nor a buffer that has filled counts as growth.
    """
    if len(points) < 3:
        return 0.0
    first, middle, last = points[0], points[len(points) // 2], points[-1]
    return max(0.0, min((b[1] - a[1]) / max(1, b[0] - a[0]) for a, b in ((first, middle), (middle, last))))


class Growth:
    """What was held after each step."""

    def __init__(self) -> None:
        self._in_epoch: list[tuple[int, int]] = []  # Pairs of a step and its bytes.
        self._by_epoch: list[tuple[int, int]] = []  # The same, for the first step of each epoch.
        self._steady_steps = 0  # How many have been like the last.

    def add(self, step: int, held_bytes: int, is_like_last: bool) -> None:
        if not self._in_epoch:
            self._by_epoch.append((step, held_bytes))
        self._in_epoch.append((step, held_bytes))
        self._steady_steps = self._steady_steps + 1 if is_like_last and len(self._in_epoch) > 1 else 1

    def begin_epoch(self) -> bool:
        """Returns whether another has come before."""
        had_steps, self._in_epoch = bool(self._in_epoch), []
        return had_steps

    def of_last_steps(self, count: int) -> float | None:
        return slope(self._in_epoch[-count:]) if len(self._in_epoch) >= count else None

    def within_epoch(self) -> float | None:
        """The bytes that a step gains. None if more steps must show that first."""
        if self._steady_steps >= _STEADY_STEPS:
            return slope(self._in_epoch[-self._steady_steps :])
        return slope(self._in_epoch) if len(self._in_epoch) >= _UNSTEADY_STEPS else None

    def across_epochs(self) -> float:
        """What a script frees at the end of each epoch does not count here. The first epoch's start is warm-up."""
        if len(self._by_epoch) < 2:
            return self.within_epoch() or 0.0
        (step, held_bytes), (next_step, next_bytes) = self._by_epoch[-2:]
        last_rate = max(0.0, (next_bytes - held_bytes) / max(1, next_step - step))
        return (
            slope(self._by_epoch[1:]) if len(self._by_epoch) > 3 else min(last_rate, self.within_epoch() or last_rate)
        )


class Ballast:
    """Allocations that stand for what the script would have kept in the rounds that were left out.

    Each is tied to one of the tensors that the script did keep, and so is freed when the script frees those.
    """

    def __init__(self) -> None:
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._untied: list[Any] = []
        self.added_bytes = 0  # The sum of all so far.
        self.is_watching = False  # Whether memory grows, so that the script's new tensors must be noted.

    def on_op(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        self.note(result)
        if self.added_bytes and name in _JOINING_OPS:  # The result would also hold the parts that were left out.
            parts = (part for part in args[0] if type(part) is torch.Tensor)
            left_out = [block for part in parts for block in getattr(part.untyped_storage(), _BALLAST, ())]
            if left_out:
                self._tie(result.untyped_storage(), sum(block.nbytes for block in left_out))

    def note(self, tensor: Any) -> None:
        if self.is_watching and tensor.is_cuda:
            self._storages[next(self._numbers)] = tensor.untyped_storage()

    def add(self, size: int) -> None:
        """Most of the noted bytes that are still alive are those that the script keeps, so the median is one."""
        storages = list(self._storages.values())
        sums = list(itertools.accumulate(storage.nbytes() for storage in storages))
        self._tie(next((it for it, total in zip(storages, sums) if 2 * total >= sums[-1]), None), size)

    def _tie(self, storage: Any, size: int) -> None:
        with _disable_current_modes():
            block = torch.empty(min(size, _MAX_BALLAST_BYTES), dtype=torch.uint8, device="cuda")
        self.added_bytes += block.nbytes
        (self._untied if storage is None else vars(storage).setdefault(_BALLAST, [])).append(block)
