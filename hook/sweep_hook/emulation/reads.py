"""Answers when the script, or an op on its behalf, reads values back from the GPU."""

from __future__ import annotations

import threading
import warnings
from typing import Any, Callable

import torch
from torch._compile import _disable_dynamo

from ..patching import wrap
from . import library, reporting, sealing, suspects, values
from .calls import Call
from .ops import Op, tensors_in
from .values import Certainty, Layout, Unavailable


class _Running(threading.local):
    op: Op | None = None  # The op that the tracker is running in this thread.
    answer: int | None = None  # What that op is to read back, if that is known.
    has_read_made_up_value = False  # Whether that op has read a flag or a float that a real run would not have.


running = _Running()
_kernels = torch.library.Library("aten", "IMPL")  # The kernels stay registered for as long as this lives.


def install() -> None:
    """These two kernels are reached from inside other ops too, such as `x[mask]`, and in every thread."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns that its own kernels are replaced.
        _kernels.impl("nonzero", _disable_dynamo(_nonzero), "CUDA")
        _kernels.impl("_local_scalar_dense", _disable_dynamo(_item), "CUDA")
    library.on_read_back(_read_back)
    wrap(torch._tensor_str, "_str", _format_tensor)
    # A distribution checks its arguments more closely than made-up values can satisfy.
    torch.distributions.Distribution.set_default_validate_args(False)


def _format_tensor(format_tensor: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    with reporting.silenced():
        return format_tensor(*args, **kwargs)


def _before_reading(certainty: Certainty) -> None:
    if not certainty.is_true_of_real_run():
        sealing.before_made_up_value()


def _nonzero(mask: Any) -> Any:
    count, certainty = mask.numel(), values.operand_of(mask).certainty
    if certainty is not Certainty.MADE_UP:
        on_cpu, certainty = values.read(mask)
        if certainty is not Certainty.MADE_UP:
            count = int(torch.count_nonzero(on_cpu))
    if mask.numel():
        _before_reading(certainty)
    if certainty is Certainty.MADE_UP:
        reporting.guess("a mask depends on values that the GPU computes, and was taken to select every element")
    elif certainty is Certainty.GUESSED:
        reporting.guess("a mask depends on indices that were made up")
    elif certainty is Certainty.IF_FINITE:
        reporting.guess("a mask was computed as if every value were finite")
    return torch.empty((mask.dim(), count), dtype=torch.long, device=mask.device).t()


def _item(tensor: Any) -> Any:
    is_inside_op = running.op is not None and running.op.name != "_local_scalar_dense"
    if is_inside_op and values.contents_of(tensor) is None:
        if tensor.dtype is torch.bool:  # An op reads a flag to check its arguments.
            running.has_read_made_up_value = True
            return True
        if values.is_integral(tensor.dtype):
            return _read_back()
    on_cpu, certainty = values.read(tensor)
    number = on_cpu.item()
    if is_inside_op and type(number) is not int:  # An integer may decide a shape, which the script sees in any case.
        running.has_read_made_up_value |= not certainty.is_true_of_real_run()
    else:
        _before_reading(certainty)
    if certainty >= Certainty.GUESSED:
        if isinstance(number, bool):
            _report_condition(number)
        else:
            suspects.add(number)
    return number


def after_op(result: Any) -> None:
    """What an op has read for itself reaches the script only through a result that is not on the GPU."""
    if running.has_read_made_up_value:
        results = result if isinstance(result, (list, tuple)) else [result]
        if not all(each is None or getattr(each, "is_cuda", False) for each in results):
            sealing.before_made_up_value()


def _report_condition(answer: bool) -> None:
    reporting.guess(f"a condition depends on values that the GPU computes, and was taken to be {str(answer).lower()}")


def _read_back() -> int:
    if running.answer is not None:
        return running.answer
    sealing.before_made_up_value()
    reader = "compiled code" if running.op is None else running.op.name
    reporting.guess(f"{reader} reads values back from the GPU, and was given zeros")
    return 0


def copy_to_host(source: Any, copy: Callable[[], Any]) -> Any:
    """Runs an op that copies `source` to the CPU, and puts the values into its result."""
    running.answer = 0
    target = copy()
    if values.contents_of(source) is None and not Layout.of(source).is_small_enough():
        sealing.before_made_up_value()
        suspects.add()  # Zeros serve for what is most often a checkpoint's weights.
        return target
    on_cpu, certainty = values.read(source)
    if source.numel():
        _before_reading(certainty)
    target.copy_(on_cpu)
    if certainty >= Certainty.GUESSED:
        suspects.add(on_cpu.item() if on_cpu.numel() == 1 else None)
    return target


def compare_whole(call: Call) -> bool:
    """Answers `torch.equal` and `torch.allclose`."""
    try:
        answer, certainty = bool(call.result()), call.certainty
    except Unavailable:
        answer, certainty = True, Certainty.MADE_UP
    _before_reading(certainty)
    if certainty >= Certainty.GUESSED:
        _report_condition(answer)
    return answer


def count(call: Call, run: Callable[[], Any]) -> Any:
    """Runs an op such as `unique`, and gives it the size of its result when it reads that back."""
    try:
        expected = next(tensors_in(call.result()))
    except Unavailable:
        reporting.refuse(f"the size of the result of {call.op.name} depends on more values than can be worked out")
    _before_reading(call.certainty)
    if call.certainty >= Certainty.GUESSED:
        reporting.guess(f"{call.op.name} was given made-up values, which decide the size of its result")
    size = expected.shape[call.arguments.get("dim") or 0]
    running.answer = max(size - 1, 0) if call.op.name == "bincount" else size  # That one reads the largest value.
    result = run()
    if next(tensors_in(result)).shape != expected.shape:
        reporting.refuse(f"the emulator cannot give {call.op.name} the size of its result")
    return result
