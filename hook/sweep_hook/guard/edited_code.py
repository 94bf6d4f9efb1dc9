"""Makes Python run the edited copy of a source file that `--edit` names, and never its cached bytecode."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any, Callable

from .. import link
from ..patching import wrap
from . import settings


def redirect() -> None:
    wrap(SourceFileLoader, "get_code", _get_code)
    script = sys.argv[0]
    if _is_edited(script) and not link.GUARD["overlay"]:
        # Python opens a script without `open`, unless a finder claims its path, as one does a zip file's.
        for path in (script, os.path.join(os.getcwd(), script)):
            sys.path_importer_cache[path] = _Script(path)


def _is_edited(path: str) -> bool:
    return settings.encode_path(os.path.realpath(path)) in link.GUARD["edited"]


def _compile(path: str) -> CodeType:
    with open(path, "rb") as file:
        return compile(file.read(), path, "exec", dont_inherit=True)


def _get_code(get_code: Callable[..., Any], loader: Any, name: str) -> Any:
    return _compile(loader.path) if _is_edited(loader.path) else get_code(loader, name)


class _Script:
    """The finder and the loader of the script's `__main__`."""

    def __init__(self, path: str) -> None:
        self._path = path

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin=self._path) if name == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        """The script finds its path and its globals as they are when Python opens it."""
        sys.path[0] = os.path.dirname(os.path.realpath(self._path))
        return compile("__spec__ = __package__ = None; exec(__loader__.compiled())", "<sweep>", "exec")

    def compiled(self) -> CodeType:
        return _compile(self._path)
