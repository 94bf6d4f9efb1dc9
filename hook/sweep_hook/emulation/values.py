"""What is known of the values in the emulated GPU's memory.

Values belong to a storage, so that all views of it share them. They are computed on the CPU, and only when the script
reads them. A storage of which nothing is known is given made-up values then.
"""

from __future__ import annotations

import copy
import enum
import math
from typing import Any, Callable, Mapping, NamedTuple

import torch

from ..torch.sites import Site
from . import library, weights

# Larger tensors are not followed. The first limit is for masks, labels and indices, and the second for all else.
_MAX_INTEGRAL_BYTES = 1 << 30
MAX_FLOAT_VALUES = 1 << 20
# More floats are followed through the ops that go through them once, as an assigner's do.
_MAX_ONE_PASS_FLOAT_VALUES = 1 << 27
# Computing on more made-up values than this would take seconds.
_MAX_MADE_UP_VALUES = 1 << 26
# More made-up values than this repeat along the first dimensions.
_MAX_DISTINCT_VALUES = 1 << 22

_ATTRIBUTE = "_sweep_contents"
_UNCHANGING = "_sweep_is_unchanging"

highest_made_up = 0.99  # A rehearsal lowers this as it goes, so that a script sees its loss fall.


class Certainty(enum.IntEnum):
    """A result is as uncertain as the most uncertain value that went into it."""

    EXACT = 0
    IF_FINITE = 1  # Exact as long as the run computes no NaN and no infinity.
    IF_RANKS_ALIKE = 2  # Exact as long as every rank gave a collective the same values as this one.
    POSSIBLE = 3  # A real run could have these. They follow from its comparisons and choices of unknown values.
    GUESSED = 4  # Known values, at positions that were made up.
    PARTLY_MADE_UP = 5  # Floats of which some are known, such as the zeros of a masked tensor. NaN marks the others.
    MADE_UP = 6

    def is_true_of_real_run(self) -> bool:
        return self <= Certainty.IF_FINITE


class Unavailable(Exception):
    """The values cannot be computed on the CPU, or not in good time."""


