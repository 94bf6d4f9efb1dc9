"""Merges the CUDA allocator's history into the profiler's timeline, since neither is complete alone.

The history has every allocation and release, with its line and the size that was requested. The profiler has the op
and the size of the block, which is what the allocator counts. But it misses other threads, and in some versions of
PyTorch whatever is freed outside an op.
"""

from __future__ import annotations

from typing import Any, Dict

from . import cuda_history, sites
from .timeline import Entry, LineMark, MemoryChange, OutOfMemory, PhaseEvent

_BLOCK_SIZE_UNIT = 512  # The allocator rounds every request up to a multiple of this.
_MAX_PADDING = 1 << 20  # It does not split a remainder of up to this size off a large block.
_SIGN_OF_ACTION = {"alloc": 1, "free_requested": -1}

Action = Dict[str, Any]  # One item of the allocator's history.


def merge(timeline: list[Entry], snapshot: dict[str, Any], gpu: int, end_position: int, ran_out: bool) -> list[Entry]:
    """Returns the timeline with all memory changes of one GPU and no others, each with its line.

    The allocator's `snapshot` was taken at the timeline's end, when the GPU's history had reached `end_position`.
    """
    history = _History(snapshot["device_traces"][gpu], end_position)
    failures = [entry.record for entry in timeline if isinstance(entry.record, OutOfMemory)]
    final_failure = failures[-1] if ran_out and failures else None

    merged: list[Entry] = []
    for entry in timeline:
        record = entry.record
        if isinstance(record, MemoryChange):
            if record.device != f"cuda:{gpu}":
                continue
            merged += history.take_through_change(record)
        elif isinstance(record, PhaseEvent):
            merged += history.take_up_to(record.history_positions.get(gpu, 0))
        elif final_failure is not None and record is final_failure:
            merged += history.take_up_to_out_of_memory(final_failure)
        merged.append(entry)
    merged += history.take_up_to(end_position)
    _correct_sizes(merged, {block["address"]: block["size"] for block in cuda_history.live_blocks(snapshot, gpu)})
    return merged


class _History:
    """One GPU's history, read from start to end. Each `take` method returns the changes that the profiler missed."""

    def __init__(self, trace: list[Action], end_position: int) -> None:
        self.changes: list[Action] = []
        self.last_failure: Action | None = None
        self.changes_before_failure = 0
        for action in trace:
            if action["action"] in _SIGN_OF_ACTION:
                self.changes.append(action)
            elif action["action"] == "oom":
                self.last_failure = action
                self.changes_before_failure = len(self.changes)
        self.start_position = end_position - len(self.changes)
        self.taken = 0

    def take_through_change(self, change: MemoryChange) -> list[Entry]:
        """Finds the profiler's change in the history, and gives it its line and its requested size."""
        for index in range(self.taken, len(self.changes)):
            action = self.changes[index]
            if _is_same_change(action, change):
                change.requested_bytes, change.line = action["size"], _line_of(action)
                missed = self._take_until(index)
                self.taken += 1
                return missed
        return []

    def take_up_to(self, position: int) -> list[Entry]:
        return self._take_until(position - self.start_position)

    def take_up_to_out_of_memory(self, failure: OutOfMemory) -> list[Entry]:
        """Also gives the failed allocation its line and its size."""
        if self.last_failure is None:
            return []
        failure.requested_bytes, failure.line = self.last_failure["size"], _line_of(self.last_failure)
        return self._take_until(self.changes_before_failure)

    def _take_until(self, index: int) -> list[Entry]:
        start, self.taken = self.taken, max(self.taken, index)
        return [Entry(_unprofiled_change(action)) for action in self.changes[start : self.taken]]


def _correct_sizes(timeline: list[Entry], final_sizes: dict[int, int]) -> None:
    """Gives an allocation that the profiler missed the size of its block, where that came to be known later.

    The size is known if the profiler saw the block's release, or if the block is still alive and so in `final_sizes`.
    """
    sizes = dict(final_sizes)  # By address, of the blocks that are alive at the point that the loop has reached.
    for entry in reversed(timeline):
        change = entry.record
        if not isinstance(change, MemoryChange):
            continue
        size = sizes.pop(change.address, 0)
        is_profiled = change.total_allocated is not None
        if is_profiled and change.bytes < 0:
            sizes[change.address] = -change.bytes
        elif not is_profiled and 0 < change.bytes <= size <= change.bytes + _MAX_PADDING:
            change.bytes = size


def _is_same_change(action: Action, change: MemoryChange) -> bool:
    is_same_direction = (_SIGN_OF_ACTION[action["action"]] > 0) == (change.bytes > 0)
    return action.get("addr") == change.address and is_same_direction and 0 < action["size"] <= abs(change.bytes)


def _unprofiled_change(action: Action) -> MemoryChange:
    """Its size is that of the smallest block that could have served the request."""
    units = (action["size"] + _BLOCK_SIZE_UNIT - 1) // _BLOCK_SIZE_UNIT
    signed_bytes = units * _BLOCK_SIZE_UNIT * _SIGN_OF_ACTION[action["action"]]
    return MemoryChange(action["addr"], signed_bytes, "cuda", None, None, action["size"], _line_of(action))


def _line_of(action: Action) -> LineMark:
    return LineMark(sites.of_recorded_stack(action.get("frames", ())))
