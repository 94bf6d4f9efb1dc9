"""Makes the result of a call that is skipped: the same object as an earlier call's, around empty tensors."""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import Any, Callable, NamedTuple

import torch
from torch.autograd.graph import _engine_run_backward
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

    def has_known_values(self) -> bool:
        return any(output.on_host is not None or output.contents is not None for output in self._outputs)

    def make(self, inputs: list[Any], skipped: SkippedCall) -> tuple[Any, list[Any]]:
        """The result, and its tensors. A backward pass goes on through them into `inputs`."""
        with _disable_current_modes():
            if any(output.requires_grad for output in self._outputs):
                tensors = _Linked.apply(
                    self._outputs, skipped, parameters_leaf(), *(it for it in inputs if it.requires_grad)
                )
            else:
                tensors = [output.make() for output in self._outputs]
        return self._skeleton.build([output.dress(it) for output, it in zip(self._outputs, tensors)]), list(tensors)


class SkippedCall:
    """A call whose backward pass is still to come. If its step turns out to be a new one, it is run after all."""

    def __init__(self, run: Callable[[list[Any]], Any], inputs: list[Any]) -> None:
        """`run` makes the call with other tensors for arguments."""
        self.run: Callable[[list[Any]], Any] | None = run  # None once it has run, or if that is no longer needed.
        self.inputs = inputs
        self.stand_ins: list[weakref.ref[Any]] = []
        self.outputs: list[Any] = []  # The real ones.

    def run_after_all(self) -> None:
        if self.run is None:
            return
        run, self.run = self.run, None
        self.inputs = [it.detach().requires_grad_() if it.requires_grad else it for it in self.inputs]
        _, self.outputs = take_apart(run(self.inputs)) or (None, [])
        self.inputs = [it for it in self.inputs if it.requires_grad]  # A real call keeps only those that it saves.
        for reference, output in zip(self.stand_ins, self.outputs):
            stand_in = reference()
            if stand_in is not None and stand_in.shape == output.shape:  # The two must not both take memory.
                stand_in.data = output.data

    def backward(self, gradients: tuple[Any, ...]) -> list[Any]:
        """The gradients of the inputs that need one, with None for each that did not run."""
        sources = [tensor for tensor in self.inputs if tensor.requires_grad]
        pairs = [pair for pair in zip(self.outputs, gradients) if pair[1] is not None and pair[0].requires_grad]
        # PyTorch 2.4 tells only whether the pass builds a graph of its own.
        keeps_graph = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", torch.is_grad_enabled)()
        if not keeps_graph:
            self.forget()
        if not pairs:
            return [None] * len(sources)
        if torch.is_grad_enabled():  # A gradient penalty differentiates these gradients again.
            roots, seeds = zip(*pairs)
            return list(
                torch.autograd.grad(roots, sources, seeds, create_graph=True, allow_unused=True) if sources else ()
            )
        # sweep would count a call of `torch.autograd.backward` as one of the script's.
        _engine_run_backward(*zip(*pairs), keeps_graph, False, (), allow_unreachable=True, accumulate_grad=True)
        return [source.grad for source in sources]

    def forget(self) -> None:
        self.run, self.inputs, self.outputs = None, [], []


def is_plain(tensor: Any) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.layout is torch.strided and not (is_wrapper or is_transformed or tensor.is_nested or tensor.is_meta)


@functools.lru_cache(maxsize=None)
def parameters_leaf() -> Any:
    """It stands for the parameters, and never gets a gradient."""
    return torch.zeros((), device="cpu", requires_grad=True)


class _Linked(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, outputs: list[_Output], skipped: SkippedCall, leaf: Any, *inputs: Any) -> Any:
        context.set_materialize_grads(False)
        context.skipped = skipped
        context.inputs = [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs]
        tensors = tuple(output.make() for output in outputs)
        context.mark_non_differentiable(*(it for it, output in zip(tensors, outputs) if not output.requires_grad))
        return tensors

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        results = itertools.chain(context.skipped.backward(gradients), itertools.repeat(None))
        return (None, None, None, *(_or_empty(result, *layout) for layout, result in zip(context.inputs, results)))


def _or_empty(gradient: Any, shape: Any, dtype: Any, device: Any) -> Any:
    if gradient is not None:
        return gradient
    return torch.empty(shape, dtype=dtype, device=device, requires_grad=torch.is_grad_enabled())
