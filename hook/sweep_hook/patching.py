"""Intercepts a script's calls of a library, and its import of one."""

from __future__ import annotations

import contextlib
import functools
import sys
from importlib.machinery import ModuleSpec
from typing import Any, Callable

from . import link


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Sends every later call of `owner.name` to `wrapper`, which gets the original function as its first argument.

    It does nothing if `owner` has no such attribute, as in another version of the library.
    """
    original = getattr(owner, name, None)
    if original is None:
        return

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    with contextlib.suppress(TypeError):  # Not every compiled function has a name.
        functools.update_wrapper(wrapped, original)
    setattr(owner, name, wrapped)


def on_import(name: str, patch: Callable[[Any], None]) -> None:
    """Calls `patch` with the module once it has been imported, before the script sees it."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, patch))


class _ImportWatcher:
    """A finder on `sys.meta_path` that lets the other finders locate one module, and wraps the loader they return.

    It is never removed: libraries look for a module without importing it, and one that has been taken out of
    `sys.modules` is imported anew.
    """

    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self.name = name
        self.patch = patch
        self.is_searching = False  # The search below asks this finder too.
        self.patched: Any = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.is_searching or (self.patched and sys.modules.get(name) is self.patched):
            return None
        self.is_searching = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            self.is_searching = False
        if spec is not None:
            wrap(spec.loader, "exec_module", self.load_and_patch)
        return spec

    def load_and_patch(self, exec_module: Callable[[Any], None], module: Any) -> None:
        # An import can take minutes on a cluster's file system, and sweep must not take that for a command that hangs.
        link.send("importing", busy=True)
        try:
            exec_module(module)
            if module.__name__ == self.name and module is not self.patched:
                self.patched = module
                self.patch(module)
        finally:
            link.send("importing", busy=False)
