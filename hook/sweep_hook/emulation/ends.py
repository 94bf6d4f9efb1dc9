"""The two ends of a guess. sweep runs a script again with some guesses at an end, to see how much memory hangs on them.

src/trial/guess.rs has the same kinds and ends, and src/runner/guesses.rs chooses the runs.
"""

from __future__ import annotations

import collections
import enum

from .. import link
from ..torch.sites import Line, Site
from . import reporting


class End(enum.Enum):
    LOW = "low"
    HIGH = "high"


class Kind(enum.Enum):
    """Each has its words for the report."""

    MASK = "a mask depends on values that the GPU computes, and selects from one element to all that it can"
    CONDITION = "a condition depends on values that the GPU computes, and may be true or false"
    CHOICE = "indices are chosen by values that the GPU computes, and may be spread evenly or all alike"
    NUMBER = "a number that the GPU computes was made up, and decides a branch or a size"
    INTEGER = "an integer that the GPU computes was made up, and decides a branch or a size"


_times_asked: collections.Counter[tuple[str, Line]] = collections.Counter()


def report(kind: Kind, site: Site) -> None:
    reporting.guess(kind.value, site, kind.name.lower())


def asked_for(kind: Kind, site: Site) -> End | None:
    """The end at which this trial is to hold a guess, if any."""
    ends = (link.EMULATION or {}).get("ends")
    if not ends or reporting.is_silenced():
        return None
    key = kind.name.lower(), reporting.innermost_line(site)
    end = next((end for it, end in ends if (it["kind"], (it["file"], it["line"])) == key), None)
    if end == "alternating":
        _times_asked[key] += 1
        return End.LOW if _times_asked[key] % 2 else End.HIGH
    return None if end is None else End(end)


def guess(kind: Kind, site: Site) -> End | None:
    report(kind, site)
    return asked_for(kind, site)
