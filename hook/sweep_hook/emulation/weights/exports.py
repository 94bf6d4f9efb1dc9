"""Computes deferred values before they leave a tensor on the host without an op."""

from __future__ import annotations

import functools
import gc
import itertools
import types
from typing import Any, Callable, Iterable

import torch

from ...patching import on_import, wrap
from ...torch.ops import tensors_in
from .contents import before_reading, before_writing, contents_of, fill_in, holds_weights, storage_of

# How far a data set is searched for tensors: through how many references, and how many objects at each.
_SEARCH_DEPTH = 6
_SEARCH_WIDTH = 1000


def install() -> None:
    for owner, name, exported in (
        (torch.Tensor, "tolist", _first),
        (torch._tensor_str, "_str", _first),
        (torch.jit._script.RecursiveScriptModule, "save", _state_of_module),
        (torch.jit._script.RecursiveScriptModule, "save_to_buffer", _state_of_module),
    ):
        wrap(owner, name, functools.partial(_read, exported))
    for owner, name in ((torch.Tensor, "numpy"), (torch.Tensor, "__dlpack__"), (torch.utils.dlpack, "to_dlpack")):
        wrap(owner, name, _share_tensor)
    wrap(torch, "to_dlpack", _share_tensor)
    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        wrap(torch.UntypedStorage, name, _share_storage)
    wrap(torch.serialization, "location_tag", _tag_saved_storage)
    wrap(torch.utils.data.dataloader._MultiProcessingDataLoaderIter, "__init__", _start_workers)
    # The class is in the first of these modules in PyTorch 2.4.
    for module in ("torch._inductor.codecache", "torch._inductor.output_code"):
        on_import(module, _attach_to_compiler)


def _first(tensor: Any, *_: Any, **__: Any) -> Iterable[Any]:
    return [tensor]


def _state_of_module(module: Any, *_: Any, **__: Any) -> Iterable[Any]:
    return itertools.chain(module.parameters(), module.buffers())


def _read(tensors_of: Callable[..., Iterable[Any]], read: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for tensor in tensors_of(*args, **kwargs):
        before_reading(storage_of(tensor))
    return read(*args, **kwargs)


def _share_tensor(share: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    _before_sharing(storage_of(tensor))
    return share(tensor, *args, **kwargs)


def _share_storage(share: Callable[..., Any], storage: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch copies the values into shared memory by an op, which must not be deferred."""
    _before_sharing(storage)
    return share(storage, *args, **kwargs)


def _before_sharing(storage: Any) -> None:
    """Whoever gets the address may read and write at any time."""
    if storage is not None:
        before_reading(storage)
        before_writing(storage)


def _tag_saved_storage(location_tag: Callable[[Any], str], storage: Any) -> str:
    """`torch.save` and `pickle` ask for the location of each storage that they write."""
    before_reading(storage)
    return location_tag(storage)


def _attach_to_compiler(module: Any) -> None:
    """A compiled graph reads and writes its inputs by their addresses."""

    def call(run: Callable[..., Any], graph: Any, inputs: Any) -> Any:
        for tensor in tensors_in(inputs):
            if contents_of(storage_of(tensor)) is not None:
                _before_sharing(tensor.untyped_storage())
        return run(graph, inputs)

    graph = getattr(module, "CompiledFxGraph", None)
    if getattr(graph, "__module__", None) == module.__name__:
        wrap(graph, "__call__", call)


def _start_workers(start: Callable[..., None], iterator: Any, loader: Any) -> None:
    """Computes a data set's tensors before the workers are forked. Each would otherwise compute a copy of its own."""
    found = [loader.dataset]
    for _ in range(_SEARCH_DEPTH):
        found = [it for it in gc.get_referents(*found) if not issubclass(type(it), (type, types.ModuleType))]
        del found[_SEARCH_WIDTH:]
        for storage in (storage_of(it) for it in found if type(it) is torch.Tensor):
            if not holds_weights(storage):
                fill_in(storage)
    start(iterator, loader)
