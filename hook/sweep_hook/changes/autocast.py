"""Runs the forward passes and the loss under autocast."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..patching import wrap
from ..torch.makeup import framework_of_caller
from .outcome import report_made


class Autocast:
    """Nothing shows where a script's loss ends, so autocast is on from a model's call until the backward pass."""

    def __init__(self, precision: str) -> None:
        self._dtype = {"bf16": torch.bfloat16, "f16": torch.float16}[precision]
        wrap(torch.autograd, "backward", self._backward)

    def before_call(self, model: Any, run: Callable[..., Any]) -> Callable[..., Any]:
        report_made("autocast")
        if framework_of_caller() in ("trainer", "accelerate") or hasattr(model, "_is_accelerate_prepared"):
            from accelerate.utils import convert_outputs_to_fp32

            return convert_outputs_to_fp32(torch.autocast("cuda", self._dtype)(run))
        torch.set_autocast_dtype("cuda", self._dtype)
        torch.set_autocast_enabled(True)
        torch.set_autocast_cache_enabled(False)  # Only the end of a `with` block would empty it.
        return run

    def _backward(self, backward: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        was_on = torch.is_autocast_enabled()
        torch.set_autocast_enabled(False)
        backward(*args, **kwargs)
        torch.set_autocast_enabled(was_on)  # A rehearsal may skip the next call of the model.
