"""Lists the ops of an emulated trial's last step, in order. `StepRecord` in src/timing/step.rs reads the list."""

from __future__ import annotations

import time
from typing import Any, Callable

import torch

from .. import link
from ..emulation import decoding, library, tracker
from ..patching import on_import, wrap
from ..steps import StepCounter
from ..torch.ops import Op, tensors_in
from . import loading
from .description import describe_call, describe_kernel

# An op on the host with fewer elements takes no longer than a launch does.
_FEW_ELEMENTS = 1 << 14
_ONLY_ON_HOST = {"name": "host"}


class StepRecorder:
    def __init__(self, steps: StepCounter) -> None:
        self._steps = steps
        self._ops: dict[str, tuple[int, dict[str, Any]]] = {}  # Each that differs, with its index.
        self._stretches: list[dict[str, Any]] = [{"ops": [], "repeats": 1}]
        self._last_op_time = 0.0
        self._launches = self._unseen_launches = 0
        self._is_loading = False
        tracker.listeners.append(self._on_op)
        decoding.on_token.append(self._on_token)
        loading.watch_workers()
        wrap(torch.utils.data.dataloader._SingleProcessDataLoaderIter, "_next_data", self._load)
        wrap(torch._C, "_cuda_synchronize", self._synchronize)
        on_import("triton.runtime.jit", lambda module: wrap(module.JITFunction, "run", self._run_triton))
        on_import(
            "torch._inductor.runtime.triton_heuristics", lambda it: wrap(it.CachingAutotuner, "run", self._run_triton)
        )

    def end_step(self) -> dict[str, Any]:
        """The fields that this adds to the event of a step that has just been counted."""
        self._count_unseen_launches()
        if self._steps.count != link.STEPS or not self._ops:
            self._unseen_launches, self._last_op_time = 0, time.perf_counter()
            return {}
        del self._stretches[-1]["ops"][-1:]  # That is the hook's own wait for the GPU, before it read the memory.
        ops = [description for _, description in self._ops.values()]
        return {"record": {"ops": ops, "stretches": self._stretches, "unseen_launches": self._unseen_launches}}

    def _is_recording(self) -> bool:
        """The first step has the script's set-up in it."""
        return 0 < self._steps.count == link.STEPS - 1 and not self._is_loading

    def _add(self, description: dict[str, Any]) -> None:
        index, _ = self._ops.setdefault(repr(description), (len(self._ops), description))
        self._stretches[-1]["ops"].append(index)
        self._last_op_time = time.perf_counter()

    def _count_unseen_launches(self) -> None:
        launches, self._launches = self._launches, library.foreign_launches()
        self._unseen_launches += self._launches - launches

    def _on_op(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if not self._is_recording() or op.name.startswith("_c10d_functional::"):  # Each calls an ordinary collective.
            return
        if op.sets_no_values:  # An extension that is no op is mostly followed by a view or an allocation.
            self._count_unseen_launches()
            return self._add(_ONLY_ON_HOST)
        self._launches = library.foreign_launches() if "::" in op.name else self._launches
        tensors = list(tensors_in([args, result]))
        if any(tensor.is_cuda for tensor in tensors):
            self._add(describe_call(op, args, kwargs, result))
        elif any(not tensor.is_meta and tensor.numel() > _FEW_ELEMENTS for tensor in tensors):
            self._add_work_on_host("host", time.perf_counter() - self._last_op_time)
        else:
            self._add(_ONLY_ON_HOST)

    def _add_work_on_host(self, name: str, seconds: float) -> None:
        self._add({"name": name, "options": {"nanoseconds": [round(1e9 * seconds)]}})

    def _on_token(self, skipped: int) -> None:
        """The tokens that were skipped count as repeats of this one."""
        if self._is_recording():
            self._stretches[-1]["repeats"] += skipped
            self._stretches.append({"ops": [], "repeats": 1})

    def _load(self, next_data: Callable[[Any], Any], iterator: Any) -> Any:
        if not self._is_recording():
            return next_data(iterator)
        start, self._is_loading = loading.busy_seconds(), True
        try:
            return next_data(iterator)
        finally:
            self._is_loading = False
            self._add_work_on_host("load", loading.busy_seconds() - start)

    def _synchronize(self, synchronize: Callable[[], None]) -> None:
        if self._is_recording():
            self._add({"name": "synchronize"})
        synchronize()

    def _run_triton(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_recording():
            return run(*args, **kwargs)
        self._count_unseen_launches()
        result = run(*args, **kwargs)
        self._launches = library.foreign_launches()
        self._add(describe_kernel("triton", [args, list(kwargs.values())]))
        return result
