"""Finds a script's models as it calls them, and the repeated blocks in them."""

from __future__ import annotations

import collections
from typing import Any, Callable, Iterator

import torch
from torch import nn

from ..patching import wrap

# Such a function gets a module that the script calls, and the function that runs it. It returns the one to run instead.
BeforeCall = Callable[[Any, Callable[..., Any]], Callable[..., Any]]


def watch_models(listeners: list[BeforeCall]) -> None:
    depth = 0

    def call(run: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        is_inner = torch.compiler.is_compiling() or depth > 0 or torch._C._current_graph_task_id() != -1
        if is_inner or next(module.parameters(), None) is None:
            return run(module, *args, **kwargs)
        for listener in listeners:
            run = listener(module, run)
        depth += 1
        try:
            return run(module, *args, **kwargs)
        finally:
            depth -= 1

    wrap(nn.Module, "_call_impl", call)


def block_classes(model: nn.Module) -> list[type]:
    """The classes of the outermost modules that occur several times, other than mere stacks of such modules."""
    for least_weights in (2, 1):
        counts = collections.Counter(type(it) for it in model.modules() if _is_block(it, least_weights))
        repeated = {kind for kind, count in counts.items() if count > 1}
        found = collections.Counter(map(type, _outermost(model, repeated, least_weights)))
        if sum(found.values()) > 1:
            return list(found)
    return []


def _is_block(module: nn.Module, least_weights: int) -> bool:
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)) or next(module.children(), None) is None:
        return False
    return sum(parameter.dim() > 1 for parameter in module.parameters()) >= least_weights


def _outermost(module: nn.Module, repeated: set[type], least_weights: int) -> Iterator[nn.Module]:
    for child in module.children():
        if type(child) in repeated and _is_block(child, least_weights) and not _is_stack(child, repeated):
            yield child
        else:
            yield from _outermost(child, repeated, least_weights)


def _is_stack(module: nn.Module, repeated: set[type]) -> bool:
    """Whether it is a list of blocks, has one, or has a block of its own class."""
    lists = [it for it in (module, *module.children()) if isinstance(it, (nn.Sequential, nn.ModuleList))]
    listed = [child for it in lists for child in it.children() if type(child) in repeated and _is_block(child, 2)]
    is_recursive = any(type(it) is type(module) and _is_block(it, 2) for it in list(module.modules())[1:])
    return len(listed) > (0 if isinstance(module, nn.Sequential) else 1) or is_recursive
