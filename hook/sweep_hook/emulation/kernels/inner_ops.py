"""Runs an op so that the tracker sees the ops that its kernel calls, and follows the values through them."""

from __future__ import annotations

import contextlib
import functools
import operator
from typing import Any, Iterator

import torch
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import TorchDispatchMode

from ...torch import ops
from ...torch.ops import COMPOSITE, Op, tensors_in
from .. import reads, tracker, values

_Key = torch._C.DispatchKey
_BELOW_TRACKER = torch._C._dispatch_keyset_full_after(_Key.Python)
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_COPYING = {"_to_copy", "copy_", "clone"}


def run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], answer: int | None = None) -> Any:
    """`answer` is the integer that the kernel reads back from what its own code has computed."""
    has_options = op.function.has_kernel_for_dispatch_key(_Key.BackendSelect)  # They say where its result lies.
    kernel = _Key.BackendSelect if has_options else _kernel_for(op.function, args, kwargs)
    with answering(op, answer), tracker.seeing_inner_ops(), _inside_kernel():
        result = op.run_kernel(kernel, args, kwargs)
    if (op.written or op.has_new_results) and not op.sets_no_values and op.name not in _COPYING:
        for output in tensors_in(result):  # The kernel's own code may have overwritten what the ops left there.
            forget(output._values() if output.is_sparse else output.values() if is_sparse(output) else output)
    return result


def is_sparse(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout in _SPARSE_LAYOUTS


def forget(tensor: Any) -> None:
    if values.is_followed(tensor):
        values.set_contents(tensor, None)


@contextlib.contextmanager
def answering(op: Op, answer: int | None) -> Iterator[None]:
    """Gives `answer` to the op's kernel when that copies from the GPU. Without one, such a copy is a guess."""
    running = reads.running
    outer, running.op, running.answer = (running.op, running.answer), op, answer
    try:
        yield
    finally:
        running.op, running.answer = outer


def _kernel_for(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The key under which PyTorch has the kernel for these arguments."""
    keys = map(torch._C._dispatch_keys, tensors_in([args, list(kwargs.values())]))
    backend = functools.reduce(operator.or_, keys, torch._C.DispatchKeySet(_Key.CPU)) & _BELOW_TRACKER
    return torch._ops.resolve_key(function, backend.highestPriorityTypeId())


class _InsideKernel(TorchDispatchMode):
    """Stands between a kernel and the tracker.

    An op such as `to` is only made of others. Autograd takes it apart, but is turned off inside a kernel.
    """

    @_disable_dynamo
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op, answer = kwargs or {}, ops.describe(function), reads.running.answer
        if function.has_kernel_for_dispatch_key(COMPOSITE) and _kernel_for(function, args, kwargs) == COMPOSITE:
            with _inside_kernel():
                return op.run_kernel(COMPOSITE, args, kwargs)
        if op.name == "_local_scalar_dense" and answer is not None and _is_unknown_integer(args[0]):
            return answer
        result = function(*args, **kwargs)
        if op.is_filling:  # That is how a kernel prepares what its own code writes to.
            forget(result)
        if op.name == "empty" and kwargs.get("pin_memory"):  # The GPU writes to it, so it would hold any bytes here.
            result.zero_()
        return result


def _is_unknown_integer(tensor: Any) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.is_cuda and not is_known(tensor)


def is_known(tensor: Any) -> bool:
    """Whether a real run could have the values that the tracker has for a dense tensor on the GPU."""
    contents = values.contents_of(tensor)
    return contents is not None and contents.certainty < values.Certainty.GUESSED


_mode = _InsideKernel()


@contextlib.contextmanager
def _inside_kernel() -> Iterator[None]:
    torch._C._push_on_torch_dispatch_stack(_mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)
