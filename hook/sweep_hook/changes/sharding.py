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

        layers = [it for it in module.modules() if any(own.dim() > 1 for own in it.parameters(recurse=False))]
        classes = block_classes(module) or list(dict.fromkeys(map(type, layers)))
        # Adapters are sharded apart from the frozen weights around them, as PEFT has FSDP do.
        trained = {it for it in layers if next(it.parameters()).requires_grad}
        adapters = trained if "peft" in type(module).__module__ else set()
        policy, gpu = wrap.CustomPolicy(lambda it: type(it) in classes or it in adapters), torch.cuda.current_device()
        sharded = FullyShardedDataParallel(module, auto_wrap_policy=policy, use_orig_params=True, device_id=gpu)
        report_made("sharding", " ".join(kind.__name__ for kind in classes))
        return sharded

    torch.nn.parallel.DistributedDataParallel.__new__ = staticmethod(shard)  # type: ignore[method-assign,assignment]
