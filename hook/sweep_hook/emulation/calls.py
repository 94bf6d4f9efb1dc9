"""An op's call on the GPU, kept so that it can be repeated on the CPU if its values are ever read."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, Iterator

import torch

from ..torch.ops import Op, tensors_in
from ..torch.sites import Site
from . import values
from .values import Certainty, Evaluation, Layout, Operand, Unavailable

_INDEX_ARGUMENTS = ("index", "indices")


class Call:
    def __init__(self, op: Op, arguments: dict[str, Any], takes_nan: bool = False) -> None:
        """Without `takes_nan`, an operand that is partly made up counts as wholly so."""
        self.op = op
        self._takes_nan = takes_nan
        self.operands: list[Operand] = []
        self.certainty = Certainty.EXACT
        self.has_mask = False  # Whether an operand is integral, or was made from integers or from zeros.
        self.arguments = {name: self._keep(name, value) for name, value in arguments.items()}
        sources = [operand.contents for operand in self.operands if operand.contents]
        self.depth = 1 + max((source.depth for source in sources), default=0)
        self.comparisons: frozenset[Site] = frozenset().union(*(source.comparisons for source in sources))
        self.choices: frozenset[Site] = frozenset().union(*(source.choices for source in sources))
        # Checkpointing puts the generator's offset back before it repeats an op, and so gets the same values again.
        self.seed = _generator_offset() if op.is_random else None
        self._outputs: list[Any] | None = None

    def _keep(self, name: str, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._keep(name, item) for item in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, torch.Generator):
            return None
        if not isinstance(value, torch.Tensor):
            return value
        operand = self._operand(name, value)
        self.operands.append(operand)
        if name in _INDEX_ARGUMENTS and value.dtype is not torch.bool:
            self.certainty = max(self.certainty, min(operand.certainty, Certainty.GUESSED))
        else:
            self.certainty = max(self.certainty, operand.certainty)
            self.has_mask |= values.is_mask(operand.contents, value.dtype)
        return operand

    def _operand(self, name: str, tensor: Any) -> Operand:
        is_written = name in self.op.written
        is_overwritten = name in self.op.ignored and (not is_written or Layout.of(tensor).fills_storage())
        if is_overwritten or (is_written and values.is_blank(tensor)):
            return Operand(Layout.of(tensor), values.uniform(0, Certainty.EXACT))
        operand = values.operand_of(tensor)
        is_too_costly = not (self.op.is_one_pass or operand.layout.is_small_enough())
        if is_too_costly or (operand.certainty is Certainty.PARTLY_MADE_UP and not self._takes_nan):
            operand = Operand(operand.layout, None)
        is_mask = self.op.name == "nonzero" or (name != "self" and tensor.dtype is torch.bool)
        if self.op.is_selecting and is_mask and operand.certainty is Certainty.MADE_UP:
            return Operand(operand.layout, values.uniform(1, Certainty.GUESSED))  # `reads.py` selects every element.
        return operand

    def mark_unknown_floats(self) -> None:
        """Gives NaN to the operands of which nothing is known, so that the result shows where they have gone."""
        marks = values.uniform(math.nan, Certainty.PARTLY_MADE_UP)
        self.arguments = _replace_operands(self.arguments, lambda _, it: Operand(it.layout, it.contents or marks))
        self.certainty = Certainty.PARTLY_MADE_UP

    def is_uniform(self) -> bool:
        """Whether all elements of the result are equal, because those of each operand are."""
        are_uniform = (operand.contents and operand.contents.uniform is not None for operand in self.operands)
        return self.op.keeps_uniform and not self.op.written and bool(self.operands) and all(are_uniform)

    def uniform_value(self) -> Any:
        def one_element(operand: Operand) -> Any:
            size = tuple(min(length, 1) for length in operand.layout.size)
            return operand._replace(layout=operand.layout._replace(size=size)).on_cpu(Evaluation())

        with _failing_as_unavailable():
            return self.op.function(**_replace_operands(self.arguments, lambda _, operand: one_element(operand))).item()

    def result(self) -> Any:
        """What the op returns on the CPU."""
        return self._run([], Evaluation(), None)

    def output_storage(self, index: int, layout: Layout, evaluation: Evaluation) -> Any:
        if self.comparisons:
            return storage_with(self.outputs(evaluation)[index], layout)
        if self._outputs is None:
            self._outputs = self.outputs(evaluation)
            self.operands, self.arguments = [], {}
        return storage_with(self._outputs[index], layout)

    def outputs(self, evaluation: Evaluation, for_nan: Callable[[Layout], Any] | None = None) -> list[Any]:
        """The tensors that the op writes to, and then the new ones that it returns.

        `for_nan` gives the values for the unknown elements of an operand that is partly made up.
        """
        written: list[Any] = []
        result = self._run(written, evaluation, for_nan)
        return written + (list(tensors_in(result)) if self.op.has_new_results else [])

    def _run(self, written: list[Any], evaluation: Evaluation, for_nan: Callable[[Layout], Any] | None) -> Any:
        def on_cpu(name: str, operand: Operand) -> Any:
            is_filled_in = for_nan is not None and operand.certainty is Certainty.PARTLY_MADE_UP
            if name not in self.op.written and not is_filled_in:
                return operand.on_cpu(evaluation)
            tensor = operand.layout.view(operand.copy_of_storage(evaluation))
            if for_nan is not None and is_filled_in:
                filled = torch.where(tensor.isnan(), for_nan(operand.layout), tensor)
                tensor = tensor.copy_(filled) if name in self.op.written else filled
            written.extend([tensor] if name in self.op.written else [])
            return tensor

        with _failing_as_unavailable():
            arguments = _replace_operands(self.arguments, on_cpu)
            if self.op.is_product and self.certainty is Certainty.PARTLY_MADE_UP:
                is_zero = (arguments["self"] == 0) | (arguments["other"] == 0)  # Zero times any value is zero.
                return self.op.function(**arguments).masked_fill_(is_zero, 0)
            if self.seed is None:
                return self.op.function(**arguments)
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.seed)
                return self.op.function(**arguments)


def storage_with(tensor: Any, layout: Layout) -> Any:
    """A storage in which the values of this CPU tensor lie as `layout` says."""
    if Layout.of(tensor) == layout:
        return tensor.untyped_storage()
    if tuple(tensor.shape) != layout.size:
        raise Unavailable
    storage = layout.new_storage()
    layout.view(storage).copy_(tensor)
    return storage


def _replace_operands(arguments: dict[str, Any], replace: Callable[[str, Operand], Any]) -> dict[str, Any]:
    def visit(name: str, value: Any) -> Any:
        if isinstance(value, Operand):
            return replace(name, value)
        return [visit(name, item) for item in value] if isinstance(value, list) else value

    return {name: visit(name, value) for name, value in arguments.items()}


@contextlib.contextmanager
def _failing_as_unavailable() -> Iterator[None]:
    """An op may have no code for the CPU, or reject made-up values."""
    try:
        yield
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise Unavailable from error


def _generator_offset() -> int:
    if torch.cuda.is_current_stream_capturing():
        return 0
    return int(torch.cuda.default_generators[torch.cuda.current_device()].get_offset())
