"""Makes the result of a call that is skipped: the same object as an earlier call's, around empty tensors."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..emulation import values
from .skeleton import Skeleton, take_apart


class _Output(NamedTuple):
    layout: values.Layout
    device: Any
    requires_grad: bool
    kind: type  # A subclass such as MONAI's MetaTensor, which carries `attributes`.
    attributes: dict[str, Any]
    contents: values.Contents | None  # What is known of its values, such as those of a mask.
    on_host: Any  # The tensor itself, if it is on the CPU.

    @classmethod
    def of(cls, tensor: Any) -> _Output:
        with torch._C.DisableTorchFunctionSubclass():
            contents, on_host = (values.contents_of(tensor), None) if tensor.is_cuda else (None, tensor.detach())
            layout, kind = (
                values.Layout.of(tensor),
                torch.Tensor if type(tensor) is torch.nn.Parameter else type(tensor),
            )
            return cls(layout, tensor.device, tensor.requires_grad, kind, dict(vars(tensor)), contents, on_host)

    def make(self) -> Any:
        if self.on_host is not None:
            return self.on_host.clone()
        dtype, size, stride, offset, storage_bytes = self.layout
        tensor = torch.empty(storage_bytes // dtype.itemsize, dtype=dtype, device=self.device)
        tensor.set_(tensor.untyped_storage(), offset, size, stride)  # A script that keeps a view keeps all of this.
        if self.contents is not None:
            values.set_contents(tensor, self.contents)
        return tensor

    def dress(self, tensor: Any) -> Any:
        if self.kind is not torch.Tensor:
            tensor = tensor.as_subclass(self.kind)
        vars(tensor).update(self.attributes)
        return tensor


class StandIn:
    def __init__(self, skeleton: Skeleton, outputs: list[_Output]) -> None:
        self._skeleton, self._outputs = skeleton, outputs

    @classmethod
    def for_result(cls, result: Any) -> StandIn | None:
        """None if the result cannot be made again."""
        parts = take_apart(result)
        if parts is None or not all(map(is_plain, parts[1])):
            return None
        return cls(parts[0], [_Output.of(tensor) for tensor in parts[1]])

    def make(self, inputs: list[Any], on_made: Callable[[Any], None]) -> Any:
        """A backward pass goes on through the result into `inputs`."""
        with _disable_current_modes():
            if any(output.requires_grad for output in self._outputs):
                tensors = _linked(self._outputs, inputs)
            else:
                tensors = [output.make() for output in self._outputs]
        for tensor in tensors:
            on_made(tensor)
        return self._skeleton.build([output.dress(it) for output, it in zip(self._outputs, tensors)])


def is_plain(tensor: Any) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.layout is torch.strided and not (is_wrapper or is_transformed or tensor.is_nested or tensor.is_meta)


_LEAF = torch.zeros((), device="cpu", requires_grad=True)  # It stands for the parameters, and never gets a gradient.


def _linked(outputs: list[_Output], inputs: list[Any]) -> list[Any]:
    return list(_Skipped.apply(outputs, _LEAF, *(tensor for tensor in inputs if tensor.requires_grad)))


class _Skipped(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, outputs: list[_Output], leaf: Any, *inputs: Any) -> tuple[Any, ...]:
        context.set_materialize_grads(False)
        context.inputs = [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs]
        tensors = tuple(output.make() for output in outputs)
        context.mark_non_differentiable(*(it for it, output in zip(tensors, outputs) if not output.requires_grad))
        return tensors

    @staticmethod
    def backward(context: Any, *_: Any) -> tuple[Any, ...]:
        # A gradient penalty differentiates these gradients again.
        again = torch.is_grad_enabled()
        made = (torch.empty(size, dtype=dtype, device=on, requires_grad=again) for size, dtype, on in context.inputs)
        return (None, None, *made)
