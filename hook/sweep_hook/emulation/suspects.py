"""Finds out whether a made-up value that the script has read went on to decide a shape.

Most such reads, of a loss or an accuracy, are only logged. Python's numbers cannot be followed, so a read is blamed
when a tensor then gets a size that is the number itself, or that no tensor has had before.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..torch import sites
from . import reporting
from .ops import tensors_in


class _Read(NamedTuple):
    line: sites.Line
    number: Any  # None if a whole tensor was read.

    def is_among(self, sizes: set[int]) -> bool:
        """A largest index or label gives a size that is one more."""
        return isinstance(self.number, int) and not sizes.isdisjoint((self.number, self.number + 1))


_suspects: list[_Read] = []
_sizes_seen: set[int] = set()
expects_new_sizes = False  # A rehearsal sets this, since it looks for what is new, such as a validation.


def add(number: Any = None) -> None:
    if not reporting.is_silenced():
        _suspects.append(_Read(reporting.current_line(), number))
        del _suspects[:-_MAX_SUSPECTS]


_MAX_SUSPECTS = 8


def clear() -> None:
    """Called as a backward pass starts: by then the step's shapes are decided."""
    _suspects.clear()


def check(args: tuple[Any, ...], result: Any, is_from_host: bool) -> None:
    """Called for each op whose result is a tensor on the GPU."""
    if _suspects:
        new_sizes = set(result.shape) - {size for tensor in tensors_in(args) if tensor.is_cuda for size in tensor.shape}
        if is_from_host:  # It is likely the next batch, whose lengths may be new without any guess.
            _suspects[:] = [read for read in _suspects if read.number is None or read.is_among(new_sizes)]
        blamed = [read for read in _suspects if read.is_among(new_sizes)]
        if not blamed and not expects_new_sizes and not new_sizes <= _sizes_seen:
            blamed = _suspects[-1:]
        for read in blamed:
            _suspects.remove(read)
            what = "values that the GPU computes were made up"
            if read.number is not None:
                what = "a number that the GPU computes was made up"
            reporting.guess(f"{what}, and a tensor's size seems to follow from that", read.line)
    _sizes_seen.update(result.shape)
