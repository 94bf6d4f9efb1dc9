"""Turns a fork of the template into the process that a fresh start would have given the trial."""

from __future__ import annotations

import json
import os
import socket
import sys

from .. import link
from . import linux, surroundings
from .batch_reads import PLACEHOLDER
from .request import Request

# sweep gives each trial its own value of these.
_PER_TRIAL_VARIABLES = {
    "SWEEP_HOOK",
    "SWEEP_EVENTS",
    "SWEEP_EMULATED_GPU",
    "MLFLOW_TRACKING_URI",
    "XLA_CLIENT_MEM_FRACTION",
}


def can_stand_in_for(request: Request, words_before_arguments: list[str]) -> bool:
    """Whether the trial was started as the template was, but for the script's arguments and the batch."""
    batch = request.environment.get("SWEEP_BATCH", PLACEHOLDER)
    ours, theirs = surroundings.environment_at_start, request.environment
    return request.command_line[: len(words_before_arguments)] == words_before_arguments and all(
        name in ours and ours[name].replace(PLACEHOLDER, batch) == theirs.get(name)
        for name in _differing_variables(request) - _PER_TRIAL_VARIABLES
    )


def _differing_variables(request: Request) -> set[str]:
    return {name for name, _ in surroundings.environment_at_start.items() ^ request.environment.items()}


def take_place_of(request: Request, worker_pid: int) -> None:
    """Takes over the trial's namespaces, folder, streams, environment and settings."""
    descriptors = request.descriptors
    os.setsid()
    if "root" in descriptors:
        linux.enter_namespaces(descriptors["user_namespace"], descriptors["mount_namespace"], descriptors["root"])
    os.fchdir(descriptors["folder"])
    linux.die_with_worker(worker_pid)

    surroundings.set_variables({name: request.environment.get(name) for name in _differing_variables(request)})
    surroundings.environment_at_start = request.environment
    if hasattr(sys, "orig_argv"):  # From Python 3.10 on.
        sys.orig_argv[:] = request.command_line
    link.read_trial_settings()


def report_ready(request: Request, template_pid: int, untouched_bytes: int) -> None:
    """Lets the fresh process exit, and takes its streams. Until now it could still run the script itself."""
    descriptors = dict(request.descriptors)
    with socket.socket(fileno=descriptors.pop("reply")) as reply:
        answer = {"fork_pid": os.getpid(), "template_pid": template_pid, "untouched_bytes": untouched_bytes}
        reply.send(json.dumps(answer).encode())
        reply.recv(1)  # It closes the socket once it has told the worker.
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(descriptors[name], number)
    for descriptor in descriptors.values():
        os.close(descriptor)
