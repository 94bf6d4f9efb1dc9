"""The parts of an HTTP request by which it is judged, in one form for all clients."""

from __future__ import annotations

from typing import Any, Iterable

# Many web frameworks take the method from one of these headers, or from the query's `_method`.
_OVERRIDING_HEADERS = ("x-http-method-override", "x-http-method", "x-method-override")
READING_METHODS = ("GET", "HEAD", "OPTIONS")


class Request:
    def __init__(
        self, method: str | bytes, host: str | bytes, port: int, target: str | bytes, headers: Iterable[tuple[Any, Any]]
    ) -> None:
        """`target` is a path on `host`, or a whole URL if `host` is a proxy."""
        from urllib.parse import parse_qs, urlsplit

        host, target = _text(host), _text(target)
        if target.lower().startswith(("http://", "https://")):
            url = urlsplit(target)
            host, port, target = url.hostname or "", url.port or default_port(url.scheme), f"{url.path}?{url.query}"
        self.host = host.lower().strip("[]").rstrip(".")
        self.port = port
        self.path, _, query = target.partition("?")
        fields = [(_text(name).lower(), _text(value)) for name, value in headers]
        self.header_names = {name for name, _ in fields}
        overrides = [value for name, value in fields if name in _OVERRIDING_HEADERS]
        overrides += parse_qs(query).get("_method", [])
        # After an upgrade, as to a WebSocket, the connection carries messages that the hook cannot see.
        upgrades = ["CONNECT"] if "upgrade" in self.header_names else []
        methods = [name.strip().upper() for name in (*upgrades, *overrides, _text(method))]
        # A server may obey an override or ignore it, so the request counts as a write if either method is one.
        self.method = next((name for name in methods if name not in READING_METHODS), methods[-1])


def default_port(scheme: str) -> int:
    return 443 if scheme in ("https", "wss") else 80


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
