"""Initializes a model's weights on the CPU quickly. Drawing them all would take longer than the emulated steps.

The values are drawn as the script asks, but they repeat, so a real run would have others. A storage that holds them is
marked, and the mark follows them through casts and copies. They are not followed onto the emulated GPU.
"""

from __future__ import annotations

import functools
import sys
from types import FrameType
from typing import Any, Callable, Iterable

import torch

from ..patching import wrap
from . import sealing
from .ops import Op, tensors_in

# A prime, so that the rows of a matrix do not all begin at the same place in the pattern.
_DISTINCT_VALUES = 16_381
_MARK = "_sweep_is_patterned"
_COPYING_OPS = {"_to_copy", "clone", "copy_", "_foreach_copy_", "_pin_memory", "cat", "stack", "constant_pad_nd"}
# These compute with weights while a model is being built, as a truncated normal, a weight norm and DoRA do.
# Their results are marked too.
_BUILDING_MODULES = ("torch.nn.init", "torch.nn.utils.", "peft.tuners.")

_has_filled = False  # Until a pattern has been filled in, no op needs to be followed.


def install() -> None:
    """Watches the ways in which values leave a tensor on the CPU without an op."""
    for name in ("numpy", "tolist", "__dlpack__"):
        wrap(torch.Tensor, name, functools.partial(_export, lambda tensor, *_, **__: [tensor]))
    scripted = torch.jit._script.RecursiveScriptModule
    for name in ("save", "save_to_buffer"):
        wrap(scripted, name, functools.partial(_export, lambda module, *_, **__: module.parameters()))
    wrap(torch.serialization, "location_tag", _tag_saved_storage)


def attach_to_safetensors(module: Any) -> None:
    def saved_tensors(tensors: Any = None, *_: Any, **__: Any) -> Iterable[Any]:
        return tensors.values() if isinstance(tensors, dict) else ()

    for name in ("save", "save_file"):
        wrap(module, name, functools.partial(_export, saved_tensors))


def _export(tensors_of: Callable[..., Iterable[Any]], export: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _has_filled and any(map(is_patterned, tensors_of(*args, **kwargs))):
        sealing.before_made_up_value()
    return export(*args, **kwargs)


def _tag_saved_storage(location_tag: Callable[[Any], str], storage: Any) -> str:
    """`torch.save` and `pickle` ask for the location of each storage that they write."""
    if getattr(storage, _MARK, False):
        sealing.before_made_up_value()
    return location_tag(storage)


def is_large_random_fill(op: Op, args: tuple[Any, ...]) -> bool:
    """Only a parameter qualifies. Random data is drawn in full, since its values may decide shapes."""
    if op.name not in ("uniform_", "normal_"):
        return False
    weights = args[0]
    is_parameter = weights.is_cpu and weights.requires_grad and weights.is_leaf
    return bool(is_parameter and weights.is_contiguous() and weights.numel() > _DISTINCT_VALUES)


def fill_with_pattern(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    global _has_filled
    weights, *distribution = args
    flat = weights.detach().view(-1)
    pattern = op.function(flat.new_empty(_DISTINCT_VALUES), *distribution, **kwargs)
    repeats, rest = divmod(len(flat), _DISTINCT_VALUES)
    flat[rest:].view(repeats, _DISTINCT_VALUES).copy_(pattern)
    flat[:rest].copy_(pattern[:rest])
    _has_filled = True
    _set_mark(weights, True)
    return weights


def is_patterned(tensor: Any) -> bool:
    return _has_filled and _has_host_storage(tensor) and getattr(tensor.untyped_storage(), _MARK, False)


def follow(op: Op, arguments: dict[str, Any], outputs: list[Any]) -> None:
    """Called after each op whose outputs are not on the GPU, and before the script gets them."""
    if not _has_filled or sealing.is_sealed():
        return
    inputs = (tensor for name, value in arguments.items() if name not in op.ignored for tensor in tensors_in(value))
    if not any(map(is_patterned, inputs)):
        for output in filter(is_patterned, outputs):  # A checkpoint or a constant has overwritten the weights.
            _set_mark(output, output.nbytes < output.untyped_storage().nbytes())
        return
    is_in_place = bool(outputs) and all(map(is_patterned, outputs))
    if is_in_place or op.name in _COPYING_OPS or _is_called_while_building():
        for output in outputs:
            _set_mark(output, True)
    else:
        sealing.before_made_up_value()


def _is_called_while_building() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(_BUILDING_MODULES):
        frame = frame.f_back
    return frame is not None


def _set_mark(tensor: Any, is_marked: bool) -> None:
    if _has_host_storage(tensor):
        setattr(tensor.untyped_storage(), _MARK, is_marked)


def _has_host_storage(tensor: Any) -> bool:
    return bool(
        isinstance(tensor, torch.Tensor)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )
