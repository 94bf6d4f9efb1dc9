"""Spares a rehearsal the large tensors on the host whose values mean nothing, and counts the others as work."""

from __future__ import annotations

import math
import mmap
from typing import Any

import torch

from ..emulation import values, weights
from ..torch.ops import Op

_COUNTED = "_sweep_is_counted"
_RANDOM_FLOATS = ("rand", "randn", "rand_like", "randn_like")
_MAP_NORESERVE = 0x4000
# An op takes some tens of microseconds, and so does making this many bytes of data.
_BYTES_PER_OP = 1 << 15
# So does sorting this many entries of a sparse tensor.
_ENTRIES_PER_OP = 1 << 8


def in_place_of(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], is_skipping: bool) -> Any:
    """Zeros that stand for the op's result, or None if it must run."""
    if op.name not in _RANDOM_FLOATS or not is_skipping or kwargs.get("pin_memory"):
        return None
    source = args[0] if isinstance(args[0], torch.Tensor) else None
    shape = args[0] if source is None else source.shape
    is_on_host = str(kwargs.get("device") or getattr(source, "device", "cpu")) == "cpu"
    if not is_on_host or math.prod(shape) <= values.MAX_FLOAT_VALUES:
        return None
    dtype: Any = kwargs.get("dtype") or getattr(source, "dtype", torch.get_default_dtype())
    zeros = _untouched_zeros(shape, dtype)  # Drawing a batch of images would take far longer than the skipped step.
    setattr(zeros.untyped_storage(), _COUNTED, True)
    return zeros


def _untouched_zeros(shape: Any, dtype: Any) -> Any:
    """They take no pages until they are written to."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=dtype).resize_(shape)


def work_for_sorting(sparse: Any) -> int:
    """The host sorts the indices of a tensor that is coalesced, even one on the emulated GPU."""
    return int(sparse._nnz() // _ENTRIES_PER_OP)


def work_for(tensor: Any) -> int:
    """What the script does on the host is taken to be in proportion to the data that comes of it."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.nbytes < _BYTES_PER_OP:
        return 0
    storage = tensor.untyped_storage()
    if getattr(storage, _COUNTED, False) or values.is_unchanging(tensor) or weights.holds_weights(storage):
        return 0
    setattr(storage, _COUNTED, True)
    return int(tensor.nbytes // _BYTES_PER_OP)
