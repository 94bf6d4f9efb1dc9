"""Gives the pages of a storage back to the kernel, and maps files."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

import torch

# The kernel counts a private mapping as if all of it were written, unless it has this flag. It refuses a mapping that
# is larger than the machine's memory, and a fork of a process that has one.
_UNRESERVED = mmap.MAP_PRIVATE | 0x4000
_MAP_FIXED = 0x10
_READ_AND_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
# From this size on, glibc gives each allocation a mapping of its own.
_OWN_MAPPING_BYTES = 1 << 25

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)


def is_private(storage: Any) -> bool:
    """Whether PyTorch allocated it, and neither NumPy nor another process can see it."""
    return bool(storage.resizable() and not storage.is_shared())


def discard(storage: Any) -> None:
    """For a private storage. Its whole pages then read as zeros, and take no memory until they are written."""
    start, size = _whole_pages(storage.data_ptr(), storage.nbytes())
    if size >= _OWN_MAPPING_BYTES:
        _libc.mmap(start, size, _READ_AND_WRITE, _UNRESERVED | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0)
    elif size:
        _libc.madvise(start, size, mmap.MADV_DONTNEED)


def clear(storage: Any) -> None:
    """Sets all of a private storage to zero, and writes only to the pages that it shares with its neighbours."""
    discard(storage)
    address, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    edge = min(mmap.PAGESIZE, storage.nbytes())
    ctypes.memset(address, 0, edge)
    ctypes.memset(end - edge, 0, edge)


def is_untouched(storage: Any) -> bool:
    """Whether none of its whole pages is in memory."""
    start, size = _whole_pages(storage.data_ptr(), storage.nbytes())
    states = ctypes.create_string_buffer(size // mmap.PAGESIZE)
    return _libc.mincore(start, size, states) == 0 and states.raw.count(0) == len(states)


def map_file(path: str, size: int) -> Any:
    """A storage with the file's bytes. Writes to it do not reach the file."""
    with open(path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), size, _UNRESERVED, _READ_AND_WRITE)
    return torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()


def unload(storage: Any) -> None:
    """For a part of a mapped file that was never written to. Its pages are read from the file again when needed."""
    start, size = _whole_pages(storage.data_ptr(), storage.nbytes())
    if size:
        _libc.madvise(start, size, mmap.MADV_DONTNEED)


def _whole_pages(address: int, size: int) -> tuple[int, int]:
    start = address + -address % mmap.PAGESIZE
    return start, max(address + size - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
