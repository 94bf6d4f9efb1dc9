"""Reads the history that PyTorch's CUDA or XPU allocator keeps. Unlike the profiler, it sees all threads and lines.

A `backend` is the module `torch.cuda` or `torch.xpu`.
"""

from __future__ import annotations

import atexit
import contextlib
import sys
from typing import Any, Callable, Iterator

from .. import link
from ..observer import StepObserver
from ..patching import wrap

# `history.rs` in src/trace/ reads these.
_TRACED_ACTIONS = {"alloc", "free_requested", "free_completed", "oom"}
_TRACED_ACTIONS |= {"segment_alloc", "segment_free", "segment_map", "segment_unmap"}
# A trace ends with the step in which it has had this many entries. That is about 50 steps of a ResNet-50.
_MAX_TRACED_ENTRIES = 500_000


class TraceObserver(StepObserver):
    """Sends the history after each step, for sweep to replay."""

    def __init__(self, torch: Any) -> None:
        self.recording = Recording(torch, "cuda", "all", has_lines=False)
        atexit.register(self._on_exit)

    def on_step(self, count: int) -> None:
        if self.recording.is_on and link.REHEARSAL is None:  # A rehearsal sends its passages itself.
            self.recording.take()

    def _on_exit(self) -> None:
        with contextlib.suppress(Exception):  # The script may be ending because the device has failed.
            self.on_step(0)


class Recording:
    """Has the allocator record, from when the script starts the device."""

    def __init__(self, torch: Any, backend_name: str, extent: str, has_lines: bool = True) -> None:
        """`extent` is "all", or "state" for the live blocks alone."""
        self.extent = extent
        self.has_lines = has_lines
        self.is_on = False
        self.is_own_call = False
        self.traced_entries = 0
        self.blocks_at_pause: dict[tuple[int, int, int], bool] | None = None
        self.backend: Any = getattr(torch, backend_name, None)
        if self.backend is not None and hasattr(getattr(self.backend, "memory", None), "_record_memory_history"):
            self.backend._lazy_call(lambda: self._start(torch, backend_name))

    def take(self) -> dict[str, Any]:
        """Returns a snapshot with the history since the last call, and sends that history as a part of the trace."""
        snapshot: dict[str, Any] = self.backend.memory._snapshot()
        if self.traced_entries < _MAX_TRACED_ENTRIES:
            self._send_trace(snapshot)
        self.is_on = self.has_lines or self.traced_entries < _MAX_TRACED_ENTRIES
        self._restart(self.is_on)
        return snapshot

    def end_passage(self) -> None:
        """Sends the history so far, and a mark after it."""
        if self.is_on:
            self.take()
            self._send([("end_of_passage", 0, 0, 0)])

    def pause(self) -> None:
        """Leaves what follows out of the trace. `resume` then sends only the blocks that have come and gone."""
        if self.is_on:
            self.blocks_at_pause = self._blocks_in(self.take())
            self._restart(False)

    def resume(self) -> None:
        if self.blocks_at_pause is not None:
            before, now = self.blocks_at_pause, self._blocks_in(self.backend.memory._snapshot())
            changes = [("went", *block) for block in sorted(before.keys() - now.keys())]
            changes += [("came", *block) for block in sorted(now.keys() - before.keys(), reverse=True)]
            self._send(changes + [("free_requested", *block) for block in sorted(now) if not now[block]])
            self.blocks_at_pause = None
            self._restart(True)

    def _blocks_in(self, snapshot: dict[str, Any]) -> dict[tuple[int, int, int], bool]:
        """Whether each block that is not free has a tensor. One that has none is waiting for another stream."""
        gpu = self.backend.current_device()
        segments = (segment for segment in snapshot["segments"] if segment["device"] == gpu)
        blocks = ((block, segment["stream"]) for segment in segments for block in segment["blocks"])
        taken = ((block, stream) for block, stream in blocks if block["state"] != "inactive")
        return {
            (it["address"], it["requested_size"], stream): it["state"] == "active_allocated" for it, stream in taken
        }

    def _send(self, history: list[tuple[str, int, int, int]]) -> None:
        link.send("allocations", gpu=self.backend.current_device(), history=history)

    def _restart(self, is_on: bool) -> None:
        self.is_on, self.is_own_call = False, True
        try:  # Switching the recording off drops the history in every version of PyTorch.
            self.backend.memory._record_memory_history(None)
            if is_on:
                self._switch_on()
        finally:
            self.is_own_call = False

    def _send_trace(self, snapshot: dict[str, Any]) -> None:
        # sweep has no model of the private pools of CUDA graphs.
        is_plain = not any(any(segment.get("segment_pool_id", ())) for segment in snapshot["segments"])
        for gpu, entries in enumerate(snapshot["device_traces"]):
            is_whole = len(entries) < _MAX_TRACED_ENTRIES
            if entries:
                link.send("allocations", gpu=gpu, history=_history_of(entries) if is_plain and is_whole else None)
            self.traced_entries += len(entries)

    def _start(self, torch: Any, backend_name: str) -> None:
        if is_available(self.backend):
            self._switch_on()
            wrap(torch._C, f"_{backend_name}_record_memory_history", self._ignore_the_scripts_call)

    def _switch_on(self) -> None:
        context, most_entries = (self.extent, sys.maxsize) if self.has_lines else (None, _MAX_TRACED_ENTRIES)
        self.backend.memory._record_memory_history(self.extent, context, "python", most_entries)
        self.is_on = True

    def _ignore_the_scripts_call(self, record: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The script's own calls would stop or restart the recording."""
        if self.is_own_call:
            record(*args, **kwargs)


def _history_of(entries: list[dict[str, Any]]) -> list[tuple[str, int, int, int]]:
    """A request to free a block is kept only if the block then had to wait for another stream."""
    history: list[tuple[str, int, int, int]] = []
    for entry in entries:
        action, address = entry["action"], entry.get("addr", 0)
        if action == "free_completed" and history and history[-1][:2] == ("free_requested", address):
            history.pop()
        if action in _TRACED_ACTIONS:
            history.append((action, address, entry["size"], entry["stream"]))
    return history


def is_available(backend: Any) -> bool:
    """Only PyTorch's own allocator keeps a history. The XPU has no other."""
    is_native = not hasattr(backend, "get_allocator_backend") or backend.get_allocator_backend() == "native"
    return is_native and hasattr(backend.memory, "_snapshot")


def used_gpus(backend: Any) -> list[int]:
    if backend is None or not backend.is_initialized():
        return []
    return [gpu for gpu in range(backend.device_count()) if backend.max_memory_reserved(gpu)]


def busiest_gpu(backend: Any) -> int | None:
    """The GPU with the highest peak, or None if the script has used none."""
    gpus = used_gpus(backend)
    return max(gpus, key=backend.max_memory_allocated) if gpus else None


def positions(cuda: Any) -> dict[int, int]:
    """How many allocations and releases each GPU has had, which is how far its history has come."""
    if not cuda.is_initialized():
        return {}
    counts = {gpu: cuda.memory_stats_as_nested_dict(gpu)["allocation"]["all"] for gpu in range(cuda.device_count())}
    return {gpu: count["allocated"] + count["freed"] for gpu, count in counts.items()}


def live_blocks(snapshot: dict[str, Any], gpu: int) -> Iterator[dict[str, Any]]:
    for segment in snapshot["segments"]:
        if segment["device"] == gpu:
            yield from (block for block in segment["blocks"] if block["state"] == "active_allocated")
