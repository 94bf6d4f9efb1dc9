"""Counts a script's training steps, and ends it after the last."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import time
import weakref
from typing import Any, Callable, Hashable

from . import link

# An optimizer is no longer waited for once another has made this many updates without it.
_PATIENCE = 30
_LONGEST_WAIT_SECONDS = 30


class Steps:
    """A step is a round in which each of the script's optimizers has made an update."""

    def __init__(self, framework: str, version: str, read: Callable[[], dict[str, Any]]) -> None:
        """`read` waits for the device and gives its memory figures."""
        self.framework, self.read = framework, read
        self.updates: dict[Hashable, int] = {}  # Of each optimizer, in this round.
        self.count = 0
        self.on_step: Callable[[int], None] = lambda count: None
        self.batches = 0
        self.started: float | None = None
        link.tell("imported", framework=framework, version=version)

    def restart(self) -> None:
        """Keeps what has happened since the last step out of the next one's time."""
        self.batches, self.started = 0, time.perf_counter()

    def expect(self, optimizer: object) -> None:
        """Rounds wait for this optimizer for as long as the script keeps it."""
        key = id(optimizer)
        self.updates[key] = 0
        weakref.finalize(optimizer, lambda: self.updates.pop(key, None))

    def updated(self, optimizer: Hashable) -> None:
        _stepped.add(self)
        self.updates[optimizer] = self.updates.get(optimizer, 0) + 1
        if self.count < link.STEPS and (all(self.updates.values()) or self.updates[optimizer] >= _PATIENCE):
            self.updates = {other: 0 for other, updates in list(self.updates.items()) if updates}
            self.report()
        if self.count == link.STEPS:
            raise SystemExit(0)  # Not os._exit: loader workers and temporary files go too.

    def report(self) -> None:
        figures = self.read()
        seconds = time.perf_counter() - self.started if self.count and self.started else None
        self.count += 1
        self.on_step(self.count)
        if not link.ON_GPU:
            figures["live_bytes"] = _heap_bytes()
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        link.tell(
            "step",
            framework=self.framework,
            seconds=seconds,
            batches=self.batches,
            ranks=int(ranks) if ranks.isdigit() else 1,
            **figures,
        )
        self.restart()


_stepped: set[Steps] = set()


@atexit.register  # Registered before anything of the script's, and so run last.
def _wait_to_be_ended() -> None:
    """An exit with 0 would send a wrapper script on to whatever it does with a finished run."""
    if not _stepped:
        return
    steps = max(_stepped, key=lambda steps: steps.count)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if steps.count == link.STEPS:
        link.tell("exiting")
        time.sleep(_LONGEST_WAIT_SECONDS)
    else:
        with contextlib.suppress(Exception):  # The device may be why it is ending.
            if steps.count == 0 and link.STEPS > 1:  # Its first round waited for an optimizer that it never uses.
                steps.report()
            link.tell("ended_early", **steps.read())


def _heap_bytes() -> int | None:
    """What malloc has handed out. Unlike resident memory, it is the same after each step unless something is kept."""
    mallinfo = _mallinfo()
    if mallinfo is None:
        return None
    counters = mallinfo().all
    mapped, in_arenas = counters[4], counters[7]
    return int(mapped + in_arenas)


@functools.lru_cache(maxsize=None)
def _mallinfo() -> Any:
    import ctypes

    function = getattr(ctypes.CDLL(None), "mallinfo2", None)  # glibc 2.33 and later.
    if function is not None:
        function.restype = type("Counters", (ctypes.Structure,), {"_fields_": [("all", ctypes.c_size_t * 10)]})
    return function
