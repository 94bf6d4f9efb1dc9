"""Leaves the results of an op on the host empty, and keeps the op so that it can run if they are ever read."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, NamedTuple

import torch

from ...torch.ops import Op, tensors_in
from . import pages
from .contents import (
    Contents,
    contents_of,
    covers_storage,
    holds_weights,
    is_blank,
    mark_as_weights,
    set_contents,
    take_spare_pages,
    unobserved,
)

# Values that wait behind more ops than this, in all or in a row, are computed now or given up.
_MAX_OPS = 1024
_MAX_DEPTH = 32
# A skipped fill draws this many numbers, so that the next one does not begin with the same values.
_SKIPPED_DRAWS = 1021


class _Layout(NamedTuple):
    dtype: Any
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    storage_bytes: int

    @classmethod
    def of(cls, tensor: Any) -> _Layout:
        storage_bytes = tensor.untyped_storage().nbytes()
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), storage_bytes)

    def view(self, storage: Any) -> Any:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(
            storage, self.offset, self.size, self.stride
        )

    def on_meta(self) -> Any:
        return self.view(torch.UntypedStorage(self.storage_bytes, device="meta"))


class _Operand(NamedTuple):
    layout: _Layout
    contents: Contents

    def storage(self, is_written: bool) -> Any:
        if self.contents.compute is None:
            storage = torch.UntypedStorage(self.layout.storage_bytes, device="cpu")
            pages.clear(storage)
            return storage
        storage = self.contents.compute()
        is_kept = self.contents.ops == 0  # It is a file or a copy, which other ops may read too.
        return storage.clone() if is_written and is_kept else storage


class _Call(NamedTuple):
    function: Any
    arguments: dict[str, Any]  # With an `_Operand` in the place of each tensor.
    written: list[str]
    generator_state: Any

    def output_storage(self, index: int, layout: _Layout) -> Any:
        """The outputs are the tensors that the op writes to, and then the new ones that it returns."""
        written, mapped = [], []

        def on_cpu(name: str, operand: _Operand) -> Any:
            tensor = operand.layout.view(operand.storage(name in self.written))
            if name in self.written:
                written.append(tensor)
            if operand.contents.is_mapped and operand.contents.compute is not None:
                mapped.append(operand.contents.compute())
            return tensor

        with unobserved(), self._drawing_as_before():
            result = self.function(**_replace(self.arguments, _Operand, on_cpu))
            output = _outputs(written, result)[index]
            if _Layout.of(output) != layout:
                output = layout.view(torch.UntypedStorage(layout.storage_bytes, device="cpu")).copy_(output)
        for storage in mapped:
            pages.unload(storage)
        return output.untyped_storage()

    @contextlib.contextmanager
    def _drawing_as_before(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=[], enabled=self.generator_state is not None):
            if self.generator_state is not None:
                torch.default_generator.set_state(self.generator_state)
            yield


def defer(op: Op, arguments: dict[str, Any], can_keep_operands: bool) -> Any:
    """The op's result, or NotImplemented if the op must run. All its tensors must be ordinary ones on the host.

    Without `can_keep_operands`, the values of the results are lost.
    """
    function = torch.ops.aten.clone.default if op.name == "_pin_memory" else op.function
    is_pinned = op.name == "_pin_memory" or bool(arguments.get("pin_memory"))
    generator = arguments.get("generator") or torch.default_generator
    left_out = ("generator", "pin_memory", "device")
    kept = {name: None if name in left_out else value for name, value in arguments.items()}
    with unobserved():
        shapes = _run_on_meta(op, function, kept)
        if shapes is None:
            return NotImplemented
        result_on_meta, originals = shapes
        operands: list[_Operand] = []
        kept = _replace(kept, torch.Tensor, functools.partial(_keep, op, operands, can_keep_operands))
        contents = _contents_of_outputs(op, operands, can_keep_operands)

        written = [tensor for name, value in arguments.items() if name in op.written for tensor in tensors_in(value)]
        read = [tensor for name, value in arguments.items() if name not in op.ignored for tensor in tensors_in(value)]
        is_of_weights = any(holds_weights(tensor.untyped_storage()) for tensor in written + read)
        is_too_long = contents.ops > _MAX_OPS or contents.depth > _MAX_DEPTH
        if is_too_long and not contents.is_made_up:
            nbytes = sum(tensor.untyped_storage().nbytes() for tensor in written)
            if not is_of_weights or take_spare_pages(nbytes):
                return NotImplemented

        def on_host(tensor: Any) -> Any:
            if id(tensor) in originals:
                return originals[id(tensor)]
            shape, stride = tensor.shape, tensor.stride()
            return torch.empty_strided(shape, stride, dtype=tensor.dtype, device="cpu", pin_memory=is_pinned)

        result = torch.utils._pytree.tree_map_only(torch.Tensor, on_host, result_on_meta)
        call = _Call(function, _on_device(op, function, kept, "cpu"), op.written, None)
        if op.is_random:
            call = call._replace(generator_state=generator.get_state())
            torch.rand(_SKIPPED_DRAWS, generator=generator, device="cpu")

    for index, output in enumerate(_outputs(written, result)):
        storage = output.untyped_storage()
        if is_too_long or contents.ops == 0:
            set_contents(storage, Contents(storage.nbytes(), is_made_up=True))
        else:
            compute = functools.partial(call.output_storage, index, _Layout.of(output))
            set_contents(storage, contents._replace(nbytes=storage.nbytes(), compute=compute))
        if is_of_weights:
            mark_as_weights(storage)
        if pages.is_private(storage):
            pages.discard(storage)
    return result


def _run_on_meta(op: Op, function: Any, arguments: dict[str, Any]) -> tuple[Any, dict[int, Any]] | None:
    """The result's shapes, and the script's tensors that the op writes to, by the id of each one's twin.

    It is None if the shapes depend on values, if the op resizes a tensor, or if the arguments are wrong. The op then
    runs, and raises the error that the script should see.
    """
    twins: list[tuple[Any, Any]] = []

    def on_meta(name: str, tensor: Any) -> Any:
        twin = _Layout.of(tensor).on_meta()
        if name in op.written:
            twins.append((twin, tensor))
        return twin

    try:
        result = function(**_on_device(op, function, _replace(arguments, torch.Tensor, on_meta), "meta"))
    except Exception:
        return None
    written = [twin for twin, _ in twins]
    outputs = _outputs(written, result)
    if not outputs or any(output.layout is not torch.strided or not output.is_meta for output in outputs):
        return None
    if any(_Layout.of(twin) != _Layout.of(tensor) for twin, tensor in twins):
        return None
    if len({id(tensor.untyped_storage()) for _, tensor in twins}) < len(twins):
        return None
    return result, {id(twin): tensor for twin, tensor in twins}


def _on_device(op: Op, function: Any, arguments: dict[str, Any], device: str) -> dict[str, Any]:
    if function is not op.function:
        return {"self": arguments["self"]}
    return {**arguments, "device": torch.device(device)} if "device" in op.argument_names else arguments


def _keep(op: Op, operands: list[_Operand], can_copy: bool, name: str, tensor: Any) -> _Operand:
    """Adds the tensor to `operands` if its values matter."""
    layout, storage = _Layout.of(tensor), tensor.untyped_storage()
    is_overwritten = name in op.ignored and (name not in op.written or covers_storage(tensor))
    if is_overwritten or (is_blank(storage) and name in op.ignored):
        return _Operand(layout, Contents(layout.storage_bytes))
    contents = contents_of(storage) or Contents(layout.storage_bytes, is_present=True)
    if is_blank(storage) or not can_copy:
        contents = Contents(layout.storage_bytes, is_made_up=True)
    elif contents.is_present and not contents.is_mapped:
        if name not in op.written and tensor.nbytes < storage.nbytes():
            layout = _Layout.of(tensor := tensor.clone())
        copy = tensor.untyped_storage().clone()
        contents = contents._replace(compute=lambda: copy, is_present=False)
    operands.append(_Operand(layout, contents))
    return operands[-1]


def _contents_of_outputs(op: Op, operands: list[_Operand], can_keep_operands: bool) -> Contents:
    """They have no `ops` if nothing is known of any operand."""
    inputs = [operand.contents for operand in operands]
    if not can_keep_operands or (inputs and all(contents.is_lost for contents in inputs)):
        return Contents(0, is_made_up=True)
    return Contents(
        0,
        is_made_up=any(contents.is_made_up for contents in inputs),
        is_drawn=op.is_random or any(contents.is_drawn for contents in inputs),
        ops=1 + sum(contents.ops for contents in inputs),
        depth=1 + max((contents.depth for contents in inputs), default=0),
    )


def _outputs(written: list[Any], result: Any) -> list[Any]:
    return written + [tensor for tensor in tensors_in(result) if not any(tensor is each for each in written)]


def _replace(arguments: dict[str, Any], kind: type, replace: Callable[[str, Any], Any]) -> dict[str, Any]:
    def visit(name: str, value: Any) -> Any:
        if isinstance(value, kind):
            return replace(name, value)
        return [visit(name, item) for item in value] if isinstance(value, (list, tuple)) else value

    return {name: visit(name, value) for name, value in arguments.items()}
