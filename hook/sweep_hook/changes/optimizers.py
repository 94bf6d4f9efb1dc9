"""Changes Adam and AdamW."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import torch

from ..patching import wrap
from ..timing.recorder import Recorder
from .outcome import report_made

# bitsandbytes keeps the state of a smaller parameter in f32, and otherwise one scale for each block of values.
_FEWEST_VALUES = 4096
_BLOCK_VALUES = 256


def fuse() -> None:
    def create(initialize: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(optimizer, *args, **{**kwargs, "fused": True, "foreach": None})
        report_made("fused_optimizer", type(optimizer).__name__)

    for kind in (torch.optim.Adam, torch.optim.AdamW):
        wrap(kind, "__init__", create)


def keep_state_in_8_bits(recorder: Recorder) -> None:
    for kind in (torch.optim.Adam, torch.optim.AdamW):
        wrap(kind, "_init_group", functools.partial(_update_as_bitsandbytes, recorder))


def _update_as_bitsandbytes(
    recorder: Recorder, _: object, optimizer: Any, group: dict[str, Any], /, *lists: Any, **more: Any
) -> bool:
    """It has that library's state and its kernel for each parameter, and does without the library.

    The lists that it should fill stay empty, so that PyTorch's own update has nothing to do.
    """
    report_made("8bit_optimizer", type(optimizer).__name__)
    for parameter in (it for it in group["params"] if it.grad is not None):
        state, values = optimizer.state[parameter], parameter.numel()
        if not state:
            is_small = values < _FEWEST_VALUES
            state["step"] = torch.zeros(())
            for moment in ("1", "2"):
                state[f"state{moment}"] = torch.zeros_like(parameter, dtype=torch.float32 if is_small else torch.uint8)
                if not is_small:
                    state[f"absmax{moment}"] = torch.zeros(math.ceil(values / _BLOCK_VALUES), device=parameter.device)
        written = [parameter, state["state1"], state["state2"]]
        recorder.add_extension([*written, parameter.grad], written)
        torch.cuda.synchronize()
    return False
