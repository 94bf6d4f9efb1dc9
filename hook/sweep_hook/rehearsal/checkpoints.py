"""Makes all of a rehearsal's checkpoints hollow, so that they take no disk."""

from __future__ import annotations

import os
import sys
from typing import Any, Callable

import torch
from torch.utils._pytree import tree_leaves

from ..emulation.weights import saving
from ..patching import on_import, wrap


def install(on_save: Callable[[], bool]) -> None:
    """`on_save` returns whether checkpoints are being rehearsed, and begins the activity if so."""

    def save_shards(save: Callable[..., Any], state_dict: Any, storage_writer: Any, *args: Any, **kwargs: Any) -> Any:
        """The one emulated rank has too few shards for a checkpoint that PyTorch would accept."""
        if not on_save():
            return save(state_dict, storage_writer, *args, **kwargs)
        saving.note_written(it for it in tree_leaves(state_dict) if isinstance(it, torch.Tensor))
        os.makedirs(getattr(storage_writer, "path", "."), exist_ok=True)
        return sys.modules["torch.distributed.checkpoint.metadata"].Metadata({})

    on_import("torch.distributed.checkpoint.state_dict_saver", lambda it: wrap(it, "_save_state_dict", save_shards))
    saving.on_save.append(on_save)
