"""Judges the requests of httpx. Each of them, and each redirect, passes through one of httpcore's pools."""

from __future__ import annotations

from typing import Any, Awaitable, Callable

from ...patching import wrap
from . import made_up, policy, sockets
from .request import Request, default_port


def attach(httpcore: Any) -> None:
    def answer_if_withheld(pool: Any, request: Any) -> Any:
        if getattr(pool, "_uds", None):  # The listener judges a Unix socket by its path.
            return None
        url = request.url
        port = url.port or default_port(url.scheme.decode())
        described = Request(request.method, url.host, port, url.target, request.headers)
        if policy.may_send(described):
            return None
        response = made_up.answer(described)
        return httpcore.Response(200, headers=response.headers, content=response.body)

    def handle(original: Callable[..., Any], pool: Any, /, request: Any) -> Any:
        with sockets.judged():
            return answer_if_withheld(pool, request) or original(pool, request)

    async def handle_async(original: Callable[..., Awaitable[Any]], pool: Any, /, request: Any) -> Any:
        with sockets.judged():
            return answer_if_withheld(pool, request) or await original(pool, request)

    # The pools for proxies are subclasses of these two, and are given the request as it is meant for the server.
    wrap(getattr(httpcore, "ConnectionPool", None), "handle_request", handle)
    wrap(getattr(httpcore, "AsyncConnectionPool", None), "handle_async_request", handle_async)
