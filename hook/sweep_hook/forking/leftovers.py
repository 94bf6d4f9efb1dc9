"""What the template's imports leave outside its memory: output, events and temporary files. Each fork gets them."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from typing import Any, Callable

from .. import link
from ..patching import wrap

# The listener leaves this file in the template's folder when it blocks a write, which a fork would not see.
_BLOCKED_WRITE_MARK = "blocked-write"


class Leftovers:
    def __init__(self) -> None:
        self.folder = link.TRIAL_FOLDER
        self.temporary = os.path.join(self.folder, "temporary")
        self.saved = os.path.join(self.folder, "saved")
        self.output = b""
        self.events: list[dict[str, Any]] = []
        self.is_template = True
        for folder in (self.temporary, self.saved):
            os.mkdir(folder)
        with open(os.path.join(self.folder, "output"), "ab") as output, open(os.path.join(self.folder, "events"), "ab"):
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        wrap(tempfile, "_sanitize_params", self._choose_temporary_folder)
        wrap(tempfile, "_get_default_tempdir", self._find_temporary_folder)

    def _choose_temporary_folder(self, choose: Callable[..., Any], prefix: Any, suffix: Any, dir: Any) -> Any:
        """A trial's /tmp is not the template's, but sweep's own folder is the same for both."""
        return choose(prefix, suffix, self.temporary if self.is_template and dir is None else dir)

    def _find_temporary_folder(self, find: Callable[[], str]) -> str:
        """`tempfile` tries each candidate with a file, which a template may not write."""
        if not self.is_template:
            return find()
        candidates: list[str] = tempfile._candidate_tempdir_list()  # type: ignore[attr-defined]
        writable = (folder for folder in candidates if os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK))
        return os.path.abspath(next(writable))

    def collect(self) -> None:
        """Adds what the latest import has left."""
        if os.path.exists(os.path.join(self.folder, _BLOCKED_WRITE_MARK)):
            raise PermissionError("the import tried to write")
        self.events += [json.loads(line) for line in self._take("events").splitlines()]
        self.output += self._take("output")
        for name in set(os.listdir(self.temporary)) - set(os.listdir(self.saved)):
            path = os.path.join(self.temporary, name)
            copy: Callable[[str, str], object] = shutil.copytree if os.path.isdir(path) else shutil.copy2
            copy(path, os.path.join(self.saved, name))

    def discard(self) -> None:
        """Drops what an import that failed has left."""
        self._take("events")
        self._take("output")
        with contextlib.suppress(FileNotFoundError):
            os.remove(os.path.join(self.folder, _BLOCKED_WRITE_MARK))

    def _take(self, name: str) -> bytes:
        with open(os.path.join(self.folder, name), "r+b") as file:
            content = file.read()
            file.truncate(0)
        return content

    def restore_files(self) -> None:
        """Undoes what the last trial did in the template's folder."""
        for name in ("temporary", "mlruns"):
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(os.path.join(self.folder, name))
        shutil.copytree(self.saved, self.temporary)

    def hand_to_trial(self) -> None:
        """Runs in the fork, once it has the trial's streams and protection."""
        self.is_template = False
        for event in self.events:
            link.send(**{**event, "pid": os.getpid()})
        with open(2, "wb", closefd=False) as stderr:
            stderr.write(self.output)
