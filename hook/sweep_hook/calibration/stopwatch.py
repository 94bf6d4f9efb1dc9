"""Times each op that runs under it, on the GPU and on the host."""

from __future__ import annotations

import time
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..timing.description import describe_call
from ..torch import ops

# The GPU first spins for so many cycles, so that the launches queue up and the host's time stays out of the GPU's.
# A slow host gets the next number if it has not kept ahead. An op that waits for the GPU never does.
_HEAD_START_CYCLES = (400_000, 3_000_000, 20_000_000)
# An op on fewer elements is repeated, since the two events around it take microseconds too.
_FEW_ELEMENTS = 1 << 24
_REPEATS = 3


class Stopwatch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.samples: list[dict[str, Any]] = []
        self._pending: list[tuple[dict[str, Any], Any, Any, int]] = []
        self._seen: set[str] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)  # This first call loads the kernel, and lets cuDNN choose one.
        op, tensors = ops.describe(function), list(ops.tensors_in([args, result]))
        if op.sets_no_values or not any(tensor.is_cuda for tensor in tensors):
            return result
        description = describe_call(op, args, kwargs, result)
        if repr(description) in self._seen:
            return result
        self._seen.add(repr(description))
        repeats = _REPEATS if sum(tensor.numel() for tensor in tensors) < _FEW_ELEMENTS else 1
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for cycles in _HEAD_START_CYCLES:
            torch.cuda._sleep(cycles)
            start.record()
            launched = time.perf_counter()
            for _ in range(repeats):
                function(*args, **kwargs)
            host_seconds = (time.perf_counter() - launched) / repeats
            end.record()
            if not start.query():
                break
        self._pending.append(({"op": description, "host_nanoseconds": round(1e9 * host_seconds)}, start, end, repeats))
        return result

    def collect(self) -> None:
        torch.cuda.synchronize()
        for sample, start, end, repeats in self._pending:
            self.samples.append({**sample, "nanoseconds": round(1e6 * start.elapsed_time(end) / repeats)})
        self._pending.clear()
