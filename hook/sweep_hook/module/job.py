"""What sweep asks for. `ModuleJob` in src/config/module/ writes it, and documents each field."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

from .. import link
from .refusal import Refusal

# The shape of an image, if neither the config nor the module tells it.
DEFAULT_CHANNELS = 3
DEFAULT_SIDE = 256


@dataclass
class Entry:
    """One key of the config."""

    name: str
    path: str  # Such as `model.init_args.depth`.
    source: str  # A file and a line, or a flag.
    value: Any = None
    problem: str | None = None  # Why it has no value.
    is_override: bool = False  # It comes from the command line.
    must_be_used: bool = False
    is_for_training: bool = False  # sweep reads it as a setting of the run, such as the learning rate.
    names_class: bool = False  # It says which class its section describes.
    is_disabled: bool = False  # No parameter takes it.

    def read(self) -> Any:
        if self.problem is not None:
            raise self.refusal(f"{self.problem}; give a value with --set {self.path}=VALUE")
        return self.value

    def refusal(self, problem: str) -> Refusal:
        return Refusal(f"{self.source}: {self.path} {problem}")


@dataclass
class Input:
    name: str | None
    shape: list[int]  # Of one sample.
    dtype: str | None


@dataclass
class Job:
    target: str
    arguments: list[Entry]
    arguments_are_top_level: bool
    has_config: bool
    data: dict[str, Entry]  # in_channels, num_classes, image_size and sequence_length, where the config has them.
    argument_names: dict[str, list[str]]  # The parameters that ask for the first three of those, best first.
    inputs: list[Input]
    optimizer: Entry | None
    optimizer_arguments: list[Entry]
    loss: Entry | None
    loss_arguments: list[Entry]
    precision: str
    checkpointing: Entry | None
    ema: bool
    validate: bool
    gradient_buckets: bool
    seed: int
    weights: str | None
    passes: dict[str, Any] | None = None

    def data_value(self, name: str) -> Any:
        return self.data[name].value if name in self.data else None


def read() -> Job:
    with open(os.path.join(link.TRIAL_FOLDER, "module.json"), encoding="utf-8") as file:
        fields = json.load(file)
    for name in ("arguments", "optimizer_arguments", "loss_arguments"):
        fields[name] = [Entry(**entry) for entry in fields[name]]
    for name in ("optimizer", "loss", "checkpointing"):
        fields[name] = fields[name] and Entry(**fields[name])
    fields["data"] = {name: Entry(**entry) for name, entry in fields["data"].items()}
    fields["inputs"] = [Input(**described) for described in fields["inputs"]]
    return Job(**fields)
