"""Lets a trial download, and keeps it from sending.

The listener blocks every connection that leaves the trial, because it cannot see what would be sent. Inside Python a
request's method is visible, so this package judges each request of the common HTTP clients, and asks the listener to
let their connections through. A client that this package does not know stays blocked.
"""

from ...patching import on_import
from . import aiohttp_client, http_client, httpx_client, hub, sockets


def install() -> None:
    on_import("socket", sockets.attach)
    on_import("http.client", http_client.attach)
    on_import("urllib3.connectionpool", http_client.attach_to_urllib3)
    on_import("httpcore", httpx_client.attach)
    on_import("httpcore2", httpx_client.attach)  # huggingface_hub 2 uses httpx2, which is built on this package.
    on_import("aiohttp.connector", aiohttp_client.attach)
    hub.install()
