"""Reads the emulated GPU's allocator, quickly enough for every skipped step."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..patching import wrap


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
