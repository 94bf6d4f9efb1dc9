"""Matches the keys of a config's section with the parameters of a callable."""

from __future__ import annotations

import inspect
import reprlib
from typing import Any, Callable, Iterable

from . import names
from .importing import instantiate
from .job import Entry
from .refusal import Refusal

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Call:
    """The arguments of one call, as they are put together."""

    def __init__(self, function: Callable[..., Any], title: str) -> None:
        self.function = function
        self.title = title
        parameters = inspect.signature(function).parameters.values()
        self.parameters = {parameter.name: parameter for parameter in parameters if parameter.kind in _NAMED}
        self.catch_all = next((f"**{it.name}" for it in parameters if it.kind is it.VAR_KEYWORD), None)
        self.takes_any_name = self.catch_all is not None
        self.arguments: dict[str, Any] = {}
        self.entries: dict[str, Entry] = {}  # The key that gave each argument.

    def is_required(self, name: str) -> bool:
        return name in self.parameters and self.parameters[name].default is inspect.Parameter.empty

    def defaults_left(self) -> list[str]:
        """Each is written as `name=value`, or as its name alone if its value is no plain one."""
        left = [it for name, it in self.parameters.items() if name not in self.arguments and not self.is_required(name)]
        plain = (bool, int, float, str, list, tuple, type(None))
        return [f"{it.name}={reprlib.repr(it.default)}" if isinstance(it.default, plain) else it.name for it in left]

    def first_of(self, usual_names: Iterable[str]) -> str | None:
        return next((name for name in usual_names if name in self.parameters), None)

    def pass_entry(self, name: str, entry: Entry) -> None:
        self.arguments[name] = instantiate(entry.read())
        self.entries[name] = entry

    def pass_named(self, entries: list[Entry]) -> list[Entry]:
        """Passes the keys that the signature names, whatever their case, and returns the others."""
        by_normal_form = {names.normalize(name): name for name in self.parameters}
        others = []
        for entry in entries:
            name = entry.name if entry.name in self.parameters else by_normal_form.get(names.normalize(entry.name))
            if name is None or entry.is_disabled:
                others.append(entry)
            else:
                self.pass_entry(name, entry)
        return others

    def refuse_typos(self, entries: list[Entry]) -> None:
        """Refuses a key that resembles a parameter, unless the file has both that key and the parameter's own."""
        for entry in entries:
            candidates = [name for name in self.parameters if entry.is_override or name not in self.entries]
            intended = names.intended(entry.name, candidates)
            if intended is not None and not entry.is_disabled:
                raise entry.refusal(f"is not an argument of {self.title}; did you mean {intended}?")

    def refuse_unused(self, entries: list[Entry]) -> None:
        for entry in entries:
            if entry.must_be_used:
                known = ", ".join(self.parameters) or "none"
                raise entry.refusal(f"is not an argument of {self.title}, which takes {known}")

    def refuse_missing(self, section: str) -> None:
        missing = [name for name in self.parameters if self.is_required(name) and name not in self.arguments]
        if missing:
            raise Refusal(
                f"{self.title} needs {', '.join(missing)}, which the config does not give; "
                f"add it there, or pass --set {section}.{missing[0]}=VALUE"
            )
