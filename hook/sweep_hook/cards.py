"""The history that PyTorch's allocator keeps of a card. Unlike the profiler it sees all threads and lines."""

from __future__ import annotations

from typing import Any, Iterator

from . import link, sites
from .patching import around
from .timeline import Change, Line, Moment

_SMALLEST_BLOCK = 512
_SIGNS = {"alloc": 1, "free_requested": -1}


def keep_history(torch: Any, kind: str, extent: str) -> None:
    """From when the script starts the device. `extent` is "all", or "state" for the blocks that are alive."""
    backend = getattr(torch, kind, None)
    record = getattr(getattr(backend, "memory", None), "_record_memory_history", None)

    def start() -> None:
        if record is not None and has_history(backend):
            record(extent, context=extent, stacks="python")
            around(torch._C, f"_{kind}_record_memory_history", lambda *_, **__: None)  # The script's own calls.

    if backend is not None and record is not None:
        backend._lazy_call(start)


def has_history(backend: Any) -> bool:
    return hasattr(backend.memory, "_snapshot") and getattr(backend, "get_allocator_backend", str)() in ("native", "")


def busiest(backend: Any) -> int | None:
    cards = range(backend.device_count() if backend is not None and backend.is_initialized() else 0)
    used = [card for card in cards if backend.max_memory_reserved(card)]
    return max(used, key=backend.max_memory_allocated) if used else None


def held(backend: Any, card: int) -> Iterator[tuple[sites.Site, bool, int]]:
    """Of each block that is alive: its line, whether Python made it, and its bytes."""
    segments = backend.memory._snapshot()["segments"] if has_history(backend) else []
    for block in (block for segment in segments if segment["device"] == card for block in segment["blocks"]):
        if block["state"] == "active_allocated":
            yield sites.of_trace(block.get("frames", ())), bool(block.get("frames")), block["size"]


def merge(cuda: Any, moments: list[Moment], ran_out: bool) -> list[Moment]:
    """The profiler's moments with this card's allocations alone, each with its line, and those of other threads too.

    The history has the size that was asked for. The profiler has that of the block, which is what the allocator counts.
    """
    if not has_history(cuda):
        link.give_up(f"PyTorch's {cuda.get_allocator_backend()} allocator keeps no history; choose backend:native")
    card = busiest(cuda)
    card = cuda.current_device() if card is None else card
    trace = cuda.memory._snapshot()["device_traces"][card]
    refusal = next((entry for entry in reversed(trace) if ran_out and entry["action"] == "oom"), None)
    entries = [entry for entry in trace if entry["action"] in _SIGNS or entry is refusal]
    merged: list[Moment] = []
    taken = 0
    for moment in moments:
        change = moment.what
        if isinstance(change, Change):
            if change.device != f"cuda:{card}":
                continue
            at = next((at for at in range(taken, len(entries)) if _is_same(entries[at], change)), None)
            if at is not None:
                merged.extend(Moment(_unprofiled(entry)) for entry in entries[taken:at] if entry is not refusal)
                change.asked, change.line = entries[at]["size"], _line(entries[at])
                taken = at + 1
        elif isinstance(change, MemoryError) and refusal is not None:
            change.args = (refusal["size"], _line(refusal))
        merged.append(moment)
    return merged


def _is_same(entry: dict[str, Any], change: Change) -> bool:
    size = entry["size"] * _SIGNS.get(entry["action"], 0)
    return entry.get("addr") == change.address and 0 < size / change.bytes <= 1


def _unprofiled(entry: dict[str, Any]) -> Change:
    least = -(-entry["size"] // _SMALLEST_BLOCK) * _SMALLEST_BLOCK
    return Change(entry["addr"], least * _SIGNS[entry["action"]], "cuda", None, None, entry["size"], _line(entry))


def _line(entry: dict[str, Any]) -> Line:
    return Line(sites.of_trace(entry.get("frames", ())))
