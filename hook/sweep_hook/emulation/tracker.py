"""Sees every op that the script calls, and notes where the values of its outputs could be had from."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import torch
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..patching import on_import, wrap
from ..torch import ops
from ..torch.ops import Op, tensors_in
from . import decoding, derivation, library, reads, reporting, values, weights
from .calls import Call

_FIRST_CUDNN_WITH_WORKSPACE_SIZES = 90800

# Handlers for ops whose schemas do not tell what they write, by namespace. Each runs the op, and returns its result.
Handler = Callable[[Op, "tuple[Any, ...]", "dict[str, Any]"], Any]
handlers: dict[str, Handler] = {}
# Each is called after every op, with its arguments and its result.
listeners: list[Callable[[Op, tuple[Any, ...], dict[str, Any], Any], None]] = []


def install() -> None:
    # Entering the mode the usual way would tell torch.compile to leave the script uncompiled.
    torch._C._push_on_torch_dispatch_stack(_tracker)
    # `torch.tensor(data, device="cuda")` then copies its data with an op that the tracker sees.
    torch._C._set_only_lift_cpu_tensors(True)
    wrap(torch._tensor_str, "_str_intern", _format_tensor)
    decoding.install()
    on_import("torch._inductor.constant_folding", lambda module: wrap(module.ConstantFolder, "run", _fold_constants))


def _format_tensor(format_tensor: Callable[..., str], tensor: Any, *args: Any, **kwargs: Any) -> str:
    """Printing turns all modes off, and would then read zeros even from a tensor whose values are known."""
    is_plain = values.is_followed(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    is_known = is_plain and values.operand_of(tensor).certainty.is_true_of_real_run()
    with seeing_inner_ops() if is_known else contextlib.nullcontext():
        return format_tensor(tensor, *args, **kwargs)


def _fold_constants(fold: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch.compile turns all modes off, computes a graph's constants on the GPU, and reads them back."""
    with seeing_inner_ops():
        return fold(*args, **kwargs)


@contextlib.contextmanager
def seeing_inner_ops() -> Iterator[None]:
    """For code that runs with the tracker turned off, as the ops inside another op do."""
    torch._C._push_on_torch_dispatch_stack(_tracker)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


class _Tracker(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The decorator below has the same effect, also in the versions of PyTorch that do not ask this."""
        return False

    @_disable_dynamo
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if FakeTensor in types or FunctionalTensor in types or not isinstance(function, torch._ops.OpOverload):
            return function(*args, **kwargs)
        for kind in types:
            if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return NotImplemented  # A subclass such as DTensor runs first, and calls ops on ordinary tensors.
        op = ops.describe(function)
        if op.is_composite and all(it.layout is torch.strided and not it.is_nested for it in tensors_in(args)):
            with seeing_inner_ops():
                return op.run_kernel(ops.COMPOSITE, args, kwargs)
        # A view of a sparse tensor may have indices of its own.
        if op.sets_no_values and getattr(args[0], "layout", torch.strided) is torch.strided:
            result = weights.run(op, args, kwargs)
            if op.is_uninitialized and values.is_followed(result):
                values.mark_as_blank(result)
        else:
            result = handlers.get(function.namespace, run_and_record)(op, args, kwargs)
        for listener in listeners:
            listener(op, args, kwargs, result)
        return result


_tracker = _Tracker()  # PyTorch 2.4 crashes on a mode to which only its stack refers.


def run_and_record(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    running = reads.running
    outer = running.op, running.answer, running.has_read_made_up_value
    running.op, running.answer, running.has_read_made_up_value = op, None, False
    try:
        result = _run(op, args, kwargs)
        reads.after_op(result)
    finally:
        running.op, running.answer, running.has_read_made_up_value = outer
    record(op, args, kwargs, result)
    return result


def _run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    run = functools.partial(weights.run, op, args, kwargs)
    if op.name == "_to_copy" and values.is_followed(args[0]) and kwargs.get("device") == torch.device("cpu"):
        return reads.copy_to_host(args[0], run)
    if op.name == "copy_" and args[0].is_cpu and values.is_followed(args[1]):
        return reads.copy_to_host(args[1], run)
    if op.name in ("equal", "allclose") and values.is_followed(args[0]):
        return reads.compare_whole(Call(op, op.by_name(args, kwargs)))
    if op.is_counting and values.is_followed(args[0]) and kwargs.get("output_size") is None:
        return reads.count(op, op.by_name(args, kwargs), run)
    if op.name == "convolution" and args[0].is_cuda:
        _report_old_cudnn()
    if op.name == "_cudnn_rnn":
        return _run_recurrent_layers(run)
    return run()


def _run_recurrent_layers(run: Callable[[], Any]) -> Any:
    before = library.unmeasured_workspaces()
    result = run()
    if library.unmeasured_workspaces() > before:
        reporting.guess("a small recurrent layer was given the largest workspace that cuDNN's other algorithms take")
    return result


@functools.lru_cache(maxsize=None)
def _report_old_cudnn() -> None:
    if torch.backends.cudnn.enabled and (torch.backends.cudnn.version() or 0) < _FIRST_CUDNN_WITH_WORKSPACE_SIZES:
        reporting.guess("cuDNN before 9.8 tells no workspace sizes without a GPU, so convolutions were given none")


def record(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    arguments = op.by_name(args, kwargs)
    written = [tensor for name in op.written for tensor in tensors_in(arguments.get(name))]
    outputs = written + (list(tensors_in(result)) if op.has_new_results else [])
    if not outputs or not values.is_followed(outputs[0]):
        return

    contents = derivation.contents_of_outputs(op, args, arguments, outputs)
    for index, output in enumerate(outputs):
        if contents[index] is not None or (index < len(written) and values.is_followed(output)):
            values.set_contents(output, contents[index])
