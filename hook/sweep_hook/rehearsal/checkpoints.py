"""Lets a rehearsal save checkpoints that take no disk. They load again, with weights that mean nothing."""

from __future__ import annotations

import json
import os
import struct
import sys
from typing import Any, Callable

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..patching import on_import, wrap
from .stand_ins import is_plain

# A smaller tensor may be a count or the state of a generator, which the script may need again.
_LARGEST_KEPT_BYTES = 1 << 13

# Each returns whether checkpoints are being rehearsed, and begins the activity if so.
OnSave = Callable[[], bool]


def install(on_save: OnSave) -> None:
    def save(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not on_save():
            return save(*args, **kwargs)
        reduce = torch.Tensor.__reduce_ex__
        torch.Tensor.__reduce_ex__ = lambda tensor, protocol: _reduce_hollow(reduce, tensor, protocol)  # type: ignore[method-assign]
        try:
            return save(*args, **kwargs)
        finally:
            torch.Tensor.__reduce_ex__ = reduce  # type: ignore[method-assign]

    def save_file(save: Callable[..., None], tensors: dict[str, Any], filename: Any, metadata: Any = None) -> None:
        return _save_sparse(tensors, filename, metadata) if on_save() else save(tensors, filename, metadata)

    def save_shards(save: Callable[..., Any], state_dict: Any, storage_writer: Any, *args: Any, **kwargs: Any) -> Any:
        """The one emulated rank has too few shards for a checkpoint that PyTorch would accept."""
        if not on_save():
            return save(state_dict, storage_writer, *args, **kwargs)
        os.makedirs(getattr(storage_writer, "path", "."), exist_ok=True)
        return sys.modules["torch.distributed.checkpoint.metadata"].Metadata({})

    on_import("torch.distributed.checkpoint.state_dict_saver", lambda it: wrap(it, "_save_state_dict", save_shards))
    wrap(torch.serialization, "save", save)
    torch.save = torch.serialization.save
    on_import("safetensors.torch", lambda module: wrap(module, "save_file", save_file))


def _reduce_hollow(reduce: Callable[..., Any], tensor: Any, protocol: int) -> Any:
    """Pickles one element, repeated to the tensor's shape."""
    if not is_plain(tensor) or tensor.is_quantized or tensor.nbytes <= _LARGEST_KEPT_BYTES:
        return reduce(tensor, protocol)
    with _disable_current_modes(), torch._C.DisableTorchFunctionSubclass():
        return reduce(torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape), protocol)


def _save_sparse(tensors: dict[str, Any], filename: Any, metadata: Any) -> None:
    """Writes the header of a safetensors file, and leaves a hole for the data."""
    from safetensors.torch import _TYPES

    type_names = {dtype: name for name, dtype in _TYPES.items()}
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": type_names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        if file.name != os.devnull:  # `originals.py` may have put that in the place of a real checkpoint.
            file.truncate(file.tell() + end)
