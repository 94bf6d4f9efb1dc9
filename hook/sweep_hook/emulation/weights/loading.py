"""Maps large checkpoints instead of reading them, and notes which storages are unchanged parts of a file."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import zipfile
from typing import Any, Callable

import torch

from ...patching import on_import, wrap
from . import pages
from .callers import Purpose, purpose
from .contents import Contents, before_reading, before_writing, contents_of, set_contents, unobserved

_MIN_FILE_BYTES = 1 << 25
_ZIP_SIGNATURE = b"PK\x03\x04"

_mapped_files: set[tuple[int, int]] = set()  # The device and inode of each that `torch.load` was made to map.


def install() -> None:
    wrap(torch.serialization, "load", _load)
    torch.load = torch.serialization.load
    wrap(torch.serialization, "_open_zipfile_writer", _open_archive)
    # safetensors and `torch.load` both map a file with the first, and cut it into tensors with the second.
    from_file = torch.UntypedStorage.from_file
    torch.UntypedStorage.from_file = staticmethod(lambda *args, **kwargs: _from_file(from_file, *args, **kwargs))  # type: ignore[method-assign]
    wrap(torch.UntypedStorage, "__getitem__", _part_of)
    on_import("safetensors", _attach_to_safetensors)


def _attach_to_safetensors(module: Any) -> None:
    safe_open: Any = getattr(module, "safe_open", None)
    if not hasattr(safe_open, "get_tensors"):
        return

    class MappedFile:
        """Since 0.8, safetensors reads a tensor for the GPU into pinned memory, which PyTorch never gives back."""

        def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
            is_mapped_anyway = str(device) == "cpu" and options.get("backend") != "pread"
            if is_mapped_anyway or framework not in ("pt", "torch", "pytorch"):
                return safe_open(filename, framework, device, **options)
            return super().__new__(cls)

        def __init__(self, filename: Any, framework: str, device: Any = "cpu", **_: Any) -> None:
            self._file, self._device = safe_open(filename, framework, device), device
            self._on_host = safe_open(filename, framework)

        def __getattr__(self, name: str) -> Any:
            return getattr(self._file, name)

        def __enter__(self) -> MappedFile:
            return self

        def __exit__(self, *error: object) -> None:
            self._file.__exit__(*error)
            self._on_host.__exit__(*error)

        def get_tensor(self, name: str) -> Any:
            return self._on_host.get_tensor(name).to(self._device)

        def get_tensors(self) -> dict[str, Any]:
            return {name: self.get_tensor(name) for name in self._file.offset_keys()}

    module.safe_open = MappedFile


def _from_file(from_file: Callable[..., Any], filename: str, shared: bool = False, nbytes: int = 0) -> Any:
    """A deferred op reads a second mapping, which the script cannot change."""
    if not shared and nbytes >= _MIN_FILE_BYTES:
        with contextlib.suppress(OSError, ValueError), unobserved():  # PyTorch then raises its own error.
            storage, original = pages.map_file(filename, nbytes), pages.map_file(filename, nbytes)
            set_contents(storage, Contents(nbytes, lambda: original, is_present=True))
            return storage
    return from_file(filename, shared, nbytes)


def _part_of(get: Callable[[Any, Any], Any], storage: Any, index: Any) -> Any:
    contents = contents_of(storage)
    if contents is None or not isinstance(index, slice):  # One byte is read by an op.
        return get(storage, index)
    if not (contents.is_mapped and contents.compute is not None):
        before_reading(storage)
        before_writing(storage)
        return get(storage, index)
    part, original = get(storage, index), get(contents.compute(), index)
    set_contents(part, Contents(part.nbytes(), lambda: original, is_present=True))
    return part


def _load(load: Callable[..., Any], /, f: Any, *args: Any, **kwargs: Any) -> Any:
    path = None if kwargs.get("mmap") else _path_to_map(f)
    if path is None or purpose() is Purpose.LOADING_DATA:
        return load(f, *args, **kwargs)
    if not _mapped_files:
        wrap(builtins, "open", _open)
        io.open = builtins.open
    _mapped_files.add(_identity(path))
    return load(path, *args, **{**kwargs, "mmap": True})


def _path_to_map(file: Any) -> str | None:
    """None unless it is a large archive of `torch.save`, given by its name or open at its start."""
    with contextlib.suppress(Exception):  # `torch.load` says what is wrong with the file.
        is_name = isinstance(file, (str, os.PathLike))
        path = os.fspath(file) if is_name else f"/proc/self/fd/{file.fileno()}"
        if os.path.getsize(path) >= _MIN_FILE_BYTES and (is_name or file.tell() == 0):
            with open(path, "rb") as opened:
                if opened.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE:
                    entries = zipfile.ZipFile(opened).infolist()
                    return path if all(entry.compress_type == zipfile.ZIP_STORED for entry in entries) else None
    return None


def _identity(path: Any) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _open(open_file: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if "w" in mode:
        _before_overwriting(file)
    return open_file(file, mode, *args, **kwargs)


def _open_archive(open_archive: Callable[[Any], Any], file: Any) -> Any:
    _before_overwriting(file)
    return open_archive(file)


def _before_overwriting(file: Any) -> None:
    """The script does not know that its tensors are in the file. Removing it first leaves them their values."""
    with contextlib.suppress(OSError):
        if isinstance(file, (str, bytes, os.PathLike)) and _identity(file) in _mapped_files:
            os.unlink(os.path.realpath(file))
