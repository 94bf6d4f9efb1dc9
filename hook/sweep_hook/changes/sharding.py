"""Gives a script FSDP where it asks for DistributedDataParallel."""

from __future__ import annotations

from typing import Any

import torch

from .models import block_classes
from .outcome import report_made


def replace_ddp() -> None:
    """The first FSDP serves, since it has DDP's `module` and `no_sync`, and keeps an optimizer's parameters valid."""

    def shard(_: type, module: Any, *args: Any, **kwargs: Any) -> Any:
        from torch.distributed.fsdp import FullyShardedDataParallel, wrap

        classes = block_classes(module)
        policy, gpu = wrap.ModuleWrapPolicy(classes), torch.cuda.current_device()
        sharded = FullyShardedDataParallel(module, auto_wrap_policy=policy, use_orig_params=True, device_id=gpu)
        report_made("sharding", " ".join(kind.__name__ for kind in classes))
        return sharded

    torch.nn.parallel.DistributedDataParallel.__new__ = staticmethod(shard)  # type: ignore[method-assign,assignment]
