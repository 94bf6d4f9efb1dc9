"""Reads the emulated GPU's memory between a rehearsal's steps, and holds what the steps that it left out would keep."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, Callable, Sequence

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..patching import wrap

_BALLAST = "_sweep_ballast"
_JOINING_OPS = ("cat", "stack")
# An emulated GPU that has no limit still ends somewhere. No real one has nearly this much.
_MAX_BALLAST_BYTES = 1 << 41


class Meter:
    """Reads the allocator's peak in stretches, even if the script resets it too."""

    def __init__(self) -> None:
        self._saved_peak_bytes = 0
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            wrap(torch._C, name, self._save_and_reset)

    def read(self) -> tuple[int, int]:
        """What the tensors take now, and the peak since `take_peak`."""
        stats = torch._C._cuda_memoryStats(torch._C._cuda_getDevice())
        peak_bytes = max(self._saved_peak_bytes, stats["allocated_bytes"]["all"]["peak"])
        return stats["requested_bytes"]["all"]["current"], peak_bytes

    def requested_bytes(self) -> int:
        """The sum of all requests so far."""
        return int(torch._C._cuda_memoryStats(torch._C._cuda_getDevice())["requested_bytes"]["all"]["allocated"])

    def take_peak(self) -> int:
        torch._C._cuda_resetPeakMemoryStats(torch._C._cuda_getDevice())
        peak_bytes, self._saved_peak_bytes = self._saved_peak_bytes, 0
        return peak_bytes

    def _save_and_reset(self, reset: Callable[..., None], *args: Any) -> None:
        _, self._saved_peak_bytes = self.read()
        reset(*args)


def slope(points: Sequence[tuple[int, int]]) -> float:
    """The bytes that memory gains in a round, from pairs of a round and what was held then.

    It is the lower slope of the two halves, so that neither one jump nor a buffer that has filled counts as growth.
    """
    if len(points) < 3:
        return 0.0
    first, middle, last = points[0], points[len(points) // 2], points[-1]
    return max(0.0, min((b[1] - a[1]) / max(1, b[0] - a[0]) for a, b in ((first, middle), (middle, last))))


class Ballast:
    """Allocations that stand for what the script would have kept in the rounds that were left out.

    Each is tied to one of the tensors that the script did keep, and so is freed when the script frees those.
    """

    def __init__(self) -> None:
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._untied: list[Any] = []
        self._is_in_use = False
        self.is_watching = False  # Whether memory grows, so that the script's new tensors must be noted.

    def on_op(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        self.note(result)
        if self._is_in_use and name in _JOINING_OPS:  # The result would also hold the parts that were left out.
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
        self._is_in_use = True
        (self._untied if storage is None else vars(storage).setdefault(_BALLAST, [])).append(block)
