"""What a constructor that takes one `cfg` is given."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import typing
from typing import Any, Callable

from . import names
from .arguments import Call
from .importing import locate
from .job import Entry


class Section(dict):  # type: ignore[type-arg]
    """A section of the config, whose keys are attributes too. It answers from `data` for a key that it lacks."""

    def __init__(self, values: dict[str, Any], data: dict[str, Any] | None = None) -> None:
        super().__init__({name: Section(value) if type(value) is dict else value for name, value in values.items()})
        vars(self)["_data"] = data or {}

    def __missing__(self, name: str) -> Any:
        return vars(self).get("_data", {})[name]

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(
                f"the model's section of the config has no key {name}; add it with --set, or if your code has defaults "
                "of its own, give --model the class that this one builds from them"
            ) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def parameter_for_section(call: Call, entries: list[Entry]) -> str | None:
    """The parameter that takes the section whole, if the callable has one and the section has no key of that name."""
    first = next(iter(call.parameters), None)
    if first is None or not names.is_for_section(first) or any(entry.name == first for entry in entries):
        return None
    is_alone = len(call.parameters) == 1
    return first if is_alone or call.is_required(first) else None


def class_of(call: Call, parameter: str, entries: list[Entry]) -> Callable[..., Any] | None:
    """The class whose fields are the section's keys: a dataclass, a Pydantic model, or a Hugging Face config."""
    if getattr(call.function, "config_class", None) is not None:
        return call.function.config_class  # type: ignore[attr-defined]
    model_type = next((entry for entry in entries if entry.name == "model_type"), None)
    if model_type is not None and call.function.__module__.startswith("transformers."):
        known_types = locate("transformers:CONFIG_MAPPING")
        if model_type.read() not in known_types:
            raise model_type.refusal(f"is {model_type.value}, which this version of transformers does not have")
        return known_types[model_type.value]
    annotation = annotation_of(call, parameter)
    has_fields = dataclasses.is_dataclass(annotation) or hasattr(annotation, "model_fields")
    return annotation if has_fields else None


def annotation_of(call: Call, parameter: str) -> Any:
    """The parameter's type, without `Optional`. None if it is written as text that cannot be looked up."""
    annotation = call.parameters[parameter].annotation
    if isinstance(annotation, str):
        function = call.function.__init__ if inspect.isclass(call.function) else call.function
        try:
            annotation = typing.get_type_hints(function)[parameter]
        except (NameError, TypeError, KeyError):
            return None
    alternatives = typing.get_args(annotation)
    return alternatives[0] if type(None) in alternatives else annotation


def whole_section(call: Call, parameter: str, values: dict[str, Any], data: dict[str, Any]) -> Any:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and annotation_of(call, parameter) is omegaconf.DictConfig:
        return omegaconf.OmegaConf.create(values, flags={"allow_objects": True})
    return Section(values, data)
