"""Tells from the stack what a tensor on the host is being made for."""

from __future__ import annotations

import enum
import sys
from types import FrameType

import torch

# These compute with weights while a model is being built, as an orthogonal fill, a weight norm and DoRA do.
_INITIALIZING_MODULES = (
    "torch.nn.init",
    "torch.nn.utils.parametriz",
    "torch.nn.utils.spectral_norm",
    "torch.nn.utils.weight_norm",
    "peft.tuners.",
)
_LOADING_MODULES = ("torch.utils.data.",)
_SHARDING_MODULES = ("torch.distributed.checkpoint", "torch.distributed._state_dict_utils", "torch.distributed.fsdp")


class Purpose(enum.Enum):
    UNKNOWN = enum.auto()
    INITIALIZING_WEIGHTS = enum.auto()
    CONSTRUCTING_MODULE = enum.auto()
    LOADING_DATA = enum.auto()
    MOVING_SHARDS = enum.auto()


def purpose() -> Purpose:
    """The innermost caller that has a known purpose decides."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_INITIALIZING_MODULES):
            return Purpose.INITIALIZING_WEIGHTS
        if module.startswith(_LOADING_MODULES):
            return Purpose.LOADING_DATA
        if module.startswith(_SHARDING_MODULES):
            return Purpose.MOVING_SHARDS
        if frame.f_code.co_name == "__init__":
            kind = type(frame.f_locals.get("self"))
            if issubclass(kind, torch.nn.Module):
                return Purpose.CONSTRUCTING_MODULE
            if torch.utils.data.Dataset in kind.__mro__:
                return Purpose.LOADING_DATA
        frame = frame.f_back
    return Purpose.UNKNOWN
