"""Describes a call of an op by all that decides its time. src/timing/op.rs reads this, and calibrations store it."""

from __future__ import annotations

from typing import Any

import torch

from ..torch.ops import Op, tensors_in

# These do the same to every tensor of a list, so a list is described as one tensor.
_OF_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_amp_foreach_")
_RATES = {"dropout_p", "dropout"}


def describe_call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> dict[str, Any]:
    arguments, is_of_lists = op.by_name(args, kwargs), op.name.startswith(_OF_LISTS)
    inputs = [it for name, value in arguments.items() for it in _tensors(name, value, is_of_lists)]
    written = [it for name in op.written for it in _tensors(name, arguments.get(name), is_of_lists)]
    outputs = written + (_tensors("", result, is_of_lists) if op.has_new_results else [])
    options = {name: numbers for name, value in arguments.items() if (numbers := _whole_numbers(name, value))}
    description = {"name": op.name, "inputs": inputs, "outputs": outputs, "options": options}
    if "process_group" in arguments:
        options["ranks"] = [torch.distributed.ProcessGroup.unbox(arguments["process_group"]).size()]
    is_cudnn = "conv" in op.name or "cudnn" in op.name
    if inputs and inputs[0]["type"] == "float32" and (is_cudnn or "mm" in op.name):
        options["tf32"] = [int(_uses_tf32(is_cudnn))]
    return description


def describe_kernel(name: str, arguments: Any) -> dict[str, Any]:
    """For a kernel that is no op, of which only the arguments are known."""
    return {"name": name, "inputs": _tensors("", arguments, as_one=False)}


def _tensors(name: str, value: Any, as_one: bool) -> list[dict[str, Any]]:
    tensors = list(tensors_in(value))
    described = [_tensor(name, tensor) for tensor in (tensors[:1] if as_one else tensors)]
    if as_one and tensors:
        described[0].pop("strides", None)
        described[0].update(shape=[sum(tensor.numel() for tensor in tensors)], count=len(tensors))
    return described


def _tensor(name: str, tensor: Any) -> dict[str, Any]:
    if tensor.is_nested or tensor.layout is not torch.strided:
        return _tensor(name, tensor._values() if tensor.is_sparse else tensor.values())
    described = {"name": name, "type": str(tensor.dtype)[len("torch.") :], "shape": list(tensor.shape)}
    if not tensor.is_contiguous():
        described["strides"] = list(tensor.stride())
    if not tensor.is_cuda:
        described["host"] = "pinned" if tensor.dim() and tensor.is_pinned() else "pageable"
    return described


def _whole_numbers(name: str, value: Any) -> list[int]:
    """A rate counts as 1 unless it is 0. Other floats, such as a learning rate, do not change an op's time."""
    if name in _RATES:
        return [int(bool(value))]
    values = value if isinstance(value, (list, tuple)) else [value]
    return [int(it) for it in values if isinstance(it, int) and abs(it) < 1 << 62]


def _uses_tf32(is_cudnn: bool) -> bool:
    """PyTorch refuses to read its older setting once a script has used the newer one."""
    newer = getattr(torch.backends.cudnn, "conv", None) if is_cudnn else torch.backends.cuda.matmul
    precision = getattr(newer, "fp32_precision", None)
    older = torch.backends.cudnn if is_cudnn else torch.backends.cuda.matmul
    return bool(older.allow_tf32) if precision is None else precision == "tf32"
