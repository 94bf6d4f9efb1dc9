"""Requests to the listener, the part of the worker that sees each system call by which a trial could do harm.

A request is a `mkdir` of a path that cannot exist. The listener answers it in place of the kernel, and the caller waits
until it has. src/script/protection/ is the other half.
"""

from __future__ import annotations

import os

_mkdir = os.mkdir  # A script may replace `os.mkdir`.


def is_present() -> bool:
    """Whether this process runs under the listener."""
    return _ask("is-present")


def allow_next_connection() -> None:
    """Lets this thread's next `connect` reach any address. The hook must judge each request that is sent over it."""
    _ask("allow-next-connection")


def is_own_server(ip: str, port: int) -> bool:
    """Whether one of the trial's own processes listens at this address."""
    return _ask(f"is-own-server/{port}/{ip}")


def revoke_network_allowance() -> None:
    """For the rest of this trial, `--network` allows no new connection."""
    _ask("revoke-network-allowance")


def seal_kept_paths() -> None:
    """Drops all later writes to the caches and to the paths of `--keep`. Call it before a made-up value is read."""
    _ask("seal-kept-paths")


def _ask(request: str) -> bool:
    while True:
        try:
            _mkdir(f"/proc/sweep/{request}")
        except InterruptedError:
            continue
        except OSError:
            return False
        return True
