"""What `sweep profile` and `sweep leak` add to a trial of a PyTorch script."""

from __future__ import annotations

import os
import sys
from typing import Any


class Study:
    """`sweep exec` adds nothing."""

    def turn(self, what: str, optimizer: Any = None) -> None:
        """`what` is "optimizer made", "backward", "backward over", "updating" or "updated"."""

    def stepped(self, count: int) -> None:
        """Called before sweep is told of the step."""


def rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    named = os.environ.get("RANK", "")
    return int(named) if named.isdigit() else None
