"""A trial's request for a fork, as the fresh process sends it and the template receives it."""

from __future__ import annotations

import array
import contextlib
import json
import os
import socket
from typing import NamedTuple

from .. import link
from . import launch

_MAX_MESSAGE_BYTES = 1 << 20
_MAX_DESCRIPTORS = 16


class Request(NamedTuple):
    command_line: list[str]
    environment: dict[str, str]
    descriptors: dict[str, int]  # The trial's streams, folders and namespaces, and the socket for the reply.


def exit_if_forked(template_socket: int) -> None:
    """Returns if this process must run the script itself."""
    launch.first_import_folders()  # It raises for a command that no template could run.
    link.send("waiting_for_template", busy=True)
    try:
        with _send(template_socket) as reply:
            # The socket closes without an answer if the template cannot fork, fails or dies.
            answer = reply.recv(_MAX_MESSAGE_BYTES)
            if not answer:
                return
            link.send("forked", **json.loads(answer))
    finally:
        link.send("waiting_for_template", busy=False)
    os._exit(0)


def _send(template_socket: int) -> socket.socket:
    """Returns the socket on which the fork answers."""
    reply, forks_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with contextlib.ExitStack() as to_close:
        descriptors = {"reply": to_close.enter_context(forks_end).fileno(), "stdin": 0, "stdout": 1, "stderr": 2}
        paths = {"folder": "."}
        if link.GUARD["overlay"]:
            paths.update(root="/", user_namespace="/proc/self/ns/user", mount_namespace="/proc/self/ns/mnt")
        for name, path in paths.items():
            descriptors[name] = os.open(path, os.O_RDONLY)
            to_close.callback(os.close, descriptors[name])

        message = json.dumps(Request(launch.command_line(), dict(os.environ), descriptors)).encode()
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors.values()))
        to_close.enter_context(socket.socket(fileno=os.dup(template_socket))).sendmsg([message], [rights])
    return reply


def receive(requests: socket.socket) -> Request:
    numbers = array.array("i")
    message, rights, _, _ = requests.recvmsg(_MAX_MESSAGE_BYTES, socket.CMSG_SPACE(_MAX_DESCRIPTORS * numbers.itemsize))
    for _, _, data in rights:
        numbers.frombytes(data)
    request = Request(*json.loads(message))
    return request._replace(descriptors=dict(zip(request.descriptors, numbers)))
