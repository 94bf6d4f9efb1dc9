"""Takes memory of the emulated GPU for what a real job holds outside this rank's allocator."""

from __future__ import annotations

from typing import Any

from ... import link, steps
from .. import library

_has_grown_in_rehearsal = False


class SetAside:
    """An amount of memory that can change. The event of each of a trial's first steps includes it."""

    def __init__(self) -> None:
        self._bytes = 0
        self._address: int | None = None

    def resize(self, size: int) -> None:
        global _has_grown_in_rehearsal
        if size == self._bytes:
            return
        _has_grown_in_rehearsal |= size > self._bytes and steps.taken() >= link.STEPS
        if self._address is not None:
            library.give_back_memory(self._address)
        self._bytes, self._address = size, library.take_memory(size) if size else None


def report_growth(*_: Any) -> None:
    """Runs before each update. What is set aside only after the run's last step takes nothing from its batch."""
    global _has_grown_in_rehearsal
    if _has_grown_in_rehearsal:
        _has_grown_in_rehearsal = False
        link.send("outside", bytes=(link.EMULATION or {})["context_bytes"] + library.taken_bytes())
