"""Decides which ops on the host are deferred."""

from __future__ import annotations

import math
from typing import Any

import torch

from ...torch.ops import Op, tensors_in
from . import deferred, pages
from .callers import Purpose, purpose
from .contents import (
    LARGE_BYTES,
    contents_of,
    covers_storage,
    holds_weights,
    is_blank,
    is_made_up,
    is_plain,
    mark_as_weights,
    storage_of,
    take_spare_pages,
)

_COPYING_OPS = {"_to_copy", "clone", "copy_", "_pin_memory", "cat", "stack", "constant_pad_nd", "repeat"}
_FACTORIES = {"zeros", "ones", "full", "rand", "randn", "normal"}
# A module's constructor fills a tensor before it is known to be a parameter. One with fewer values is filled at once.
_MIN_UNKNOWN_VALUES = 1 << 18


def is_large_factory(op: Op, args: tuple[Any, ...]) -> bool:
    """Whether the op makes many values from a shape alone."""
    if op.name not in _FACTORIES:
        return False
    shape = args[-1 if op.name == "normal" else 0]
    return isinstance(shape, (list, tuple)) and math.prod(shape) >= _MIN_UNKNOWN_VALUES


def defer_if_possible(op: Op, arguments: dict[str, Any]) -> Any:
    """The result of an op whose outputs are on the host, or NotImplemented if it must run."""
    written = [tensor for name in op.written for tensor in tensors_in(arguments.get(name))]
    read = [tensor for name, value in arguments.items() if name not in op.ignored for tensor in tensors_in(value)]
    if any(storage_of(tensor) is None or tensor.is_complex() or tensor.is_neg() for tensor in written + read):
        return NotImplemented
    caller = purpose()
    is_into_weights = bool(written) and all(holds_weights(tensor.untyped_storage()) for tensor in written)
    if caller is Purpose.LOADING_DATA or not all(map(_can_be_left_empty, written)):
        return NotImplemented

    if is_into_weights:
        is_wanted = any(map(_is_absent, written + read)) or all(tensor.nbytes >= LARGE_BYTES for tensor in written)
    elif not read:
        is_wanted = _is_fill_of_weights(arguments, written, caller)
    else:
        is_wanted = _is_worth_deferring(op, written, read, caller)
    if not is_wanted:
        return NotImplemented

    partly_written = [tensor for tensor in written if not covers_storage(tensor)]
    if any(_holds_values(tensor) and tensor.untyped_storage().nbytes() >= LARGE_BYTES for tensor in partly_written):
        return NotImplemented
    costly = [tensor for tensor in read if _holds_values(tensor) and _bytes_to_copy(tensor) >= LARGE_BYTES]
    if not costly:
        result = deferred.defer(op, arguments, can_keep_operands=True)
        if caller is Purpose.INITIALIZING_WEIGHTS and op.is_random and isinstance(result, torch.Tensor):
            mark_as_weights(result.untyped_storage())
        return result
    # Keeping a copy of the operands would take as many pages as running the op does.
    empty_bytes = sum(tensor.untyped_storage().nbytes() for tensor in written if not _holds_values(tensor))
    if is_into_weights and not take_spare_pages(empty_bytes):
        return deferred.defer(op, arguments, can_keep_operands=False)
    return NotImplemented


def _is_fill_of_weights(arguments: dict[str, Any], written: list[Any], caller: Purpose) -> bool:
    """For an op that reads no values, and does not write to known weights."""
    like = next(iter(written), arguments.get("self"))
    dtype: Any = arguments.get("dtype") or getattr(like, "dtype", torch.get_default_dtype())
    count = math.prod(arguments.get("size", ()) if like is None else arguments.get("size", like.shape))
    if not dtype.is_floating_point or count * dtype.itemsize < LARGE_BYTES:
        return False
    if like is not None and not is_plain(like):
        return False
    if like is not None and (
        isinstance(like, torch.nn.Parameter) or holds_weights(storage_of(like)) or is_made_up(like)
    ):
        return True
    return caller is Purpose.INITIALIZING_WEIGHTS or (
        caller is Purpose.CONSTRUCTING_MODULE and count >= _MIN_UNKNOWN_VALUES
    )


def _is_worth_deferring(op: Op, written: list[Any], read: list[Any], caller: Purpose) -> bool:
    """For an op that reads values, and does not write to known weights."""
    if caller is Purpose.INITIALIZING_WEIGHTS and any(map(_is_absent, read)):
        return True
    is_elementwise = torch.Tag.pointwise in op.function.tags or op.name.startswith("_foreach_")
    if not (is_elementwise or op.name in _COPYING_OPS or written):
        return False
    absent = list(filter(_is_absent, read))
    return any(map(is_made_up, absent)) or (bool(absent) and all(map(_may_be_weights, absent)))


def _may_be_weights(tensor: Any) -> bool:
    """A file may hold weights or data. Integers are taken for data, and so is a part of a tensor, such as a sample."""
    if tensor.nbytes < LARGE_BYTES:
        return False
    return holds_weights(tensor.untyped_storage()) or (tensor.is_floating_point() and covers_storage(tensor))


def _is_absent(tensor: Any) -> bool:
    """Whether its values are deferred, lost or in a file, or it is a parameter that was never filled."""
    storage = tensor.untyped_storage()
    return holds_weights(storage) if is_blank(storage) else not _holds_values(tensor)


def _holds_values(tensor: Any) -> bool:
    storage = tensor.untyped_storage()
    contents = contents_of(storage)
    return not is_blank(storage) if contents is None else contents.is_present and not contents.is_mapped


def _can_be_left_empty(tensor: Any) -> bool:
    storage = tensor.untyped_storage()
    return pages.is_private(storage) or not (is_blank(storage) or _holds_values(tensor))


def _bytes_to_copy(tensor: Any) -> int:
    return int(min(tensor.nbytes, tensor.untyped_storage().nbytes()))
