"""Decides which requests a trial may send."""

from __future__ import annotations

import re

from ... import link
from .. import listener
from .request import READING_METHODS, Request

# Downloads depend on these requests, which change nothing although their methods usually do. Each entry is a method,
# a pattern for the host, and a pattern for the path.
_READS_BY_OTHER_METHODS = (
    # The Hub and its mirrors describe files.
    ("POST", r".+", r".*/api/(models|datasets|spaces|kernels)/[^/]+(/[^/]+)?/paths-info/[^/]+"),
    ("POST", r".+", r".*/api/buckets/[^/]+/[^/]+/paths-info"),
    # A Git server hands out a repository's objects.
    ("POST", r".+", r".*/git-upload-pack"),
    # Kaggle's client makes every call by POST.
    ("POST", r"api\.kaggle\.com", r"/v1/[\w.]+/(Get|List|Download)\w*"),
    # The clouds give a short-lived token for their storage.
    ("POST", r"(oauth2|sts|www)\.googleapis\.com|accounts\.google\.com", r"(/v1|/oauth2/v4|/o/oauth2)?/token"),
    ("POST", r"iamcredentials\.googleapis\.com", r"/v1/.+:generateAccessToken"),
    ("POST", r"login\.microsoftonline\.com", r"/[^/]+/oauth2(/v2\.0)?/token"),
    ("POST", r"sts(\.[a-z]{2}(-[a-z]+)+-\d)?\.amazonaws\.com", r"/"),
    ("PUT", r"169\.254\.169\.254|fd00:ec2::254", r"/latest/api/token"),
)


def may_send(request: Request) -> bool:
    return is_read(request) or is_allowed(request.host, request.port) or _is_own_server(request.host, request.port)


def is_read(request: Request) -> bool:
    return request.method in READING_METHODS or any(
        request.method == method and re.fullmatch(host, request.host) and re.fullmatch(path, request.path)
        for method, host, path in _READS_BY_OTHER_METHODS
    )


def is_allowed(host: str, port: int) -> bool:
    """Whether `--network` names this server."""
    return any(
        allowed["kind"] == "all"
        or (allowed["kind"] == "host" and allowed["name"].rstrip(".") == host and allowed["port"] in (None, port))
        for allowed in link.GUARD["network"]
    )


def report_withheld(request: Request) -> None:
    link.send("withheld", method=request.method, host=request.host)


def _is_own_server(host: str, port: int) -> bool:
    return any(listener.is_own_server(address, port) for address in _addresses_if_local(host))


def _addresses_if_local(host: str) -> set[str]:
    """The addresses of a host that may be this machine. Other names are not looked up, since that can take long."""
    import socket

    own_name = socket.gethostname().lower().partition(".")[0]
    may_be_local = host.partition(".")[0] in ("localhost", own_name) or host.endswith(".localhost")
    flags = 0 if may_be_local else socket.AI_NUMERICHOST
    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM, flags=flags)}
    except (OSError, UnicodeError):
        return set()
