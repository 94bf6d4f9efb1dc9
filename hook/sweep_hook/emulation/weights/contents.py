"""What is noted on a storage of the host: whether it holds weights, and where its values are if not in its pages."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .. import sealing
from . import pages

LARGE_BYTES = 1 << 16  # Smaller weights are filled as the script asks.
# So many bytes of weights get pages where the script can do without their values. That is enough for a small model to
# compute on the CPU as it always does. The made-up weights of a large one read as zeros, which take no pages.
SPARE_BYTES = 1 << 28

_CONTENTS = "_sweep_host_contents"
_IS_WEIGHTS = "_sweep_is_weights"
_IS_BLANK = "_sweep_is_blank"

_spared_bytes = 0


class Contents(NamedTuple):
    """The values of a storage at one moment. A storage that simply holds true values has none."""

    nbytes: int
    compute: Callable[[], Any] | None = None  # Gives a storage with the values. None if they are lost or present.
    is_made_up: bool = False
    is_drawn: bool = False  # They follow from a random fill.
    is_present: bool = False  # The storage holds them.
    ops: int = 0  # How many ops `compute` runs, and how many of those in a row.
    depth: int = 0

    @property
    def is_mapped(self) -> bool:
        """Whether the storage is an unchanged part of a file. `compute` then gives another mapping of that part."""
        return self.is_present and self.compute is not None

    @property
    def is_lost(self) -> bool:
        return not self.is_present and self.compute is None


def is_plain(tensor: Any) -> bool:
    """Whether it is an ordinary, dense tensor on any device."""
    return bool(
        tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not (tensor.is_nested or tensor.is_quantized or torch._C._functorch.is_functorch_wrapped_tensor(tensor))
    )


def storage_of(tensor: Any) -> Any:
    """None unless it is an ordinary, dense tensor on the host."""
    return tensor.untyped_storage() if tensor.is_cpu and is_plain(tensor) else None


def covers_storage(tensor: Any) -> bool:
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride())


def contents_of(storage: Any) -> Contents | None:
    contents: Contents | None = getattr(storage, _CONTENTS, None)
    if contents is None or contents.nbytes != storage.nbytes():
        return None
    # A real run draws other weights. Random data stands for itself, since its values may decide shapes.
    return contents._replace(is_made_up=True) if contents.is_drawn and holds_weights(storage) else contents


def set_contents(storage: Any, contents: Contents | None) -> None:
    setattr(storage, _CONTENTS, contents)
    setattr(storage, _IS_BLANK, False)


def holds_weights(storage: Any) -> bool:
    return getattr(storage, _IS_WEIGHTS, False)


def mark_as_weights(storage: Any) -> None:
    setattr(storage, _IS_WEIGHTS, True)


def is_blank(storage: Any) -> bool:
    """Whether it is large, came from `torch.empty`, and has not been written to, not even by compiled code."""
    if not getattr(storage, _IS_BLANK, False):
        return False
    setattr(storage, _IS_BLANK, pages.is_untouched(storage))
    return bool(getattr(storage, _IS_BLANK))


def mark_as_blank(storage: Any) -> None:
    pages.discard(storage)
    setattr(storage, _IS_BLANK, True)


def is_made_up(tensor: Any) -> bool:
    """Whether a real run would have other values in this tensor on the host."""
    contents = contents_of(storage_of(tensor))
    return contents is not None and contents.is_made_up


def leave_without_values(tensor: Any) -> None:
    """For an empty tensor that stands for values which were not computed. Only one on the host is marked."""
    storage = storage_of(tensor)
    if storage is not None and storage.nbytes() >= LARGE_BYTES:
        set_contents(storage, Contents(storage.nbytes(), is_made_up=True))


def later_values(tensor: Any) -> Callable[[], Any] | None:
    """A function that gives a storage with the values that the tensor's has now, if that needs no copy until then."""
    contents = contents_of(storage_of(tensor))
    return None if contents is None else contents.compute


def take_spare_pages(nbytes: int) -> bool:
    global _spared_bytes
    is_enough = _spared_bytes + nbytes <= SPARE_BYTES
    _spared_bytes += nbytes if is_enough else 0
    return is_enough


def before_reading(storage: Any) -> None:
    """Must be called before the values of a storage reach the script."""
    contents = contents_of(storage)
    if contents is not None:
        if contents.is_made_up:
            sealing.before_made_up_value()
        fill_in(storage)


def before_writing(storage: Any) -> None:
    """For a write that changes only some of the values, or that the hook does not see."""
    fill_in(storage)
    contents = contents_of(storage)
    is_made_up = contents is not None and contents.is_made_up
    set_contents(storage, Contents(storage.nbytes(), is_made_up=True, is_present=True) if is_made_up else None)


def fill_in(storage: Any) -> None:
    contents = contents_of(storage)
    if contents is None or contents.is_present:
        return
    can_do_without = contents.is_made_up and holds_weights(storage)
    if contents.compute is None or (can_do_without and not take_spare_pages(contents.nbytes)):
        if pages.is_private(storage):
            pages.clear(storage)
        set_contents(storage, Contents(contents.nbytes, is_made_up=True))
        return
    values = contents.compute()
    ctypes.memmove(storage.data_ptr(), values.data_ptr(), contents.nbytes)
    is_remembered = contents.is_made_up or contents.is_drawn
    set_contents(storage, contents._replace(compute=None, is_present=True, ops=0, depth=0) if is_remembered else None)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For the hook's own ops. Neither a mode nor autograd nor autocast sees them."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad(), torch._C._DisableAutocast():
        yield
