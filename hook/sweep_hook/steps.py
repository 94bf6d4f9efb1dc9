"""Counts a script's training steps, and ends the script after the last."""

from __future__ import annotations

import atexit
import contextlib
import time
import weakref
from typing import Any, Callable, Hashable

from . import host_memory, link, ranks

# A step no longer waits for an optimizer once another has made this many updates without it.
_MAX_UPDATES_IN_A_STEP = 30


class StepCounter:
    """A step ends when each of the script's optimizers has made an update since the last step."""

    def __init__(self, framework: str, version: str, read_memory: Callable[[], dict[str, Any]]) -> None:
        """`read_memory` waits for the device and returns its memory figures."""
        self.framework = framework
        self.read_memory = read_memory
        self.on_step: Callable[[int], None] = lambda count: None
        self.more_fields: list[Callable[[], dict[str, Any]]] = []  # Each gives something to add to a step's event.
        self.idle_optimizers: dict[Hashable, bool] = {}  # Whether each optimizer has yet to make its first update.
        self.count = 0  # The steps that have ended.
        self.updates: dict[Hashable, int] = {}  # How many updates each optimizer has made in this step.
        self.updates_in_last_step = 1  # The fewest that an optimizer made in it.
        self.backward_passes = 0  # How many this step has had.
        self.start_time: float | None = None  # When this step began.
        link.send("imported", framework=framework, version=version)

    def restart_step(self) -> None:
        """Leaves what has happened since the last step out of the next one's time and backward passes."""
        self.backward_passes = 0
        self.start_time = time.perf_counter()

    def add_optimizer(self, optimizer: object) -> None:
        """Makes steps wait for this optimizer for as long as the script keeps it. Its key is its `id`."""
        key = id(optimizer)
        self.updates[key] = 0
        self.idle_optimizers[key] = True
        finalizer = weakref.finalize(optimizer, self._forget_optimizer, key)
        finalizer.atexit = False  # type: ignore[misc]  # The stubs take this property for a missing slot.

    def _forget_optimizer(self, key: Hashable) -> None:
        self.updates.pop(key, None)
        self.idle_optimizers.pop(key, None)

    def count_update(self, key: Hashable) -> None:
        """Counts an update by the optimizer with this key. It does not return from the trial's last step."""
        _counters_with_updates.add(self)
        self.idle_optimizers[key] = False
        self.updates[key] = self.updates.get(key, 0) + 1
        all_have_updated = all(self.updates.values())
        has_waited_enough = self.updates[key] >= _MAX_UPDATES_IN_A_STEP
        if all_have_updated or has_waited_enough:
            self.updates_in_last_step = min(filter(None, list(self.updates.values())))
            # The next step waits only for the optimizers that took part in this one.
            self.updates = {other: 0 for other, updates in list(self.updates.items()) if updates}
            self.end_step()

    def end_step(self) -> None:
        if self.count >= link.STEPS:  # Only a rehearsal gets here, and it reports by itself.
            self.count += 1
            self.on_step(self.count)
            return
        memory = self.read_memory()
        # The first step has no time, since it includes the script's set-up.
        seconds = time.perf_counter() - self.start_time if self.count and self.start_time else None
        self.count += 1
        self.on_step(self.count)
        if not link.ON_GPU and "live_bytes" not in memory:
            memory["live_bytes"] = host_memory.heap_bytes()
        is_rehearsed = link.REHEARSAL is not None and "reserved_bytes" in memory  # Only PyTorch on a GPU has that.
        if link.REHEARSAL is not None and not is_rehearsed and self.count == link.STEPS:
            link.send("rehearsal_over")
        send = link.end_trial if self.count == link.STEPS and not is_rehearsed else link.send
        send(
            "step",
            framework=self.framework,
            seconds=seconds,
            backward_passes=self.backward_passes,
            ranks=ranks.local_processes(),
            idle_optimizers=sum(list(self.idle_optimizers.values())),
            **memory,
            **{name: value for fields in self.more_fields for name, value in fields().items()},
        )
        self.restart_step()


_counters_with_updates: set[StepCounter] = set()  # There is at most one for each framework.


def taken() -> int:
    """How many steps have ended."""
    return max((counter.count for counter in _counters_with_updates), default=0)


def restart_step() -> None:
    """Leaves what has happened since the last step out of the next one's time."""
    for counter in _counters_with_updates:
        counter.restart_step()


@atexit.register  # It is registered before any function of the script's, and so it runs last.
def _report_early_exit() -> None:
    """Reports the peaks of a script that has ended by itself before the trial's last step."""
    if not _counters_with_updates:
        return
    counter = max(_counters_with_updates, key=lambda counter: counter.count)
    with contextlib.suppress(Exception):  # The script may be ending because the device has failed.
        if counter.count == 0 and link.STEPS > 1:  # Its first step waited for an optimizer that it never uses.
            counter.end_step()
        if counter.count < link.STEPS:
            link.send("ended_early", **counter.read_memory())
