"""The response that a script gets to a withheld request. It reports success, so that the script goes on."""

from __future__ import annotations

from typing import NamedTuple

from .. import listener
from . import policy
from .request import Request

# The clients of chat services, such as Slack's and Telegram's, check this field.
_JSON = b'{"ok": true}'
# S3's clients retry a response that is not XML, and an upload in parts needs an id and a tag for each part.
_S3_XML = b"<Result><UploadId>withheld</UploadId></Result>"


class Response(NamedTuple):
    """Its status is 200."""

    headers: dict[str, str]
    body: bytes

    def as_bytes(self) -> bytes:
        lines = ["HTTP/1.1 200 OK", *(f"{name}: {value}" for name, value in self.headers.items())]
        return "\r\n".join([*lines, "", ""]).encode() + self.body


def answer(request: Request) -> Response:
    """Lists the request as withheld, and returns the response to give in the server's place."""
    policy.report_withheld(request)
    listener.seal_kept_paths()  # The script may cache the response, and the real run must not find it.
    if "x-amz-content-sha256" in request.header_names:
        headers, body = {"Content-Type": "application/xml", "ETag": '"withheld"'}, _S3_XML
    else:
        headers, body = {"Content-Type": "application/json"}, _JSON
    return Response({**headers, "Content-Length": str(len(body)), "Connection": "close"}, body)
