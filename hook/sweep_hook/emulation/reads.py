"""Answers when the script, or an op on its behalf, reads values back from the GPU."""

from __future__ import annotations

import contextlib
import threading
import warnings
from typing import Any, Callable

import torch
from torch._compile import _disable_dynamo

from ..patching import wrap
from ..torch.ops import Op, tensors_in
from . import comparisons, ends, library, reporting, sealing, usage, values, weights
from .calls import Call
from .ends import End, Kind
from .values import Certainty, Layout, Unavailable

# What a number is at the ends of its guess. A loss in nats, a norm or a duration seldom lies outside these.
_TYPICAL_NUMBERS = {End.LOW: 1e-4, End.HIGH: 20.0}
# Narrower integers are no sizes. `torch.save` reads every storage as bytes.
_KINDS_BY_TYPE = {torch.bool: Kind.CONDITION, torch.int32: Kind.INTEGER, torch.int64: Kind.INTEGER}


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


def _read(tensor: Any, is_selecting: bool) -> tuple[Any, Certainty]:
    """A GPU tensor's values on the CPU, or None if they are made up. Reports the guesses that went into them."""
    comparisons.open_if_unknown(tensor)
    if values.is_made_up(tensor) and not values.is_integral(tensor.dtype):
        return None, Certainty.MADE_UP
    try:
        if is_selecting:
            comparisons.settle(tensor)
        operand = values.operand_of(tensor)
        on_cpu = operand.on_cpu(comparisons.evaluation_of_condition(operand))
    except Unavailable:
        return None, Certainty.MADE_UP
    for site in sorted(operand.contents.choices if operand.contents else (), key=repr):
        ends.report(Kind.CHOICE, site)
    return on_cpu, operand.certainty


def _read_for_script(tensor: Any) -> tuple[Any, Certainty]:
    """Makes up what is not known, at the end that the trial is to hold."""
    is_integral, is_condition = values.is_integral(tensor.dtype), tensor.dtype is torch.bool and tensor.numel() == 1
    with reporting.silenced() if tensor.numel() == 1 and usage.is_only_shown() else contextlib.nullcontext():
        on_cpu, certainty = _read(tensor, is_selecting=is_integral and not is_condition)
        on_cpu = values.make_up(Layout.of(tensor)) if on_cpu is None else on_cpu
        if certainty < Certainty.GUESSED or not tensor.numel():
            return on_cpu, certainty
        kind = _KINDS_BY_TYPE.get(tensor.dtype, Kind.NUMBER)
        end = ends.guess(kind, reporting.current_site())
    if end is None or tensor.numel() > values.MAX_FLOAT_VALUES:
        return on_cpu, certainty
    typical = _TYPICAL_NUMBERS[end]
    at_end = torch.full_like(on_cpu, int(typical)) if is_integral else values.make_up(Layout.of(tensor)) * 2 * typical
    return at_end, certainty


def _nonzero(mask: Any) -> Any:
    on_cpu, certainty = _read(mask, is_selecting=True)
    if mask.numel():
        _before_reading(certainty)
    if certainty is Certainty.MADE_UP:
        is_low = ends.guess(Kind.MASK, reporting.current_site()) is End.LOW
        count = min(mask.numel(), 1) if is_low else mask.numel()
    else:
        count = int(torch.count_nonzero(on_cpu))
    if certainty is Certainty.GUESSED:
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
    # An integer may decide a shape, which the script sees in any case.
    is_for_op = is_inside_op and (tensor.dtype is torch.bool or not values.is_integral(tensor.dtype))
    with reporting.silenced() if is_for_op else contextlib.nullcontext():
        on_cpu, certainty = _read_for_script(tensor)
    if is_for_op:
        running.has_read_made_up_value |= not certainty.is_true_of_real_run()
    else:
        _before_reading(certainty)
    return on_cpu.item()


def after_op(result: Any) -> None:
    """What an op has read for itself reaches the script only through a result that is not on the GPU."""
    if running.has_read_made_up_value:
        results = result if isinstance(result, (list, tuple)) else [result]
        if not all(each is None or getattr(each, "is_cuda", False) for each in results):
            sealing.before_made_up_value()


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
    is_large = not Layout.of(source).is_small_enough() and source.numel() > 1
    if values.is_made_up(source) and (is_large or weights.are_weights(source)):
        sealing.before_made_up_value()  # Zeros serve for what is most often a checkpoint's weights.
        with weights.without_values():
            return copy()
    target = copy()
    on_cpu, certainty = _read_for_script(source)
    if source.numel():
        _before_reading(certainty)
    target.copy_(on_cpu)
    return target


def compare_whole(call: Call) -> bool:
    """Answers `torch.equal` and `torch.allclose`. They serve checks, whose failure is no end of a healthy run."""
    try:
        answer, certainty = bool(call.result()), call.certainty
    except Unavailable:
        answer, certainty = True, Certainty.MADE_UP
    _before_reading(certainty)
    if certainty >= Certainty.POSSIBLE:
        reporting.guess(f"tensors that the GPU computes were taken to be {'equal' if answer else 'unequal'}")
    return answer


def count(op: Op, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
    """Runs an op such as `unique`, and gives it the size of its result when it reads that back."""
    _read(next(tensors_in(list(arguments.values()))), is_selecting=True)
    call = Call(op, arguments)
    try:
        expected = next(tensors_in(call.result()))
    except Unavailable:
        reporting.refuse(f"the size of the result of {op.name} depends on more values than can be worked out")
    _before_reading(call.certainty)
    if call.certainty >= Certainty.GUESSED:
        reporting.guess(f"{op.name} was given made-up values, which decide the size of its result")
    size = expected.shape[arguments.get("dim") or 0]
    running.answer = max(size - 1, 0) if op.name == "bincount" else size  # That one reads the largest value.
    result = run()
    if next(tensors_in(result)).shape != expected.shape:
        reporting.refuse(f"the emulator cannot give {op.name} the size of its result")
    return result
