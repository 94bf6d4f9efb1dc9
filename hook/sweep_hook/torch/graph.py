"""Reads facts about a model from the autograd graph of its loss, which needs no hook on any module."""

from __future__ import annotations

import math
from typing import Any

# The ops inside a compiled or checkpointed region are not in the graph.
_OPAQUE_NODES = ("CompiledFunction", "CheckpointFunction")


def nodes_of(loss: Any) -> set[Any]:
    nodes = set()
    pending = [getattr(loss, "grad_fn", None)]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending.extend(source for source, _ in node.next_functions)
    return nodes


def precision_of(nodes: set[Any]) -> str | None:
    """The narrowest floating-point type in the graph: "bf16", "f16" or "f32". None if that cannot be told."""
    try:
        dtypes = {str(output.dtype) for node in nodes for output in node._input_metadata}
    except (AttributeError, RuntimeError):  # `_input_metadata` is private, and older versions lack it.
        return None
    if "torch.bfloat16" in dtypes:
        return "bf16"
    if "torch.float16" in dtypes:
        return "f16"
    has_opaque_node = any(name in node.name() for node in nodes for name in _OPAQUE_NODES)
    return "f32" if dtypes == {"torch.float32"} and not has_opaque_node else None


def needs_two_samples(nodes: set[Any], batch_size: int) -> bool:
    """Whether a batch norm in training mode gets one value for each channel from each of `batch_size` samples.

    Such a layer rejects a batch of a single sample. One that sees an image's pixels or a sequence does not.
    """
    for node in nodes:
        if "BatchNorm" not in node.name() or not getattr(node, "_saved_training", False):
            continue
        try:
            shape = node._input_metadata[0].shape
        except (AttributeError, RuntimeError):
            continue
        if shape[0] == batch_size and math.prod(shape[2:]) == 1:
            return True
    return False
