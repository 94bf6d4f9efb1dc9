"""Saves hollow checkpoints, which take neither memory nor disk. They load again, with zeros for the weights."""

from __future__ import annotations

import ctypes
import json
import os
import struct
from typing import Any, Callable, Iterable

import torch

from ...patching import wrap
from .. import sealing
from .contents import (
    SPARE_BYTES,
    before_reading,
    contents_of,
    holds_weights,
    is_blank,
    is_made_up,
    is_plain,
    storage_of,
    unobserved,
)

# A smaller tensor may be a count or the state of a generator, which the script may need again.
_LARGEST_KEPT_BYTES = 1 << 13
# The values of a tensor of floats on the GPU are not known if it has more than this.
_MAX_KNOWN_VALUES = 1 << 20

# A rehearsal adds a function here. It is called once for each checkpoint, and says whether all of it is to be hollow.
on_save: list[Callable[[], bool]] = []
on_written: list[Callable[[int], None]] = []  # Each is told how many bytes a real run would have written of such a one.


def install() -> None:
    wrap(torch.serialization, "save", _save)
    torch.save = torch.serialization.save


def attach_to_safetensors(module: Any) -> None:
    wrap(module, "save", _serialize)
    wrap(module, "save_file", _save_file)


def _is_all_hollow() -> bool:
    return any(is_hollow() for is_hollow in on_save)


def note_written(tensors: Iterable[Any]) -> None:
    for listener in on_written:
        listener(sum(tensor.numel() * tensor.element_size() for tensor in tensors))


def _can_be_left_out(tensor: Any) -> bool:
    """Whether it holds made-up values, or weights that are not in memory. Data is always saved."""
    if not isinstance(tensor, torch.Tensor) or not is_plain(tensor) or tensor.nbytes <= _LARGEST_KEPT_BYTES:
        return False
    if tensor.is_cuda:
        return bool(tensor.is_floating_point() and tensor.numel() > _MAX_KNOWN_VALUES)
    storage = storage_of(tensor)
    return is_made_up(tensor) or (holds_weights(storage) and (is_blank(storage) or contents_of(storage) is not None))


def _save(save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Outside a rehearsal, the weights of a small model are saved whole."""
    is_all_hollow, weights_bytes = _is_all_hollow(), 0
    reduce = torch.Tensor.__reduce_ex__

    def reduce_or_leave_out(tensor: Any, protocol: int) -> Any:
        nonlocal weights_bytes
        if is_all_hollow:
            note_written([tensor])
            is_hollow = is_plain(tensor) and not tensor.is_meta and tensor.nbytes > _LARGEST_KEPT_BYTES
        elif is_hollow := _can_be_left_out(tensor):
            weights_bytes += tensor.nbytes
            if is_hollow := weights_bytes > SPARE_BYTES:
                sealing.before_made_up_value()
        if not is_hollow:
            return reduce(tensor, protocol)
        with unobserved():  # One element is pickled, repeated to the tensor's shape.
            return reduce(torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape), protocol)

    torch.Tensor.__reduce_ex__ = reduce_or_leave_out  # type: ignore[method-assign]
    try:
        save(*args, **kwargs)
    finally:
        torch.Tensor.__reduce_ex__ = reduce  # type: ignore[method-assign]


def _serialize(serialize: Callable[..., Any], /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """safetensors reads the tensors by their addresses."""
    for tensor in tensors.values() if isinstance(tensors, dict) else ():
        if isinstance(tensor, torch.Tensor):
            before_reading(storage_of(tensor))
    return serialize(tensors, *args, **kwargs)


def _save_file(save: Callable[..., None], /, tensors: Any, filename: Any, metadata: Any = None) -> None:
    if _is_all_hollow():
        note_written(tensors.values())
        return _save_sparse(tensors, set(tensors), filename, metadata)
    weights = {name for name in tensors if _can_be_left_out(tensors[name])} if isinstance(tensors, dict) else set()
    if sum(tensors[name].nbytes for name in weights) <= SPARE_BYTES:
        _serialize(save, tensors, filename, metadata)
    else:
        sealing.before_made_up_value()
        _save_sparse(tensors, weights, filename, metadata)


def _save_sparse(tensors: dict[str, Any], left_out: set[str], filename: Any, metadata: Any) -> None:
    """Writes a safetensors file with holes for some of its tensors."""
    from safetensors.torch import _TYPES

    type_names = {dtype: name for name, dtype in _TYPES.items()}
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": type_names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        data_start = file.write(struct.pack("<Q", len(text)) + text)
        for name in tensors.keys() - left_out:
            tensor = tensors[name].cpu().contiguous()
            before_reading(storage_of(tensor))
            file.seek(data_start + header[name]["data_offsets"][0])
            file.write((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
        if file.name != os.devnull:  # A rehearsal may have put that in the place of a real checkpoint.
            file.truncate(data_start + end)
