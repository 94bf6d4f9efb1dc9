"""Judges the requests of aiohttp, which fsspec and s3fs use. Each request and redirect asks a connector to connect."""

from __future__ import annotations

from typing import Any, Awaitable, Callable

from ...patching import wrap
from . import made_up, policy, sockets
from .request import Request


def attach(module: Any) -> None:
    """`module` is `aiohttp.connector`."""

    async def connect(
        original: Callable[..., Awaitable[Any]], connector: Any, /, req: Any, *args: Any, **kwargs: Any
    ) -> Any:
        request = Request(req.method, req.url.raw_host, req.url.port, req.url.raw_path_qs, req.headers.items())
        if policy.may_send(request):
            with sockets.judged():
                return await original(connector, req, *args, **kwargs)
        protocol = await _connect_to_stand_in(connector, made_up.answer(request))
        protocol.force_close()  # The connector must not keep this connection for a later request.
        return module.Connection(connector, req.connection_key, protocol, connector._loop)

    # The connector for Unix sockets is left alone, since the listener judges those by their paths.
    wrap(module.TCPConnector, "connect", connect)


async def _connect_to_stand_in(connector: Any, response: made_up.Response) -> Any:
    """Returns the client's side of a connection whose other side discards the request and gives `response`."""
    import asyncio
    import socket

    class StandIn(asyncio.Protocol):
        unsent = response.as_bytes()

        def connection_made(self, transport: Any) -> None:
            self.transport = transport

        def data_received(self, data: bytes) -> None:
            self.transport.write(self.unsent)
            self.unsent = b""

    loop = asyncio.get_running_loop()
    client_end, server_end = socket.socketpair()
    await loop.create_connection(StandIn, sock=server_end)
    _, protocol = await loop.create_connection(connector._factory, sock=client_end)
    return protocol
