"""Asks the listener to let those of Python's sockets connect over which nothing can be sent without being judged."""

from __future__ import annotations

import contextlib
import errno
from contextvars import ContextVar
from typing import Any, Callable, Iterator

from ...patching import wrap
from .. import listener

# An asynchronous client connects in tasks of its own, which inherit a context variable but share their thread.
_is_judged = ContextVar("is_judged", default=False)


@contextlib.contextmanager
def judged() -> Iterator[None]:
    """Lets sockets connect to any host within the block. The caller must judge each request that is sent over them."""
    token = _is_judged.set(True)
    try:
        yield
    finally:
        _is_judged.reset(token)


def attach(socket: Any) -> None:
    wrap(socket.socket, "connect", _connect)
    wrap(socket.socket, "connect_ex", _connect)


def _connect(connect: Callable[[Any, Any], int | None], sock: Any, address: Any, /) -> int | None:
    """`connect` raises an error, and `connect_ex` returns its number."""
    import socket

    if sock.family not in (socket.AF_INET, socket.AF_INET6):
        return connect(sock, address)
    if sock.type == socket.SOCK_DGRAM:
        return _connect_datagram_socket(connect, sock, address)
    if _is_judged.get():
        return _connect_with_permit(connect, sock, address)
    return connect(sock, address)


def _connect_datagram_socket(connect: Callable[[Any, Any], int | None], sock: Any, address: Any) -> int | None:
    """Libraries connect such a socket to a public address only to learn the machine's own, which sends nothing."""
    import socket

    try:
        error_number = connect(sock, address)
        if error_number != errno.ENETUNREACH:
            return error_number
    except OSError as error:
        if error.errno != errno.ENETUNREACH:
            raise
    error_number = _connect_with_permit(connect, sock, address)
    if not error_number:
        sock.shutdown(socket.SHUT_WR)
    return error_number


def _connect_with_permit(connect: Callable[[Any, Any], int | None], sock: Any, address: Any) -> int | None:
    import socket

    # Looking up a name makes connections too, and the first of them would use up the permit.
    resolved = socket.getaddrinfo(address[0] or None, address[1], sock.family, sock.type)[0][4]
    listener.allow_next_connection()
    return connect(sock, (resolved[0], *address[1:]) if len(address) > 2 else resolved)
