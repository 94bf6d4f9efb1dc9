"""Copies between the host and the emulated GPU that touch no page of the host.

PyTorch converts on the host in a copy that blocks, and on the GPU in one that does not. A copy is changed only where
the GPU's allocations stay the same.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator

import torch

from ... import link
from ...torch.ops import Op
from . import pages
from .callers import Purpose, purpose
from .contents import (
    LARGE_BYTES,
    Contents,
    before_writing,
    contents_of,
    covers_storage,
    holds_weights,
    is_blank,
    mark_as_weights,
    set_contents,
    storage_of,
)


class _Thread(threading.local):
    has_values = True


_thread = _Thread()


def are_weights(source: Any) -> bool:
    """Whether a tensor that is leaving the GPU is a large parameter, or a shard of weights or of their optimizer."""
    is_large = source.is_floating_point() and source.nbytes >= LARGE_BYTES
    is_parameter = isinstance(source, torch.nn.Parameter) or holds_weights(source.untyped_storage())
    return bool(is_large and (is_parameter or purpose() is Purpose.MOVING_SHARDS))


@contextlib.contextmanager
def without_values() -> Iterator[None]:
    """For a copy to the host of values that are not known. The caller has sealed the caches."""
    _thread.has_values = False
    try:
        yield
    finally:
        _thread.has_values = True


def from_host(op: Op, arguments: dict[str, Any]) -> Any:
    """Runs `_to_copy` or `copy_` from the host to a device that keeps no values."""
    name = "src" if op.name == "copy_" else "self"
    source = arguments[name]
    storage = storage_of(source)
    contents = contents_of(storage)
    if (contents is not None or is_blank(storage)) and source.is_contiguous() and not arguments.get("non_blocking"):
        dtype = arguments["self"].dtype if op.name == "copy_" else arguments.get("dtype") or source.dtype
        if dtype != source.dtype:
            converted = torch.empty_strided(source.shape, source.stride(), dtype=dtype, device="cpu")
            arguments = {**arguments, name: converted}
    result = op.function(**arguments)
    if source.nbytes >= LARGE_BYTES and (is_blank(storage) or (contents is not None and not contents.is_present)):
        link.send("left_host", bytes=source.nbytes)
    if contents is not None and contents.is_mapped:
        pages.unload(storage)
    return result


def to_host(op: Op, arguments: dict[str, Any]) -> Any:
    """Runs `_to_copy` or `copy_` from the GPU to the host."""
    is_blocking = not arguments.get("non_blocking")
    if op.name == "copy_":
        source, target = arguments["src"], arguments["self"]
    elif _thread.has_values:
        return op.function(**arguments)
    else:
        source, is_pinned = arguments["self"], not is_blocking or bool(arguments.get("pin_memory"))
        options = {name: arguments.get(name) for name in ("dtype", "memory_format")}
        target = torch.ops.aten.empty_like.default(source, device=torch.device("cpu"), pin_memory=is_pinned, **options)

    storage = storage_of(target)
    if storage is None:
        return target.copy_(source, not is_blocking)
    contents, is_whole = contents_of(storage), covers_storage(target)
    has_nothing_to_lose = is_whole or is_blank(storage) or (contents is not None and contents.is_lost)
    is_skipped = has_nothing_to_lose and not _thread.has_values and target.nbytes >= LARGE_BYTES
    if not (is_skipped and pages.is_private(storage)):
        if is_whole:
            set_contents(storage, None)
        before_writing(storage)
        return target.copy_(source, not is_blocking)

    is_converted_on_gpu = not is_blocking and source.dtype != target.dtype
    if source.shape != target.shape or not source.is_contiguous() or is_converted_on_gpu:
        target.copy_(source, not is_blocking)
    set_contents(storage, Contents(storage.nbytes(), is_made_up=True))
    if are_weights(source):
        mark_as_weights(storage)
    pages.discard(storage)
    return target
