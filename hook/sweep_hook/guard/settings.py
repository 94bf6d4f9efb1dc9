"""What sweep tells the guard about the trial's protection."""

from __future__ import annotations

import os

from .. import link


def encode_path(path: str) -> str:
    """A path is bytes, which JSON cannot hold, so each byte is written as the character with its number."""
    return os.fsencode(path).decode("latin-1")


def decode_path(text: str) -> str:
    return os.fsdecode(text.encode("latin-1"))


# The paths whose changes stay: sweep's own folder, the caches, and those of `--keep`.
KEPT = [decode_path(path) for path in link.GUARD["kept"]]


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def holds_kept_path(folder: str) -> bool:
    return any(is_within(kept, folder) for kept in KEPT)
