"""Makes in an unchanged script the changes that advice tries. `Changes` in src/script/changes.rs asks for them.

Each does what the line that sweep then advises would do, and tells sweep whether it could.
"""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..patching import wrap
from ..timing.recorder import Recorder
from ..torch.loaders import name_of
from . import checkpointing, optimizers, sharding
from .autocast import Autocast
from .models import BeforeCall, watch_models
from .outcome import report_made


def make(changes: dict[str, Any], recorder: Recorder) -> None:
    """It must come before the script's own code."""
    on_call: list[BeforeCall] = []
    if changes["checkpointing"]:
        on_call.append(checkpointing.Checkpointing().before_call)
    if changes["autocast"]:
        on_call.append(Autocast(changes["autocast"]).before_call)
    if changes["fused_optimizer"]:
        optimizers.fuse()
    if changes["8bit_optimizer"]:
        optimizers.keep_state_in_8_bits(recorder)
    if changes["sharding"]:
        sharding.replace_ddp()
    if changes["validation_batch"]:
        _divide_batches(**changes["validation_batch"])
    if on_call:
        watch_models(on_call)


def _divide_batches(data: list[str], divisor: int) -> None:
    sizes: dict[str, int] = {}  # A framework may copy a loader, whose batch must not be divided again.

    def create_loader(initialize: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(loader, *args, **kwargs)
        name = name_of(loader.dataset)
        if name in data and (loader.batch_size or 0) > 1:
            size = sizes.setdefault(name, max(1, loader.batch_size // divisor))
            vars(loader)["batch_size"] = loader.batch_sampler.batch_size = size
            report_made("validation_batch", str(loader.batch_size))

    wrap(torch.utils.data.DataLoader, "__init__", create_loader)
