"""Writes out a finished replay as the events and readings of `History` in the engine's history.rs."""

from __future__ import annotations

import itertools
from typing import Any, Iterator

from . import phases, sites
from .ledger import Block, Release, Span
from .module_names import ModuleNames
from .replay import Replay
from .sites import NO_SITE, Line, Site

_SHORT_DTYPE_PREFIXES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i"}
_MATRIX_PRODUCTS = {
    f"aten::{name}" for name in ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "einsum")
}
_WORKSPACE_SIZE_UNIT = 128 << 10  # The size of a cuBLAS workspace is a multiple of this.
_PHASES_IN_A_STEP = 3


class History:
    def __init__(self, replay: Replay, names: ModuleNames) -> None:
        self.replay = replay
        self.ledger = replay.ledger
        self.names = names
        self.spans = [event for event in self.ledger.events if isinstance(event, Span)]
        phases.name_spans(self.spans)

    def events(self) -> Iterator[dict[str, Any]]:
        """Each is `{"event": ..., "library_line": ...}`. They are made one by one, since there can be many."""
        phase_number = None
        for event in self.ledger.events:
            if isinstance(event, Block):
                yield _event("made", self._block(event), event.site)
            elif isinstance(event, Release):
                yield _event("freed", {"id": event.block.id, "site": _line(event.site.user)}, event.site)
            elif event.phase_number != phase_number:
                phase_number = event.phase_number
                yield _event("began", {"phase": event.phase, "step": event.step}, NO_SITE)
        if self.replay.has_run_out:
            block = self.replay.failed_block
            asked = None if block is None else self._block(block)
            fields = {"asked": asked, "held_bytes": self.ledger.allocated_bytes}
            yield _event("out_of_memory", fields, NO_SITE if block is None else block.site)

    def readings(self) -> list[dict[str, Any]]:
        """The allocator's totals in each phase."""
        readings: list[dict[str, Any]] = []
        for _, group in itertools.groupby(self.spans, key=lambda span: span.phase_number):
            spans = list(group)
            readings.append(
                {
                    "peak_bytes": max(span.peak_bytes for span in spans),
                    "held_bytes": spans[-1].held_bytes,
                    "reserved_bytes": max(span.reserved_bytes or 0 for span in spans) or None,
                }
            )
        if self.replay.has_run_out:
            readings[-1]["held_bytes"] = None  # The phase did not end.
        return readings

    def _block(self, block: Block) -> dict[str, Any]:
        if self._is_workspace(block):
            kind, module = "scratch", None
        elif block.parameter is not None:
            kind, module = _kind(block), self.names.of_parameter(block.parameter)
        else:
            kind, module = _kind(block), self.names.of_module(block.module)
        tensor = block.tensor
        return {
            "id": block.id,
            "bytes": block.bytes,
            "kind": kind,
            "module": module,
            "site": _line(block.site.user),
            "shape": None if tensor is None else tensor.shape,
            "dtype": None if tensor is None else _short_dtype(tensor.dtype),
        }

    def _is_workspace(self, block: Block) -> bool:
        """cuBLAS's workspaces are allocated in a thread's first matrix product, and are never tensors or freed."""
        is_on_gpu = bool(self.ledger.reserved_bytes)
        if not is_on_gpu or block is self.replay.failed_block or block.freed_at is not None:
            return False
        if block.tensor is not None or block.op is None or block.op.name not in _MATRIX_PRODUCTS:
            return False
        # An op's first block is its result, unless it has lasted for longer than a step.
        has_outlived_a_step = self.spans[-1].phase_number - block.span.phase_number > _PHASES_IN_A_STEP
        may_be_the_result = block.is_first_of_its_op and not has_outlived_a_step
        return block.requested_bytes % _WORKSPACE_SIZE_UNIT == 0 and not may_be_the_result


def _kind(block: Block) -> str:
    span, last_span = block.span, block.freed_in
    lived_in_one_phase = last_span is not None and last_span.phase_number == span.phase_number
    if span.phase == "optimizer" and lived_in_one_phase and not block.has_role:
        return "scratch"
    if block.kind is not None:
        return block.kind
    return "activation" if span.phase in ("forward", "validation") else "other"


def _event(name: str, fields: dict[str, Any], site: Site) -> dict[str, Any]:
    return {"event": {name: fields}, "library_line": site.library and sites.as_text(site.library)}


def _line(line: Line | None) -> dict[str, Any] | None:
    return None if line is None else {"file": line[0], "line": line[1]}


def _short_dtype(dtype: str) -> str:
    """Turns "torch.float32" into "f32"."""
    name = dtype[len("torch.") :]
    for prefix, short_prefix in _SHORT_DTYPE_PREFIXES.items():
        if name.startswith(prefix):
            return short_prefix + name[len(prefix) :]
    return name
