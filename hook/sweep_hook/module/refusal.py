"""The errors that no other batch size would cure. sweep shows them, and exits with status 2."""

from __future__ import annotations

import contextlib
import os
import traceback
from typing import Iterator

from ..errors import is_out_of_memory

_HOOK_FOLDER = os.path.dirname(os.path.dirname(__file__))


class Refusal(Exception):
    """Its text is the whole message for the user."""


@contextlib.contextmanager
def refusing(problem: str) -> Iterator[None]:
    """Turns an error in the user's code into a refusal that starts with `problem`, and has their traceback."""
    try:
        yield
    except Refusal:
        raise
    except (Exception, SystemExit) as error:  # A module that parses the command line as it loads exits.
        if is_out_of_memory(error):
            raise
        raise Refusal(f"{problem}\n{users_traceback(error)}") from None


def users_traceback(error: BaseException) -> str:
    """The error as Python prints it, without the frames of sweep and of the import machinery."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not _is_machinery(frame.filename)]
    return "".join(report.format()).rstrip()


def _is_machinery(file: str) -> bool:
    is_standard_helper = file.endswith(("importlib/__init__.py", "/contextlib.py"))
    return is_standard_helper or file.startswith((_HOOK_FOLDER, "<frozen "))
