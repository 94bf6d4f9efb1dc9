"""Counts the batches that a script accumulates, and keeps its gradients alive as accumulating more would."""

from __future__ import annotations

import collections
import sys
from typing import Any

from .. import link
from . import sites


class Accumulation:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.own_steps = 1  # The script's own accumulation steps.
        # A GAN runs several backward passes for one batch, but each from a line of its own.
        self._passes_by_line: collections.Counter[sites.Site] = collections.Counter()
        self._gradients: dict[int, list[tuple[Any, Any]]] = {}  # By optimizer id, each with its parameter.
        self._whole_gradients: dict[int, list[Any]] = {}  # By optimizer id, for the parameters that FSDP shards.

    def before_backward(self) -> None:
        """A backward pass of a later batch adds to the gradients that are there."""
        self._passes_by_line[sites.of_frame(sys._getframe())] += 1
        for kept in self._gradients.values():
            for parameter, gradient in kept:
                if parameter.grad is None and parameter.requires_grad:
                    parameter.grad = gradient.zero_()
        self._gradients.clear()

    def before_update(self, optimizer: Any) -> None:
        self._whole_gradients.pop(id(optimizer), None)

    def after_update(self, optimizer: Any) -> None:
        self.own_steps = max(
            self.own_steps, max(self._passes_by_line.values(), default=0) if _accumulates(optimizer) else 1
        )
        self._passes_by_line.clear()
        if not link.KEEPS_GRADIENTS or self.own_steps > 1:
            return
        parameters = [it for group in optimizer.param_groups for it in group["params"] if it.grad is not None]
        self._gradients[id(optimizer)] = [(it, it.grad) for it in parameters if not is_sharded(it)]
        self._whole_gradients[id(optimizer)] = [self._whole(it) for it in parameters if is_sharded(it)]

    def release(self) -> None:
        """For work between two steps, which no accumulation keeps gradients through."""
        self._gradients.clear()
        self._whole_gradients.clear()

    def _whole(self, parameter: Any) -> Any:
        """Between the batches of a step, FSDP leaves the gradients unreduced unless the script asks otherwise."""
        shards = 1 if hasattr(parameter, "placements") else self.torch.distributed.get_world_size()
        return self.torch.empty(parameter.numel() * shards, dtype=parameter.dtype, device=parameter.device)


def _accumulates(optimizer: Any) -> bool:
    """L-BFGS repeats its passes on one batch."""
    return type(optimizer).__name__ != "LBFGS"


def is_sharded(parameter: Any) -> bool:
    is_of_fsdp1 = getattr(parameter, "_is_flat_param", False) or getattr(parameter, "_fsdp_flattened", False)
    return is_of_fsdp1 or any(placement.is_shard() for placement in getattr(parameter, "placements", ()))
