"""Judges the requests of `http.client`, which also carries those of urllib, urllib3, requests and botocore."""

from __future__ import annotations

import io
import sys
from typing import Any, Callable

from ...patching import wrap
from . import made_up, policy, sockets
from .request import Request


def attach(client: Any) -> None:
    connection_class = client.HTTPConnection
    wrap(connection_class, "putrequest", _note_request_line)
    wrap(connection_class, "putheader", _note_header)
    wrap(connection_class, "endheaders", _judge)
    _permit_connections(connection_class)

    def prepare_subclass(subclass: type, /, **kwargs: Any) -> None:
        """urllib3, the copy of it in pip, and httplib2 each replace `connect` in a subclass."""
        super(connection_class, subclass).__init_subclass__(**kwargs)
        _permit_connections(subclass)

    connection_class.__init_subclass__ = classmethod(prepare_subclass)


def _permit_connections(connection_class: Any) -> None:
    connect = vars(connection_class).get("connect")
    if connect is None:
        return
    if "AF_UNIX" in getattr(getattr(connect, "__code__", None), "co_names", ()):
        # A client such as Docker's names a host only for form's sake. The listener judges it by its socket's path.
        connection_class._sweep_uses_unix_socket = True
    else:
        wrap(connection_class, "connect", _connect)


def _connect(connect: Callable[..., None], connection: Any, /, *args: Any, **kwargs: Any) -> None:
    if hasattr(connection, "_sweep_uses_unix_socket"):
        return connect(connection, *args, **kwargs)
    with sockets.judged():
        return connect(connection, *args, **kwargs)


def _note_request_line(
    putrequest: Callable[..., None], connection: Any, /, method: str, url: str, *args: Any, **kwargs: Any
) -> None:
    putrequest(connection, method, url, *args, **kwargs)
    connection._sweep_request_line = (method, url)
    connection._sweep_headers = []


def _note_header(putheader: Callable[..., None], connection: Any, /, header: Any, *values: Any) -> None:
    putheader(connection, header, *values)
    # `putrequest` adds headers itself before the list exists. None of those bears on the judgement.
    getattr(connection, "_sweep_headers", []).extend((header, value) for value in values)


def _judge(endheaders: Callable[..., None], connection: Any, /, *args: Any, **kwargs: Any) -> None:
    """Nothing of a request is written to the socket before `endheaders`."""
    request_line = vars(connection).pop("_sweep_request_line", None)
    headers = vars(connection).pop("_sweep_headers", [])
    if request_line is not None and not hasattr(connection, "_sweep_uses_unix_socket"):
        method, url = request_line
        is_tunnel = bool(connection._tunnel_host)
        host = connection._tunnel_host if is_tunnel else connection.host
        port = connection._tunnel_port if is_tunnel else connection.port
        request = Request(method, host, port or connection.default_port, url, headers)
        if not policy.may_send(request):
            if connection.sock is not None:
                connection.sock.close()
            connection.sock = _socket_that_answers(made_up.answer(request))
    endheaders(connection, *args, **kwargs)


def _socket_that_answers(response: made_up.Response) -> Any:
    """Returns a socket that discards what is sent. It is a real one, since botocore polls its descriptor."""
    import socket

    class DiscardingSocket(socket.socket):
        def sendall(self, data: Any, flags: int = 0) -> None:
            pass

    client_end, server_end = socket.socketpair()
    with server_end:
        server_end.sendall(response.as_bytes())
    return DiscardingSocket(fileno=client_end.detach())


def attach_to_urllib3(connectionpool: Any) -> None:
    """For HTTPS, urllib3 connects before it hands the request on. A withheld request must not need the server."""

    def urlopen(
        original: Callable[..., Any],
        pool: Any,
        /,
        method: str,
        url: str,
        body: Any = None,
        headers: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        fields = pool.headers if headers is None else headers
        request = Request(method, pool.host, pool.port or 443, url, fields.items())
        if policy.may_send(request):
            return original(pool, method, url, body, headers, *args, **kwargs)
        response = made_up.answer(request)
        preloads = kwargs.get("preload_content", True)
        return sys.modules["urllib3.response"].HTTPResponse(
            io.BytesIO(response.body), response.headers, status=200, reason="OK", preload_content=preloads
        )

    wrap(connectionpool.HTTPSConnectionPool, "urlopen", urlopen)
