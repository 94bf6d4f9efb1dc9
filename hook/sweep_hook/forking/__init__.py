"""Imports a script's packages once, and forks a process for each trial.

The template is the user's command, held in `sitecustomize`. A fork of it returns from there, and Python then runs the
script as it always does. Each trial still starts as a fresh process, under its own protection. It asks the template for
a fork, hands that its streams, environment and namespaces, and exits. If anything is in the way, it runs the script
itself. src/script/templates.rs starts and ends the templates.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

from .. import link
from . import launch, script_imports


def start(settings: dict[str, Any]) -> None:
    """Returns in the process that is to run the script."""
    is_the_command = os.getppid() == settings["worker"] and os.getsid(0) == os.getpid()
    if link.IN_TEMPLATE:
        _serve_or_exit(settings, is_the_command)
    elif is_the_command:
        with contextlib.suppress(Exception):
            _ask_for_fork(settings["socket"], settings["imports"])
    else:
        return
    script_imports.record_from_now_on(settings["imports"])


def _serve_or_exit(settings: dict[str, Any], is_the_command: bool) -> None:
    """Only a fork that has taken a trial's place may go on to the script."""
    try:
        from .template import Template

        if not is_the_command:
            os._exit(1)
        Template(settings).serve()
    except BaseException:
        import traceback

        traceback.print_exc()
        os._exit(1)


def _ask_for_fork(socket: int, imports_path: str) -> None:
    try:
        with launch.imports_forgotten():
            from . import request

            script_imports.record_leading(imports_path)
            request.exit_if_forked(socket)
    finally:
        os.close(socket)
