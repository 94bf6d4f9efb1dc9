"""Ends a process that has the trial's environment but not its protection, as one that `srun` has had a daemon start."""

from __future__ import annotations

import os

from .. import link
from . import listener, settings


def exit_unless_protected() -> None:
    marker = link.GUARD["overlay_marker"]
    if link.GUARD["listener"]:
        is_protected = listener.is_present()
    else:
        is_protected = marker is None or os.path.exists(settings.decode_path(marker))
    if is_protected:
        return
    reason = f"the script was started where sweep cannot protect your files; {link.GUARD['launcher_advice']}"
    link.end_trial("refused", reason=reason)
