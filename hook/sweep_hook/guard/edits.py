"""Without the overlay, opens the edited copy of a file that `--edit` names whenever the script opens that file.

Under the overlay the kernel does this. src/script/protection/edits.rs makes the copies.
"""

from __future__ import annotations

import builtins
import io
import os
from typing import Any, Callable

from .. import link
from . import settings
from .replacing import Replacement, wrap_os_function


def redirect() -> None:
    replacement = Replacement(io.open, _open, module="io")
    for module in (builtins, io):
        setattr(module, "open", replacement)  # noqa: B010 (mypy rejects the assignment)
    wrap_os_function("open", _os_open)


def _open(original: Callable[..., Any], file: Any, *args: Any, **kwargs: Any) -> Any:
    copy = _copy_of(file)
    if copy is not None:
        # With an opener the stream keeps the original's name, from which a config's includes are often found.
        kwargs["opener"] = lambda _, flags: os.open(copy, flags)
    return original(file, *args, **kwargs)


def _os_open(original: Callable[..., int], path: Any, *args: Any, **kwargs: Any) -> int:
    return original(_copy_of(path, kwargs.get("dir_fd")) or path, *args, **kwargs)


def _copy_of(path: Any, folder_descriptor: int | None = None) -> str | None:
    real_path = _real_path(path, folder_descriptor)
    encoded_copy = link.GUARD["edited"].get(settings.encode_path(real_path or ""))
    if encoded_copy is None:
        return None
    if link.IN_TEMPLATE:
        os._exit(1)  # Each trial has other values in the file, so each must make the import that reads it.
    if link.GUARD["overlay"]:
        return None
    link.send("opened_copy", path=encoded_copy)
    return settings.decode_path(encoded_copy)


def _real_path(path: Any, folder_descriptor: int | None) -> str | None:
    """None for what is no path, such as a descriptor."""
    try:
        folder = "" if folder_descriptor is None else f"/proc/self/fd/{folder_descriptor}"
        return os.path.realpath(os.path.join(folder, os.fsdecode(path)))
    except (TypeError, ValueError, OSError):  # The operation itself will raise the right error.
        return None
