"""The link to sweep: the settings that it gives, and the events that it reads. src/script/hook.rs is the other end."""

from __future__ import annotations

import json
import os
from typing import NoReturn

_settings = json.loads(os.environ["SWEEP_HOOK"])
STEPS: int = _settings["steps"]
ON_GPU: bool = _settings["on_gpu"]
CAP_BYTES: int | None = _settings["cap_bytes"]
HOST_CAP_BYTES: int | None = _settings["host_cap_bytes"]
STUDY: str | None = _settings["study"]  # "profile" or "leak".
USER_FOLDER: str = _settings["user_folder"]  # Where the command was typed.
TRIAL_FOLDER: str = _settings["trial_folder"]  # Removed after this trial.
SWEEP_FOLDER: str = _settings["sweep_folder"]  # Removed after the last.

try:
    START_FOLDER = os.getcwd()  # Where this process began.
except OSError:
    START_FOLDER = USER_FOLDER

raw_open = os.open  # As it was before writes were held back.


def tell(event: str, **fields: object) -> None:
    """Appends one line in one write, so that the lines of several ranks do not mix."""
    line = json.dumps({"pid": os.getpid(), "event": event, **fields}) + "\n"
    try:
        descriptor = raw_open(os.path.join(TRIAL_FOLDER, "events"), os.O_WRONLY | os.O_APPEND)
    except OSError:  # The trial is over, or the command has changed its user.
        return
    try:
        os.write(descriptor, line.encode())
    finally:
        os.close(descriptor)


def give_up(reason: str) -> NoReturn:
    """Ends a trial that cannot give what was asked of it."""
    tell("gave_up", reason=reason)
    raise SystemExit(1)
