"""Caps and reads PyTorch's CUDA allocator. It never starts CUDA itself: that is left to the script."""

from __future__ import annotations

import os
from typing import Any, Callable

from .. import link, ranks
from ..patching import wrap

_SMALLEST_BLOCK_BYTES = 512


class CudaAllocator:
    def __init__(self, torch: Any) -> None:
        self.cuda = torch.cuda
        # The peaks are kept here, because a script may reset PyTorch's own.
        self.peak_allocated_bytes = 0
        self.peak_reserved_bytes = 0
        self.peak_outside_bytes = 0
        self.limits = _Limits(torch)
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            wrap(torch._C, name, self._reset_peaks)
        # Capping a GPU opens a context on it, so only those that this process uses are capped.
        self.cuda._lazy_call(self._cap_first_gpu)
        wrap(self.cuda, "set_device", self._set_device)

    def read_memory(self) -> dict[str, Any]:
        """The peaks so far and what is allocated now, each on the GPU where it is highest."""
        gpus = self._gpus_in_use()
        if not gpus:
            return {}
        self._save_peaks()
        for gpu in gpus:
            self.cuda.synchronize(gpu)
            self.limits.cap(gpu)
            self._count_outside_memory(gpu)
        self.limits.report_own(gpus)
        return {
            "allocated_bytes": self.peak_allocated_bytes,
            "reserved_bytes": self.peak_reserved_bytes,
            "outside_bytes": self.peak_outside_bytes or None,
            "live_bytes": max(self._live_bytes(gpu) for gpu in gpus),
        }

    def allocated_bytes(self) -> int | None:
        """What is allocated now, on all GPUs together. It does not wait for them."""
        if not self.cuda.is_initialized():
            return None
        return sum(self.cuda.memory_allocated(gpu) for gpu in self._gpus_in_use())

    def _live_bytes(self, gpu: int) -> int:
        """What the tensors take. Allocated memory also has the unused ends of blocks, which vary from step to step."""
        stats = self.cuda.memory_stats(gpu)
        requested_bytes = stats.get("requested_bytes.all.current")
        if not requested_bytes:  # The cudaMallocAsync backend does not count them.
            return int(self.cuda.memory_allocated(gpu))
        return int(requested_bytes + stats["allocation.all.current"] * _SMALLEST_BLOCK_BYTES)

    def _count_outside_memory(self, gpu: int) -> None:
        """Reads what the script has on the GPU beside PyTorch's allocator: contexts, NCCL's buffers, CuPy's arrays."""
        free_before = _free_bytes_before_trial(gpu)
        if free_before is None:
            return
        free_now, _ = self.cuda.mem_get_info(gpu)
        if free_now or not _is_unlimited():  # An unlimited GPU does not show by how much it is overdrawn.
            outside_bytes = free_before - free_now - self.cuda.memory_reserved(gpu)
            self.peak_outside_bytes = max(self.peak_outside_bytes, outside_bytes)
        elif link.EMULATION is not None:
            from ..emulation import library

            outside_bytes = link.EMULATION["context_bytes"] + library.taken_bytes()
            self.peak_outside_bytes = max(self.peak_outside_bytes, outside_bytes)

    def _gpus_in_use(self) -> list[int]:
        if not self.cuda.is_initialized():
            return []
        return [gpu for gpu in range(self.cuda.device_count()) if self.cuda.max_memory_reserved(gpu)]

    def _save_peaks(self) -> None:
        for gpu in self._gpus_in_use():
            self.peak_allocated_bytes = max(self.peak_allocated_bytes, self.cuda.max_memory_allocated(gpu))
            self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.cuda.max_memory_reserved(gpu))

    def _reset_peaks(self, reset: Callable[..., None], *args: Any) -> None:
        self._save_peaks()
        reset(*args)

    def _cap_first_gpu(self) -> None:
        """Runs as CUDA starts, which may be before a rank has chosen its GPU."""
        if _sets_limit():
            rank = ranks.local_rank()
            self.limits.cap(self.cuda.current_device() if rank is None else rank % self.cuda.device_count())

    def _set_device(self, set_device: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        set_device(*args, **kwargs)
        if _sets_limit():
            self.limits.cap(self.cuda.current_device())


class _Limits:
    """PyTorch has one limit for each GPU. This keeps it at the lower of sweep's cap and the script's own fraction."""

    def __init__(self, torch: Any) -> None:
        self.cuda = torch.cuda
        self.set_fraction: Any = getattr(torch._C, "_cuda_setMemoryFraction", None)
        # A PyTorch that cannot tell its fraction is too old to take one from the environment.
        self.get_fraction = getattr(torch._C, "_cuda_getMemoryFraction", lambda gpu: 1.0)
        self.capped_gpus: set[int] = set()
        self.own_fractions: dict[int, float] = {}
        self.reported_fraction = 1.0
        wrap(torch._C, "_cuda_setMemoryFraction", self._set_own_fraction)

    def cap(self, gpu: int) -> None:
        if _sets_limit() and gpu not in self.capped_gpus:
            self.capped_gpus.add(gpu)
            self._apply_lower(gpu)
            self.report_own([gpu])

    def report_own(self, gpus: list[int]) -> None:
        """Tells sweep the script's lowest limit on these GPUs, if that has changed."""
        fraction = min(map(self._own_fraction, gpus))
        if fraction != self.reported_fraction:
            self.reported_fraction = fraction
            link.send("own_limit", fraction=fraction if fraction < 1 else None)

    def _set_own_fraction(self, set_fraction: Callable[[float, int], None], fraction: float, gpu: int) -> None:
        # PyTorch checks the arguments. Old versions cannot lift a limit, so an unlimited GPU never gets one.
        if not (_is_unlimited() and 0 <= fraction <= 1):
            set_fraction(fraction, gpu)
        self.own_fractions[gpu] = fraction
        if gpu in self.capped_gpus:
            self._apply_lower(gpu)
        if gpu == self.cuda.current_device():
            self.report_own([gpu])

    def _own_fraction(self, gpu: int) -> float:
        """Until the script or sweep sets a fraction, PyTorch has the one from PYTORCH_CUDA_ALLOC_CONF, or 1."""
        if gpu not in self.own_fractions:
            with self.cuda.device(gpu):
                self.own_fractions[gpu] = min(1.0, self.get_fraction(gpu))
        return self.own_fractions[gpu]

    def _apply_lower(self, gpu: int) -> None:
        own_fraction = self._own_fraction(gpu)
        with self.cuda.device(gpu):  # Without this, setting the fraction would leave this GPU the current one.
            if link.CAP_BYTES is not None:
                total_bytes = self.cuda.get_device_properties(gpu).total_memory
                self.set_fraction(min(own_fraction, link.CAP_BYTES / total_bytes), gpu)
            elif self.get_fraction(gpu) < 1:
                self.set_fraction(1.0, gpu)


def _is_unlimited() -> bool:
    return link.EMULATION is not None and link.EMULATION["is_unlimited"]


def _sets_limit() -> bool:
    """Whether sweep caps the allocator, or lifts the limit that the script's environment has set."""
    return link.CAP_BYTES is not None or _is_unlimited()


def _free_bytes_before_trial(gpu: int) -> int | None:
    """What sweep read through NVML. It is None if the script has chosen a GPU that sweep did not give it."""
    if link.EMULATION is not None:
        return int(link.EMULATION["total_bytes"])
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return link.FREE_BYTES_BY_GPU.get(names[gpu].strip()) if gpu < len(names) else None
