"""Finds the loss, or else the predictions, in whatever a module returns."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

from torch import Tensor

_PREDICTION_KEYS = ("seg_logits", "logits", "out", "output", "pred", "prediction", "sample", "last_hidden_state")
_AUXILIARY_KEYS = ("aux", "aux_logits", "auxiliary_logits")


def own_loss(output: Any) -> Tensor | None:
    """A number that stands alone, under `loss`, or in a tuple; or the sum of the numbers under keys with `loss`."""
    if isinstance(output, Tensor):
        return output if output.ndim == 0 else None
    fields = _fields(output)
    if fields is None:
        items = output if isinstance(output, (list, tuple)) else []
        return next((item for item in items if _is_float(item) and item.ndim == 0), None)
    if _is_float(fields.get("loss")):
        return fields["loss"].mean()
    if any(key in fields for key in _PREDICTION_KEYS):  # A term such as `aux_loss` is not the whole loss.
        return None
    terms = [value.mean() for key, value in fields.items() if "loss" in str(key) and _is_float(value)]
    return sum(terms[1:], terms[0]) if terms else None


def predictions(output: Any, input_dimensions: int) -> list[Tensor]:
    """The main prediction, and then those of deep supervision, which have as many dimensions and channels."""
    tensors = _tensors(output)
    if not tensors:
        return []
    first = tensors[0]
    if input_dimensions >= 4 and first.ndim == input_dimensions + 1:  # MONAI's DynUNet stacks its heads.
        return list(first.unbind(1))
    return [tensor for tensor in tensors if tensor.ndim == first.ndim and tensor.shape[1:2] == first.shape[1:2]]


def shapes(output: Any) -> list[str]:
    """Those of one sample, in the form of `--input`."""
    return ["x".join(map(str, tensor.shape[1:])) or "scalar" for tensor in _tensors(output)]


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() and output.ndim > 0 else []
    fields = _fields(output)
    if fields is None:
        items = list(output) if isinstance(output, (list, tuple)) else []
    else:
        main_key = next((key for key in _PREDICTION_KEYS if fields.get(key) is not None), None)
        items = [fields.get(key) for key in (main_key, *_AUXILIARY_KEYS)] if main_key else list(fields.values())
    return [tensor for item in items for tensor in _tensors(item)]


def _fields(output: Any) -> Mapping[Any, Any] | None:
    if isinstance(output, Mapping):
        return output
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return output._asdict() if hasattr(output, "_asdict") else None


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
