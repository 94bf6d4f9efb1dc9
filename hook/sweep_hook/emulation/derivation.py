"""Decides what is known of the outputs of an op on the GPU, from what is known of its operands."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

import torch

from ..torch.ops import Op, tensors_in
from . import choices, comparisons, library, values
from .calls import Call
from .values import Certainty, Contents, Evaluation, Layout, Unavailable

# A value that waits behind more computations than this, such as a running count, is computed if that is cheap.
_DEPTH_TO_COMPUTE = 40
# Any other is forgotten behind this many, which Python's stack can still hold.
_DEPTH_TO_FORGET = 80


def contents_of_outputs(
    op: Op, args: tuple[Any, ...], arguments: dict[str, Any], outputs: list[Any]
) -> list[Contents | None]:
    inputs = [tensor for name, value in arguments.items() if name not in op.ignored for tensor in tensors_in(value)]
    if op.is_placing and op.written and values.is_blank(outputs[0]):
        inputs = inputs[1:]
    has_integral_output = any(values.is_integral(output.dtype) for output in outputs)
    if _is_worth_keeping(op, inputs, has_integral_output) and all(map(values.is_followed, outputs)):
        for tensor in inputs:
            comparisons.open_if_unknown(tensor)
        takes_nan = op.is_comparing or op.is_choosing or (op.keeps_nan and not has_integral_output)
        with contextlib.suppress(Unavailable):
            return _derive(Call(op, arguments, takes_nan), args, [Layout.of(output) for output in outputs])
    return [None] * len(outputs)


def _is_worth_keeping(op: Op, inputs: list[Any], has_integral_output: bool) -> bool:
    """Nearly all ops of a step give floats from floats that are not known, and this rules them out quickly."""
    has_unknown = has_mask = False
    for tensor in inputs:
        if tensor.is_cpu and tensor.layout is torch.strided:
            continue
        if not values.is_followed(tensor):
            return False
        contents = values.contents_of(tensor)
        has_unknown |= contents is None
        if has_unknown and not (has_integral_output or op.is_comparing or op.is_product or op.is_placing):
            return False
        has_mask |= values.is_mask(contents, tensor.dtype)
    return has_mask or has_integral_output or op.is_comparing or not has_unknown


def _derive(call: Call, args: tuple[Any, ...], layouts: list[Layout]) -> list[Contents | None]:
    op = call.op
    if call.certainty >= Certainty.PARTLY_MADE_UP:
        answer = None if op.written else _answer_for_finite_values(op, args)
        if answer is not None:
            return [values.uniform(answer, Certainty.IF_FINITE)]
        if op.is_choosing:
            return [None] * (len(layouts) - 1) + [_if_in_reach(choices.contents_of(call, layouts[-1]), layouts[-1])]
        if len(layouts) == 1 and (op.is_comparing or layouts[0].dtype is torch.bool):
            return [_if_in_reach(comparisons.contents_of(call, layouts[0]), layouts[0])]
        if _hides_unknown_floats(call) and not layouts[0].is_integral():
            call.mark_unknown_floats()
    if call.is_uniform() and len(layouts) == 1:
        return [values.uniform(call.uniform_value(), call.certainty)]
    return [_contents_of_output(call, index, layout) for index, layout in enumerate(layouts)]


def _hides_unknown_floats(call: Call) -> bool:
    """Whether a mask may leave some elements of the result known, although an operand is not."""
    are_places_known = all(it.certainty < Certainty.MADE_UP for it in call.operands if it.layout.is_integral())
    return (call.op.is_product or call.op.is_placing) and call.has_mask and are_places_known


def _contents_of_output(call: Call, index: int, layout: Layout) -> Contents | None:
    # Floats that come from made-up values can as well be made up when they are read.
    is_single = layout.storage_bytes == layout.dtype.itemsize
    least_made_up = Certainty.PARTLY_MADE_UP if is_single else Certainty.MADE_UP
    if call.certainty >= least_made_up and not layout.is_integral():
        return None
    if call.certainty is Certainty.MADE_UP and call.op.function.namespace != "aten":
        return None  # An extension's code for the CPU, such as that of NMS, can take seconds on made-up values.
    if not (call.op.is_one_pass or layout.is_small_enough()):
        return None
    contents = Contents(call.certainty, functools.partial(call.output_storage, index, layout), call.depth)
    contents.comparisons, contents.choices = call.comparisons, call.choices
    contents.is_mask = "zero" in call.op.name or (call.op.is_one_pass and (call.has_mask or call.op.is_comparing))
    if call.op.is_filling:
        contents.launches_at_fill = library.foreign_launches()
    return _if_in_reach(contents, layout)


def _if_in_reach(contents: Contents, layout: Layout) -> Contents | None:
    """None for values that are too many, or too far from what is known, to be worked out."""
    if not layout.is_small_enough_for_one_pass():
        return None
    if contents.depth <= _DEPTH_TO_COMPUTE:
        return contents
    if layout.is_small_enough() and not contents.comparisons and contents.certainty < Certainty.MADE_UP:
        contents.storage(Evaluation())
    return contents if contents.depth <= _DEPTH_TO_FORGET else None


def _answer_for_finite_values(op: Op, args: tuple[Any, ...]) -> bool | None:
    """The answer of a check for NaN or infinity if all values are finite, or None if the op is no such check."""
    if op.name in ("isnan", "isinf", "isposinf", "isneginf"):
        return False
    if op.name in ("isfinite", "_is_all_true"):  # The second serves only assertions.
        return True
    if op.name in ("eq", "ne"):
        if args[1] is args[0]:
            return op.name == "eq"
        if isinstance(args[1], float) and not math.isfinite(args[1]):
            return op.name == "ne"
    return None
