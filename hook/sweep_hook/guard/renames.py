"""Carries out by copying the renames that an overlay rejects.

It cannot rename a folder that existed before the trial, or rename anything from one overlay into another.
"""

from __future__ import annotations

import errno
import os
from typing import Any, Callable

from . import settings
from .replacing import wrap_os_function


def copy_across_overlays() -> None:
    wrap_os_function("rename", _rename)
    wrap_os_function("replace", _rename)


def _rename(rename: Callable[..., None], src: Any, dst: Any, **folders: Any) -> None:
    try:
        return rename(src, dst, **folders)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EBUSY):
            raise
        source = _absolute(src, folders.get("src_dir_fd"))
        target = _absolute(dst, folders.get("dst_dir_fd"))
        # A kept file is a mount point, which can be written but not replaced.
        is_onto_kept_file = target in settings.KEPT and os.path.isfile(target) and os.path.isfile(source)
        # The copy would be discarded with the overlay, but a kept path would really be removed.
        if settings.holds_kept_path(source) or (error.errno == errno.EBUSY and not is_onto_kept_file):
            raise

    import shutil

    if is_onto_kept_file:
        shutil.copyfile(source, target)
        os.remove(source)
    else:
        _move_by_copying(rename, source, target)


def _move_by_copying(rename: Callable[..., None], source: str, target: str) -> None:
    """The copy gets its name by a real rename, which also fails wherever the script's own would have failed."""
    import shutil
    import tempfile

    is_folder = os.path.isdir(source) and not os.path.islink(source)
    with tempfile.TemporaryDirectory(prefix=".sweep-", dir=os.path.dirname(target)) as staging:
        copy = os.path.join(staging, "copy")
        if is_folder:
            shutil.copytree(source, copy, symlinks=True)
        else:
            shutil.copy2(source, copy, follow_symlinks=False)
        rename(copy, target)
    if is_folder:
        shutil.rmtree(source)
    else:
        os.remove(source)


def _absolute(path: Any, folder_descriptor: int | None) -> str:
    name = os.fsdecode(path).rstrip("/")
    if folder_descriptor is not None:
        name = os.path.join(f"/proc/self/fd/{folder_descriptor}", name)
    parent, last = os.path.split(name)
    return os.path.join(os.path.realpath(parent), last)
