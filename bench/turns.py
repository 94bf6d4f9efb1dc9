"""Runs `baseline.py --wait` processes that warm up together, and then measure one at a time."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Result = dict[str, Any]


@dataclass(frozen=True)
class Job:
    mode: str
    batch: int
    command: Sequence[str]
    log: Path
    expected_bytes: int  # Only decides which jobs share the GPU.


class Process:
    def __init__(self, job: Job, environment: dict[str, str]) -> None:
        self.job = job
        self.lines: queue.SimpleQueue[Result] = queue.SimpleQueue()
        with job.log.open("w") as log:
            # In a session of its own, so that the compiler's processes can be ended with it.
            self.child = subprocess.Popen(
                job.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                bufsize=0,
                start_new_session=True,
            )
        threading.Thread(target=self.read, daemon=True).start()

    def read(self) -> None:
        assert self.child.stdout is not None
        with self.child.stdout as lines:
            for line in lines:
                if line.startswith(b'{"'):
                    self.lines.put(json.loads(line))
        last_words = self.job.log.read_text(errors="replace").strip().rpartition("\n")[2]
        self.lines.put({"error": f"ended without a result: {last_words}"})

    def answer(self, deadline: float) -> Result:
        try:
            return self.lines.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            return {"error": "timed out"}

    def measure(self, timeout: float) -> Result:
        assert self.child.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self.child.stdin.write(b"go\n")
        return self.answer(time.monotonic() + timeout)

    def end(self) -> None:
        assert self.child.stdin is not None
        if self.child.returncode is None:
            os.killpg(self.child.pid, signal.SIGKILL)
            self.child.stdin.close()
            self.child.wait()


def groups(jobs: Sequence[Job], budget_bytes: int, most: int) -> list[list[Job]]:
    """Puts each job, in order, into the first group that has room for it."""
    found: list[list[Job]] = []
    for job in jobs:
        for group in found:
            if len(group) < most and sum(other.expected_bytes for other in [*group, job]) <= budget_bytes:
                group.append(job)
                break
        else:
            found.append([job])
    return found


def run_group(group: Sequence[Job], timeout: float) -> Iterator[tuple[Job, Result]]:
    """A result for each job. One that runs out of memory beside others is run again alone."""
    threads = max(4, (os.cpu_count() or 1) // len(group))
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(threads), **os.environ}
    crowded_out: list[Job] = []
    with contextlib.ExitStack() as cleanup:
        processes = []
        for job in group:
            processes.append(Process(job, environment))
            cleanup.callback(processes[-1].end)
        deadline = time.monotonic() + timeout
        states = [process.answer(deadline) for process in processes]
        for process, state in zip(processes, states, strict=True):
            if "ready" not in state:
                process.end()
        for process, state in zip(processes, states, strict=True):
            result = process.measure(timeout) if "ready" in state else state
            process.end()
            if len(group) > 1 and "out of memory" in result.get("error", ""):
                crowded_out.append(process.job)
            else:
                yield process.job, result
    for job in crowded_out:
        yield from run_group([job], timeout)
