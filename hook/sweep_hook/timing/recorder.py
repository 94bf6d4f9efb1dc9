"""Lists the ops of an emulated trial's last step, and those that a rehearsal asks for."""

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
from .records import Record

# An op on the host with fewer elements takes no longer than a launch does.
_FEW_ELEMENTS = 1 << 14
_ONLY_ON_HOST = {"name": "host"}


class Recorder:
    def __init__(self, steps: StepCounter) -> None:
        self._steps = steps
        self._step: Record | None = None
        self._other: Record | None = None
        self._last_op_time = 0.0
        self._launches = 0
        self._unwritten: list[dict[str, Any]] = []  # The tensors that were allocated since the last kernel.
        self._is_loading = self._is_silent = False
        tracker.listeners.append(self._on_op)
        decoding.on_token.append(self._on_token)
        loading.time_fetches()
        wrap(torch.utils.data.dataloader._SingleProcessDataLoaderIter, "_next_data", self._load)
        wrap(torch._C, "_cuda_synchronize", self._synchronize)
        on_import("triton.runtime.jit", lambda module: wrap(module.JITFunction, "run", self._run_triton))
        on_import(
            "torch._inductor.runtime.triton_heuristics", lambda it: wrap(it.CachingAutotuner, "run", self._run_triton)
        )

    def end_step(self) -> dict[str, Any]:
        """The fields that this adds to the event of a step that has just been counted."""
        record, self._step = self._step, Record() if self._steps.count == link.STEPS - 1 else None
        self._begin()
        if record is None:
            return {}
        record.drop_last()  # That is the hook's own wait for the GPU, before it read the memory.
        return {"record": record.as_json(), "pinned_bytes": loading.pinned_bytes()}

    def end_backward(self) -> None:
        """Accumulation would repeat what comes before this mark."""
        self._add({"name": "end of backward"})

    def add_extension(self, inputs: list[Any], outputs: list[Any]) -> None:
        """For a kernel of a library that the hook stands in for."""
        if self._record():
            self._add({**describe_kernel("extension", inputs), "outputs": describe_kernel("", outputs)["inputs"]})

    def divert_to(self, record: Record | None, is_silent: bool = False) -> None:
        """The ops go to this record, or with None to the step's. With `is_silent` they go to none."""
        if (record, is_silent) != (self._other, self._is_silent):
            self._add_unseen_launches()
            self._other, self._is_silent = record, is_silent
            self._begin()

    def _begin(self) -> None:
        self._launches, self._last_op_time = library.foreign_launches(), time.perf_counter()

    def _record(self) -> Record | None:
        return None if self._is_loading or self._is_silent else self._other or self._step

    def _add(self, description: dict[str, Any]) -> None:
        if record := self._record():
            record.add(description)
            self._last_op_time = time.perf_counter()

    def _add_unseen_launches(self) -> None:
        """Of an extension's kernel that is no op, only the results are known: it has just allocated them."""
        launches, self._launches = self._launches, library.foreign_launches()
        if self._launches > launches:
            self._add({"name": "extension", "inputs": self._unwritten, "outputs": self._unwritten})
            self._unwritten = []

    def _on_op(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if not self._record() or op.name.startswith("_c10d_functional::"):  # Each calls an ordinary collective.
            return
        if op.sets_no_values:  # An extension that is no op is mostly followed by a view or an allocation.
            self._add_unseen_launches()
            if op.has_new_results:
                self._unwritten += describe_kernel("", result)["inputs"]
            return self._add(_ONLY_ON_HOST)
        if "::" in op.name:
            self._launches = library.foreign_launches()
        self._add_unseen_launches()
        self._unwritten = []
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
        if record := self._record():
            record.end_stretch(1 + skipped)

    def _load(self, next_data: Callable[[Any], Any], iterator: Any) -> Any:
        """A rehearsal repeats batches, so it counts them and not their loading."""
        if not self._record():
            return next_data(iterator)
        start, self._is_loading = loading.busy_seconds(), True
        try:
            return next_data(iterator)
        finally:
            self._is_loading = False
            self._add_work_on_host("load", 0 if self._other else loading.busy_seconds() - start)

    def _synchronize(self, synchronize: Callable[[], None]) -> None:
        self._add({"name": "synchronize"})
        synchronize()

    def _run_triton(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._record():
            return run(*args, **kwargs)
        self._add_unseen_launches()
        result = run(*args, **kwargs)
        self._launches, self._unwritten = library.foreign_launches(), []
        self._add(describe_kernel("triton", [args, list(kwargs.values())]))
        return result
