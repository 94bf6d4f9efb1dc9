"""Replays each chunk of a profile's timeline on the device, or each of the GPUs, that the script uses."""

from __future__ import annotations

import re
from typing import Any

from .. import link
from . import cuda_history, cuda_timeline
from .replay import Replay
from .timeline import Entry, MemoryChange, ModuleMark, OutOfMemory, PhaseEvent, RolesMark


class DeviceReplays:
    def __init__(self, torch: Any) -> None:
        self.cuda = torch.cuda
        self.recording = cuda_history.Recording(torch, "cuda", "all") if link.ON_GPU else None
        # In a trial on a GPU this one gets no allocations. It follows the phases for a GPU that is first used later.
        self.cpu = Replay()
        self.gpus: dict[int, Replay] = {}
        self.history_positions: dict[int, int] = {}  # At the end of the last chunk.
        self.error: str | None = None  # It is set before the last chunk if an out-of-memory error ends the run.

    def consume(self, timeline: list[Entry]) -> None:
        gpu_timelines = self._gpu_timelines(timeline)
        for gpu, gpu_timeline in gpu_timelines.items():
            if gpu not in self.gpus:
                self.gpus[gpu] = self._start_gpu_replay()
            self._apply(self.gpus[gpu], gpu_timeline)
        self._apply(self.cpu, [entry for entry in timeline if _belongs_on_the_cpu(entry)])

    def add_final_roles(self, roles: RolesMark) -> None:
        for replay in (self.cpu, *self.gpus.values()):
            replay.apply(Entry(roles))

    def busiest(self) -> Replay:
        return max(self.gpus.values(), key=lambda replay: replay.ledger.peak.bytes, default=self.cpu)

    def _gpu_timelines(self, timeline: list[Entry]) -> dict[int, list[Entry]]:
        if self.recording is None or not self.cuda.is_initialized():
            return {}
        if not cuda_history.is_available(self.cuda):
            backend = self.cuda.get_allocator_backend()
            link.give_up(f"PyTorch's {backend} allocator keeps no history; choose backend:native")
        gpus = set(self.gpus).union(cuda_history.used_gpus(self.cuda))
        ran_out = self.error is not None
        if ran_out and not gpus:  # Its very first allocation ran out of memory.
            gpus = {self.cuda.current_device()}
        positions = cuda_history.positions(self.cuda)
        if positions == self.history_positions and not ran_out:  # A snapshot is slow, and this one would be empty.
            return {gpu: [entry for entry in timeline if not isinstance(entry.record, MemoryChange)] for gpu in gpus}
        self.history_positions = positions
        snapshot = self.recording.take()
        return {gpu: cuda_timeline.merge(timeline, snapshot, gpu, positions[gpu], ran_out) for gpu in gpus}

    def _start_gpu_replay(self) -> Replay:
        replay = Replay()
        for event in self.cpu.ledger.phase_events():
            replay.apply(Entry(event))
        replay.apply(Entry(ModuleMark(self.cpu.module)))
        return replay

    def _apply(self, replay: Replay, timeline: list[Entry]) -> None:
        end, out_of_memory = len(timeline), None
        if self.error is not None:
            end, out_of_memory = _find_out_of_memory(timeline, self.error)
        for entry in timeline[:end]:
            replay.apply(entry)
        if out_of_memory is not None:
            replay.run_out(out_of_memory, timeline[end] if end < len(timeline) else Entry(out_of_memory))
        for entry in timeline[end:]:
            replay.apply(entry)


def _belongs_on_the_cpu(entry: Entry) -> bool:
    record = entry.record
    if link.ON_GPU:
        return isinstance(record, (PhaseEvent, ModuleMark))
    return not isinstance(record, MemoryChange) or (record.device == "cpu" and not record.is_mapped())


def _find_out_of_memory(timeline: list[Entry], error: str) -> tuple[int, OutOfMemory]:
    """The failed allocation that raised this error, and its index, which is the timeline's end if none is found."""
    for index in reversed(range(len(timeline))):
        record = timeline[index].record
        if isinstance(record, OutOfMemory):
            request = re.search(r"tried to allocate (\d+) bytes", error)  # Only the CPU's error gives it exactly.
            return index, OutOfMemory(int(request[1])) if request else record
        if isinstance(record, MemoryChange) and record.bytes > 0:  # The script recovered from any earlier one.
            break
    return len(timeline), OutOfMemory()
