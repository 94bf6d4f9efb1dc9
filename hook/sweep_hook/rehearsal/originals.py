"""Keeps a rehearsal from replacing or removing the files that were there before it, where there is no overlay.

Undo would put them back after the trial, but a job that resumed meanwhile would find a hollow checkpoint, or none.
So the Python calls with which scripts write and rotate checkpoints do nothing to such a file.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import shutil
from typing import Any, Callable

import torch

from ..patching import wrap

_own: set[str] = set()  # The paths that the rehearsal has made.
_kept: set[str] = set()  # The originals that the script takes to be gone.


def protect() -> None:
    wrap(builtins, "open", _open)
    io.open = builtins.open
    wrap(os, "open", _open_descriptor)
    wrap(torch.serialization, "_open_zipfile_writer", _open_archive)
    for name in ("remove", "unlink", "rmdir"):
        wrap(os, name, _remove)
    wrap(shutil, "rmtree", _remove)
    wrap(os, "mkdir", _make_folder)
    for name in ("rename", "replace"):
        wrap(os, name, _rename)
    for name in ("link", "symlink"):
        wrap(os, name, _link)
    wrap(shutil, "copyfile", _link)


def _absolute(path: Any) -> str | None:
    """None for a file descriptor or a stream."""
    return os.path.abspath(os.fsdecode(path)) if isinstance(path, (str, bytes, os.PathLike)) else None


def _is_original(path: Any) -> bool:
    """An empty file has nothing to lose, and `tempfile` makes those for others to fill."""
    name = _absolute(path)
    if name is None or (name.startswith("/dev/") and not name.startswith("/dev/shm/")):
        return False
    folders = [name]
    while folders[-1] != os.path.dirname(folders[-1]):
        folders.append(os.path.dirname(folders[-1]))
    if _own.isdisjoint(folders) and os.path.lexists(name):
        with contextlib.suppress(OSError):
            if os.path.isdir(name) or os.lstat(name).st_size:
                return True
    return False


def _claim(path: Any) -> None:
    _own.update(filter(None, [_absolute(path)]))


def _open(open_file: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if not set(mode).isdisjoint("wax") and not kwargs.get("opener"):
        if not _is_original(file):
            _claim(file)
        elif "w" in mode:
            file = os.devnull
    return open_file(file, mode, *args, **kwargs)


def _open_descriptor(open_descriptor: Callable[..., int], path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
    if flags & os.O_CREAT and not _is_original(path):
        _claim(path)
    return open_descriptor(path, flags, *args, **kwargs)


def _open_archive(open_archive: Callable[[Any], Any], file: Any) -> Any:
    if _is_original(file):
        return open_archive(io.BytesIO())
    _claim(file)
    return open_archive(file)


def _remove(remove: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("dir_fd") is None and _is_original(path):
        _kept.add(_absolute(path) or "")
    else:
        remove(path, *args, **kwargs)


def _make_folder(make: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    if _absolute(path) not in _kept:
        make(path, *args, **kwargs)
        _claim(path)


def _rename(rename: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
    if _is_original(src):
        _kept.add(_absolute(src) or "")
    elif not _is_original(dst):
        rename(src, dst, **kwargs)
        _claim(dst)


def _link(link: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_original(dst):
        return dst
    _claim(dst)
    return link(src, dst, *args, **kwargs)
