"""Reads how much of the host's memory this process uses, and lets sweep ask which line is taking it."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from . import link

# The fields of glibc's `struct mallinfo2`, in order. Each is a size_t.
_MALLINFO_FIELDS = (
    "arena",
    "ordblks",
    "smblks",
    "hblks",
    "hblkhd",
    "usmblks",
    "fsmblks",
    "uordblks",
    "fordblks",
    "keepcost",
)


def heap_bytes() -> int | None:
    """What malloc has handed out. Unlike resident memory, it is the same after each step unless something is kept."""
    mallinfo = _mallinfo_function()
    if mallinfo is None:
        return None
    counters = mallinfo()
    in_own_mappings, in_arenas = counters.hblkhd, counters.uordblks
    return int(in_own_mappings + in_arenas)


def resident_bytes() -> int | None:
    """Resident memory without mapped files, whose pages come and go with the system's cache."""
    kib = {}
    with open("/proc/self/status", "rb") as status:
        for line in status:
            words = line.split()
            if words[-1:] == [b"kB"]:
                kib[words[0]] = int(words[1])
    if b"RssAnon:" in kib:
        return (kib[b"RssAnon:"] + kib.get(b"RssShmem:", 0)) * 1024
    return kib[b"VmRSS:"] * 1024 if b"VmRSS:" in kib else None  # Old kernels and sandboxes give only the total.


def write_stacks_on_request() -> None:
    """src/script/host_limit.rs sends the signal. `faulthandler` answers even while compiled code is running."""
    import faulthandler
    import signal

    if not link.IN_TEMPLATE:
        with contextlib.suppress(OSError):  # The trial is over, or the command now runs as another user.
            file = os.open(os.path.join(link.TRIAL_FOLDER, "stacks"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            faulthandler.register(signal.SIGRTMAX - 1, file)


@functools.lru_cache(maxsize=None)
def _mallinfo_function() -> Any:
    """`mallinfo2`, or None before glibc 2.33."""
    import ctypes  # It is imported late because every Python process of a trial loads the hook.

    class Counters(ctypes.Structure):
        _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO_FIELDS)

    function = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if function is not None:
        function.restype = Counters
    return function