class Layout(NamedTuple):
    """Where a tensor lies in its storage."""

    dtype: Any
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    storage_bytes: int

    @classmethod
    def of(cls, tensor: Any) -> Layout:
        storage_bytes = tensor.untyped_storage().nbytes()
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), storage_bytes)

    def view(self, storage: Any) -> Any:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.size, self.stride)

    def new_storage(self) -> Any:
        return torch.empty(self.storage_bytes, dtype=torch.uint8, device="cpu").untyped_storage()

    def is_integral(self) -> bool:
        return is_integral(self.dtype)

    def is_small_enough(self) -> bool:
        limit = _MAX_INTEGRAL_BYTES if self.is_integral() else MAX_FLOAT_VALUES * self.dtype.itemsize
        return bool(self.storage_bytes <= limit)

    def is_small_enough_for_one_pass(self) -> bool:
        is_in_reach = self.storage_bytes <= _MAX_ONE_PASS_FLOAT_VALUES * self.dtype.itemsize
        return self.is_small_enough() or (is_in_reach and not self.is_integral())

    def whole_storage(self) -> Layout:
        return self._replace(size=(self.storage_bytes // self.dtype.itemsize,), stride=(1,), offset=0)

    def fills_storage(self) -> bool:
        return bool(math.prod(self.size) * self.dtype.itemsize == self.storage_bytes)


class Outcome(NamedTuple):
    """What a comparison gives for all the elements that are not known."""

    answer: bool
    has_exception: bool = False  # Whether the first of them gets the other answer, so that no selection is empty.


class Evaluation:
    """One computation of values that depend on comparisons. Made-up values decide those that have no outcome here."""

    def __init__(self, outcomes: Mapping[Site, Outcome] | None = None) -> None:
        self.outcomes = outcomes or {}
        self.storages: dict[Contents, Any] = {}


class Contents:
    """The values of one storage. They never change: a write gives the storage new `Contents`."""

    def __init__(self, certainty: Certainty, compute: Callable[[Evaluation], Any], depth: int = 0) -> None:
        """`compute` returns a storage on the CPU. `depth` is how many computations wait behind it, in a row."""
        self.certainty = certainty
        self.depth = depth
        # Where the script compared unknown values on the way to these, and where it chose among such values.
        self.comparisons: frozenset[Site] = frozenset()
        self.choices: frozenset[Site] = frozenset()
        self.is_mask = False  # Whether these are floats that were made from integers or from zeros.
        self.storage_bytes = 0
        self.uniform: Any = None  # The one value of all elements, for a mask that may be too large to compute.
        # Set for a tensor that was only just filled with a constant, which is how extensions prepare their outputs.
        self.launches_at_fill: int | None = None
        self._compute: Callable[[Evaluation], Any] | None = compute
        self._storage: Any = None

    def storage(self, evaluation: Evaluation) -> Any:
        if self._compute is not None and self.comparisons:
            if self not in evaluation.storages:
                evaluation.storages[self] = self._compute(evaluation)
            return evaluation.storages[self]
        if self._compute is not None:
            self._storage = self._compute(evaluation)
            self._compute, self.depth = None, 0
        return self._storage


class _Blank(NamedTuple):
    foreign_launches: int  # A later one may have written to the storage.


class Operand(NamedTuple):
    """A tensor's values at one moment."""

    layout: Layout
    contents: Contents | None  # None if nothing is known.

    @property
    def certainty(self) -> Certainty:
        return Certainty.MADE_UP if self.contents is None else self.contents.certainty

    def on_cpu(self, evaluation: Evaluation) -> Any:
        """The result must not be written to."""
        if self.contents is None:
            if math.prod(self.layout.size) > _MAX_MADE_UP_VALUES:
                raise Unavailable
            return make_up(self.layout)
        if self.contents.uniform is not None:
            return torch.tensor(self.contents.uniform, dtype=self.layout.dtype, device="cpu").expand(self.layout.size)
        return self.layout.view(self.contents.storage(evaluation))

    def copy_of_storage(self, evaluation: Evaluation) -> Any:
        if self.contents is not None and self.contents.uniform is None:
            return self.contents.storage(evaluation).clone()
        return self._replace(layout=self.layout.whole_storage()).on_cpu(evaluation).contiguous().untyped_storage()


def is_integral(dtype: Any) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def is_mask(contents: Contents | None, dtype: Any) -> bool:
    """Whether the values are known, and likely to have zeros that hide other values in a product."""
    return contents is not None and contents.certainty < Certainty.MADE_UP and (contents.is_mask or is_integral(dtype))


def is_followed(value: object) -> bool:
    """Whether it is an ordinary, dense tensor on the GPU."""
    return (
        isinstance(value, torch.Tensor)
        and value.is_cuda
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and value.layout is torch.strided
        and not value.is_nested
    )


def contents_of(tensor: Any) -> Contents | None:
    storage = tensor.untyped_storage()
    contents = getattr(storage, _ATTRIBUTE, None)
    if not isinstance(contents, Contents) or contents.storage_bytes != storage.nbytes():
        return None
    may_be_overwritten = contents.launches_at_fill not in (None, library.foreign_launches())
    return None if may_be_overwritten else contents


def set_contents(tensor: Any, contents: Contents | None) -> None:
    storage = tensor.untyped_storage()
    if contents is not None:
        contents.storage_bytes = storage.nbytes()
    setattr(storage, _ATTRIBUTE, contents)


def mark_as_blank(tensor: Any) -> None:
    """Such a storage has no contents, but gets them when known values are written into a part of it."""
    setattr(tensor.untyped_storage(), _ATTRIBUTE, _Blank(library.foreign_launches()))


def is_blank(tensor: Any) -> bool:
    mark = getattr(tensor.untyped_storage(), _ATTRIBUTE, None)
    return isinstance(mark, _Blank) and mark.foreign_launches == library.foreign_launches()


def limit_certainty(tensor: Any, certainty: Certainty) -> None:
    """Keeps the values of the tensor's storage, and makes them at most this certain."""
    contents = contents_of(tensor)
    if contents is not None and contents.certainty < certainty:
        contents = copy.copy(contents)
        contents.certainty = certainty
        set_contents(tensor, contents)


def operand_of(tensor: Any) -> Operand:
    """A tensor on the CPU is copied, since the script may change it before its values are needed."""
    if tensor.is_cuda:
        return Operand(Layout.of(tensor), contents_of(tensor))
    size = tuple(tensor.shape)
    layout = Layout(tensor.dtype, size, _dense_strides(size), 0, tensor.numel() * tensor.element_size())
    if tensor.requires_grad or weights.is_made_up(tensor) or not layout.is_small_enough():
        return Operand(layout, None)
    if (compute := weights.later_values(tensor)) is not None:
        return Operand(Layout.of(tensor), Contents(Certainty.EXACT, lambda _: compute()))
    if is_unchanging(tensor):
        return Operand(Layout.of(tensor), known(tensor.untyped_storage(), Certainty.EXACT))
    storage = layout.new_storage()
    layout.view(storage).copy_(tensor)
    return Operand(layout, known(storage, Certainty.EXACT))


def mark_as_unchanging(tensor: Any) -> None:
    """For a tensor on the CPU that is sent to the GPU again and again. Its values are then not copied each time."""
    setattr(tensor.untyped_storage(), _UNCHANGING, True)


def is_unchanging(tensor: Any) -> bool:
    return bool(getattr(tensor.untyped_storage(), _UNCHANGING, False))


def known(storage: Any, certainty: Certainty) -> Contents:
    return Contents(certainty, lambda _: storage)


def uniform(value: Any, certainty: Certainty) -> Contents:
    contents = known(None, certainty)
    contents.uniform = value
    return contents


def is_made_up(tensor: Any) -> bool:
    """Whether the script would get made-up values if it read this GPU tensor."""
    contents = contents_of(tensor)
    return contents is None or contents.certainty >= Certainty.PARTLY_MADE_UP


def make_up(layout: Layout) -> Any:
    """Values that pass a healthy run's checks: ones, or floats between 0 and 1. The same shape gets the same values."""
    if layout.is_integral():
        return torch.ones((), dtype=layout.dtype, device="cpu").expand(layout.size)
    values = torch.empty(distinct_part(layout.size), dtype=torch.float32, device="cpu")
    values.uniform_(highest_made_up / 99, highest_made_up, generator=torch.Generator().manual_seed(0))
    return values.to(layout.dtype).expand(layout.size)


def distinct_part(size: tuple[int, ...]) -> list[int]:
    """`size` with its first dimensions set to 1 until it is small enough to draw. Values repeat along those."""
    distinct = list(size)
    for dimension in range(len(distinct)):
        if math.prod(distinct) > _MAX_DISTINCT_VALUES:
            distinct[dimension] = 1
    return distinct


def _dense_strides(size: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(size[dimension + 1 :]) for dimension in range(len(size)))
