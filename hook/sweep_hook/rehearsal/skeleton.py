"""Takes the tensors out of any object, such as a batch or a model's output, and builds it again around others."""

from __future__ import annotations

import io
import pickle
import sys
import types
from typing import Any, Sequence

import torch

# These are shared with the copy. Pickle could not name a local class, and a module is too large to copy.
_SHARED_TYPES = (type, types.FunctionType, types.MethodType, types.ModuleType, torch.nn.Module)


class Skeleton:
    """An object's containers and plain values. Pickle walks them, so the script's own classes work too."""

    def __init__(self, pickled: bytes, parts: list[Any]) -> None:
        self.pickled = pickled
        self._parts = parts  # What was taken out, with None in place of each tensor.

    def build(self, tensors: Sequence[Any]) -> Any:
        remaining = iter(tensors)
        parts = [next(remaining) if part is None else part for part in self._parts]
        return _Unpickler(self.pickled, parts).load()


def take_apart(value: Any) -> tuple[Skeleton, list[Any]] | None:
    """The skeleton and the tensors, or None if the object cannot be pickled."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except Exception:  # Pickling runs the script's own code.
        return None
    tensors = [part for part in pickler.parts if isinstance(part, torch.Tensor)]
    others = [None if isinstance(part, torch.Tensor) else part for part in pickler.parts]
    return Skeleton(file.getvalue(), others), tensors


def arrays_in(value: Any) -> list[Any]:
    """The tensors and NumPy arrays of an object."""
    pickler = _Pickler(io.BytesIO(), getattr(sys.modules.get("numpy"), "ndarray", torch.Tensor))
    pickler.dump(value)
    return [part for part in pickler.parts if not isinstance(part, _SHARED_TYPES)]


def _part(index: int) -> Any:
    """Pickle refers to this function by name, and `_Unpickler` puts a look-up in its place."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, *more_types: type) -> None:
        super().__init__(file)
        self.parts: list[Any] = []
        self.types = (torch.Tensor, *_SHARED_TYPES, *more_types)

    def reducer_override(self, value: Any) -> Any:
        if value is _part or not isinstance(value, self.types):
            return NotImplemented
        self.parts.append(value)
        return _part, (len(self.parts) - 1,)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self.parts = parts

    def find_class(self, module: str, name: str) -> Any:
        return self.parts.__getitem__ if module == __name__ else super().find_class(module, name)
