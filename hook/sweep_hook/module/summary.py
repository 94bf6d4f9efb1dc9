"""What was built and trained, for the report. `ModuleSummary` in src/script/module.rs reads it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from .. import link


@dataclass
class Summary:
    passed: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    defaults: list[str] = field(default_factory=list)
    swallowed: list[str] = field(default_factory=list)
    swallowed_by: str | None = None
    parameters: int = 0
    offers_checkpointing: bool = False
    is_checkpointing: bool = False
    inputs: list[str] = field(default_factory=list)
    image_size: list[int] | None = None
    outputs: list[str] = field(default_factory=list)
    optimizer: str = ""
    loss: str | None = None  # It is known once there is an output.
    passes: dict[str, Any] | None = None
    not_finite: str | None = None
    warnings: list[str] = field(default_factory=list)

    def send(self) -> None:
        link.send("module", **asdict(self))
