"""Indices that an op such as `topk`, `argmax`, `sort` or `multinomial` chooses by values that are not known.

They are drawn at random among the valid ones, so that what follows from them keeps its total: a router sends each token
to k experts, and an assigner keeps k anchors. One line draws the same indices for the same shapes. Checkpointing needs
that, and it keeps a generated sequence from ever meeting its end token.
"""

from __future__ import annotations

import contextlib
import functools
import math
import zlib
from typing import Any

import torch

from . import ends, reporting
from .calls import Call, storage_with
from .ends import End, Kind
from .values import Certainty, Contents, Evaluation, Layout, Unavailable, distinct_part


def contents_of(call: Call, layout: Layout) -> Contents:
    """`layout` is that of the indices."""
    site = reporting.current_site()
    end, seed = ends.asked_for(Kind.CHOICE, site), zlib.crc32(repr(reporting.innermost_line(site)).encode())
    size, dimension = call.operands[0].layout.size, call.arguments.get("dim", _default_dimension(call))
    compute = functools.partial(_draw, size, dimension, layout, end, seed)
    if call.certainty is Certainty.MADE_UP or call.op.is_random:
        contents = Contents(Certainty.POSSIBLE, lambda _: compute())
    else:
        scores = functools.partial(_scores, dimension, end, seed)

        def choose_among_partly_known(evaluation: Evaluation) -> Any:
            with contextlib.suppress(Unavailable):
                return storage_with(call.outputs(evaluation, scores)[-1], layout)
            return compute()

        contents = Contents(Certainty.POSSIBLE, choose_among_partly_known, call.depth)
        contents.comparisons, contents.choices = call.comparisons, call.choices
    contents.choices |= {site}
    return contents


def _default_dimension(call: Call) -> int | None:
    """None for a choice among all elements."""
    return None if call.op.name in ("argmax", "argmin") else -1


def _draw(size: tuple[int, ...], dimension: int | None, layout: Layout, end: End | None, seed: int) -> Any:
    """Each row takes a stretch of one random order, which is far quicker than an order of its own."""
    size, dimension = ((math.prod(size),), 0) if dimension is None or not size else (size, dimension % len(size))
    candidates, rows = size[dimension], (*size[:dimension], *size[dimension + 1 :])
    chosen = math.prod(layout.size) // max(math.prod(rows), 1)
    places = torch.arange(chosen, device="cpu")
    if end is None:
        generator = torch.Generator().manual_seed(seed)
        starts = torch.randint(max(candidates, 1), (*distinct_part(rows), 1), generator=generator, device="cpu")
        indices = torch.randperm(candidates, generator=generator, device="cpu")[(starts + places) % candidates]
    else:
        indices = (places if end is End.LOW else -1 - places) % candidates
    return storage_with(indices.expand(*rows, chosen).movedim(-1, dimension).reshape(layout.size), layout)


def _scores(dimension: int | None, end: End | None, seed: int, layout: Layout) -> Any:
    """They are positive, so that an unknown score beats one that a mask has set to zero."""
    if end is None or dimension is None:
        return 1 + torch.rand(layout.size, generator=torch.Generator().manual_seed(seed), device="cpu")
    ramp = torch.linspace(*((2, 1) if end is End.LOW else (1, 2)), layout.size[dimension], device="cpu")
    return ramp.view(-1, *[1] * (len(layout.size) - 1 - dimension % len(layout.size)))
