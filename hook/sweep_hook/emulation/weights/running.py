"""Runs an op in any thread so that deferred values are computed before it reads them, or defers the op too."""

from __future__ import annotations

import threading
from typing import Any, Callable

import torch
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...patching import wrap
from ...torch import ops
from ...torch.ops import Op, tensors_in
from . import choice, pages, transfers
from .callers import Purpose, purpose
from .contents import (
    LARGE_BYTES,
    before_reading,
    before_writing,
    contents_of,
    covers_storage,
    holds_weights,
    is_blank,
    is_made_up,
    is_plain,
    mark_as_blank,
    mark_as_weights,
    set_contents,
    storage_of,
)


def install() -> None:
    """A mode holds only in its own thread, and libraries load checkpoints in pools of threads."""
    wrap(threading.Thread, "_bootstrap_inner", _run_under_mode)


def run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Stands for `op.function(*args, **kwargs)`."""
    is_noted = _has_noted_storage(args) | (bool(kwargs) and _has_noted_storage(tuple(kwargs.values())))
    if is_noted and op.is_composite:  # Under `torch.inference_mode`, even `to` and `contiguous` arrive whole.
        return _run_under_mode(op.run_kernel, ops.COMPOSITE, args, kwargs)
    if op.sets_no_values:
        return _run_without_values(op, args, kwargs, is_noted)
    is_copy = op.name in ("_to_copy", "copy_")
    device = kwargs.get("device")
    is_onto_host = device is not None and device.type == "cpu"
    is_from_gpu = is_copy and getattr(args[1 if op.name == "copy_" else 0], "is_cuda", False)
    is_copy_to_host = is_from_gpu and (is_onto_host or args[0].is_cpu) and all(map(is_plain, tensors_in(args)))
    is_fill = is_onto_host and (choice.is_large_factory(op, args) or op.name.endswith("_like"))
    # A mode that lies below this one is the compiler's, and makes fake tensors.
    if not (is_noted or is_fill or is_copy_to_host) or torch._C._len_torch_dispatch_stack():
        return op.function(*args, **kwargs)

    arguments = op.by_name(args, kwargs)
    if is_copy_to_host:
        return transfers.to_host(op, arguments)
    if device is None:
        first = next(tensors_in(args), None)
        is_onto_host = first is None or first.is_cpu
    if is_copy and not is_onto_host:
        return transfers.from_host(op, arguments)
    if op.name == "_foreach_copy_" and not any(target.is_cpu for target in args[0]):
        return op.function(*args, **kwargs)
    if _is_of_several_on_host(op, args):
        return _run_one_by_one(op, args, kwargs)
    result = choice.defer_if_possible(op, arguments) if is_onto_host or op.name == "_pin_memory" else NotImplemented
    return _run_on_values(op, arguments) if result is NotImplemented else result


def _has_noted_storage(values: Any) -> bool:
    """Also notes which storages belong to parameters, since `parameter.data` and other views do not show that."""
    is_noted = False
    for value in values:
        if isinstance(value, torch.Tensor):
            storage = storage_of(value) if value.is_cpu else None
            if storage is not None:
                if isinstance(value, torch.nn.Parameter) and storage.nbytes() >= LARGE_BYTES:
                    mark_as_weights(storage)
                is_noted |= holds_weights(storage) or is_blank(storage) or contents_of(storage) is not None
        elif type(value) is list:
            is_noted |= _has_noted_storage(value)
    return is_noted


def _is_of_several_on_host(op: Op, args: tuple[Any, ...]) -> bool:
    """Whether it is an optimizer's op that does the same for each place in its lists. `scalars` may be a tensor."""
    if not op.name.startswith(("_foreach_", "_fused_")) or "out" in op.written:
        return False
    if type(args[0]) is not list or len(args[0]) < 2:
        return False
    are_lists_alike = all(len(value) in (0, len(args[0])) for value in args if type(value) is list)
    has_packed_scalars = any(isinstance(value, torch.Tensor) and value.dim() for value in args)
    has_one_result = len(op.function._schema.returns) <= 1
    return are_lists_alike and has_one_result and not has_packed_scalars and all(it.is_cpu for it in tensors_in(args))


def _run_one_by_one(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One small tensor that holds its values would otherwise keep all the large ones from being deferred."""
    results = [
        run(op, tuple(value[index : index + 1] if type(value) is list else value for value in args), kwargs)
        for index in range(len(args[0]))
    ]
    return None if results[0] is None else list(tensors_in(results))


def _run_without_values(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], is_noted: bool) -> Any:
    if is_noted and op.name in ("resize_", "resize_as_") and args[0].is_cpu:
        before_reading(args[0].untyped_storage())
        set_contents(args[0].untyped_storage(), None)
    if op.name == "detach" and isinstance(args[0], torch.nn.Parameter) and args[0].is_cuda and is_plain(args[0]):
        mark_as_weights(args[0].untyped_storage())  # A state dict is made in this way.
    result = op.function(*args, **kwargs)
    if "empty" in op.name and not op.written and storage_of(result) is not None and result.nbytes >= LARGE_BYTES:
        mark_as_blank(result.untyped_storage())
    return result


def _run_on_values(op: Op, arguments: dict[str, Any]) -> Any:
    def on_host(names: Any) -> list[Any]:
        return [it for name in names for it in tensors_in(arguments.get(name)) if storage_of(it) is not None]

    read = on_host(name for name in arguments if name not in op.ignored)
    if op.name == "_local_scalar_dense" and read and is_made_up(read[0]) and purpose() is Purpose.INITIALIZING_WEIGHTS:
        return torch.zeros(
            (), dtype=read[0].dtype, device="cpu"
        ).item()  # A fill asks if any value must be drawn again.
    for tensor in read:
        before_reading(tensor.untyped_storage())
    for name in op.written:
        for tensor in on_host([name]):
            if name in op.ignored and covers_storage(tensor):
                set_contents(tensor.untyped_storage(), None)
            before_writing(tensor.untyped_storage())
    result = op.function(**arguments)
    for tensor in read:
        contents = contents_of(tensor.untyped_storage())
        if contents is not None and contents.is_mapped and holds_weights(tensor.untyped_storage()):
            pages.unload(tensor.untyped_storage())
    return result


def _run_under_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    torch._C._push_on_torch_dispatch_stack(_mode)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


class _Mode(TorchDispatchMode):
    """It sees the ops that the tracker does not. Like the tracker, it must not keep torch.compile from compiling."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @_disable_dynamo
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if FakeTensor in types or FunctionalTensor in types or not isinstance(function, torch._ops.OpOverload):
            return function(*args, **(kwargs or {}))
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A subclass such as DTensor runs first, and calls ops on ordinary tensors.
        return run(ops.describe(function), args, kwargs or {})


_mode = _Mode()
