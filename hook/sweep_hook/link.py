"""The link to sweep: the settings that it gives the hook, and the events that the hook sends back.

`hook.rs` in src/script/ writes the settings, and `events.rs` there reads the events.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from typing import Any, Callable, NoReturn

# How long a process waits to be killed if it cannot tell whether the worker still watches the trial.
_BLIND_WAIT_SECONDS = 30

_settings = json.loads(os.environ["SWEEP_HOOK"])
ON_GPU: bool = _settings["on_gpu"]
HOST_CAP_BYTES: int | None = _settings["host_cap_bytes"]  # The cap on resident memory, in a trial on the CPU.
INSPECTION: str | None = _settings["inspection"]  # "profile" or "leak", or None for `sweep exec`.
USER_FOLDER: str = _settings["user_folder"]  # Where the command was typed.
SWEEP_FOLDER: str = _settings["sweep_folder"]  # It is removed after the last trial.

# These change when a template is forked for a trial, so read them as `link.NAME` each time that they are needed.
STEPS: int  # How many training steps the trial runs.
REHEARSAL: dict[str, Any] | None  # How the run is rehearsed after those. `Rehearsal` in `rehearsal.rs` has its fields.
SKIPS_EVALUATIONS: bool  # Whether a trial with no rehearsal skips an evaluation's repeated calls in its first steps.
CHANGES: dict[str, Any] | None  # Only a trial that may serve advice has it. `Changes` in `changes.rs` has its fields.
KEEPS_GRADIENTS: bool  # The user will accumulate gradients, which the script does not yet do.
CAP_BYTES: int | None  # The cap on the GPU's allocator.
EMULATION: dict[str, Any] | None  # The GPU, if it is an emulated one.
FREE_BYTES_BY_GPU: dict[str, int]  # Just before the command started, by the real GPUs' names in CUDA_VISIBLE_DEVICES.
BATCH: int | None  # None if the script keeps its own.
TRIAL_FOLDER: str  # It is removed after this trial.
GUARD: dict[str, Any]  # `Guard` in `hook.rs` has its fields.
IN_TEMPLATE: bool  # This process is a template, or a program that one has started.

on_new_trial: list[Callable[[], None]] = []  # Each is called when a fork of a template has got its trial's settings.


def read_trial_settings() -> None:
    global REHEARSAL, SKIPS_EVALUATIONS, CHANGES, KEEPS_GRADIENTS
    global STEPS, CAP_BYTES, EMULATION, FREE_BYTES_BY_GPU, BATCH, TRIAL_FOLDER, GUARD, IN_TEMPLATE
    settings = json.loads(os.environ["SWEEP_HOOK"])
    STEPS = settings["steps"]
    REHEARSAL = settings["rehearsal"]
    SKIPS_EVALUATIONS = settings["skips_evaluations"]
    CHANGES = settings["changes"]
    KEEPS_GRADIENTS = settings["keeps_gradients"]
    CAP_BYTES = settings["cap_bytes"]
    EMULATION = settings["emulation"]
    FREE_BYTES_BY_GPU = settings["free_bytes_by_gpu"]
    BATCH = settings["batch"]
    TRIAL_FOLDER = settings["trial_folder"]
    GUARD = settings["guard"]
    IN_TEMPLATE = settings["in_template"]
    for listener in on_new_trial:
        listener()


read_trial_settings()

try:
    START_FOLDER = os.getcwd()  # The working directory with which this process started.
except OSError:
    START_FOLDER = USER_FOLDER


def take_forking_settings() -> dict[str, Any] | None:
    """They name a socket that only this process has, so the programs that it starts must not see them."""
    forking: dict[str, Any] | None = _settings["forking"]
    if forking is not None:
        os.environ["SWEEP_HOOK"] = json.dumps({**_settings, "forking": None})
    return forking


def send(event: str, **fields: object) -> None:
    """Appends one line of JSON to the trial's events. It is one write, so the lines of several ranks do not mix."""
    line = json.dumps({"pid": os.getpid(), "event": event, **fields}, ensure_ascii=False) + "\n"
    try:
        descriptor = os.open(os.path.join(TRIAL_FOLDER, "events"), os.O_WRONLY | os.O_APPEND)
    except OSError:  # The trial is over, or the command now runs as another user.
        return
    try:
        os.write(descriptor, line.encode(errors="replace"))  # A file's name may hold bytes that are not UTF-8.
    finally:
        os.close(descriptor)


def give_up(reason: str) -> NoReturn:
    """Ends a trial that cannot give what was asked of it. The user is shown `reason` as the error."""
    end_trial("gave_up", reason=reason)


def end_trial(event: str, **fields: object) -> NoReturn:
    """Sends this process's last event, and waits for the worker to kill every process of the trial.

    Raising or exiting would run the script's `finally` blocks, its atexit functions or a wrapper's next line, and those
    may publish a run that never happened. The worker may kill as soon as it reads the event, so all else comes first.
    """
    try:
        _disable_signal_handlers()
        _flush_streams()
        send(event, **fields)
        _wait_while_trial_is_watched()
    finally:
        os._exit(1)


def _disable_signal_handlers() -> None:
    """SIGTERM still ends the process, without a handler, because a launcher sends it when another rank has crashed."""
    import signal  # The modules for ending are imported late because every Python process of a trial loads the hook.

    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTERM})
    with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):  # The script may have closed or replaced the stream.
            if stream is not None:
                stream.flush()


def _wait_while_trial_is_watched() -> None:
    """The worker holds a lock on the events until it has killed the trial, so this returns if the worker has died.

    Nothing locks the events of a template. A template therefore exits at once, and leaves its import to the trials.
    """
    import fcntl

    try:
        fcntl.flock(os.open(os.path.join(TRIAL_FOLDER, "events"), os.O_RDONLY), fcntl.LOCK_SH)
    except OSError:  # The file system has no locks, or the command now runs as another user.
        time.sleep(0 if IN_TEMPLATE else _BLIND_WAIT_SECONDS)
