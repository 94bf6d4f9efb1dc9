"""Finds the batches of a data set that take the most memory, and has the loader's own function collate them."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import math
import os
import random
import sys
from typing import Any, Iterator, NamedTuple, Tuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .. import link
from ..emulation import seeds
from . import activities
from .skeleton import arrays_in

# Reading stops after this many samples or bytes, or after the first few if those all have one shape.
_MAX_SAMPLES = 20_000
_MAX_BYTES = 1 << 31
_FIRST_SAMPLES = 64
# Of a shuffled data set, a batch is taken that only this share of runs will exceed. The headroom is for those.
_SHARE_OF_WORSE_RUNS = 0.05
# To find it, the batches of this many runs are drawn, unless they hold more samples than this.
_DRAWN_RUNS = 100
_MAX_DRAWN_SAMPLES = 4_000_000
# A function that collates at a random size is called this often.
_RANDOM_COLLATIONS = 16
# These samplers give every sample, whatever its size, so their batches can be worked out without drawing them.
_PLAIN_SAMPLERS = ("SequentialSampler", "RandomSampler", "SeedableRandomSampler", "DistributedSampler")

Shapes = Tuple[Tuple[int, ...], ...]


class Findings(NamedTuple):
    batches: list[Any]
    samples_read: int


def shapes_of(batch: Any) -> Shapes:
    return tuple(tuple(array.shape) for array in arrays_in(batch))


def elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def describe(batch: Any) -> tuple[str, str | None]:
    """The name of the activity that trains on this batch, and the shape of its largest tensor."""
    largest = max(arrays_in(batch), key=lambda array: math.prod(array.shape), default=None)
    if largest is None:
        return activities.LARGEST_BATCH, None
    is_text = len(largest.shape) == 2 and largest.dtype in (torch.int64, torch.int32) and largest.shape[0] != 2
    if is_text:
        return activities.LONGEST_BATCH, f"{largest.shape[1]} tokens"
    return activities.LARGEST_BATCH, " x ".join(map(str, largest.shape))


def repeated_batch_sampler(loader: Any) -> Any:
    """The one that a loader goes through for ever, as Ultralytics' and timm's do to keep their workers. Else None."""
    inner = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return inner if isinstance(inner, torch.utils.data.BatchSampler) else None


class Samples:
    """Reads the samples of a loader's data set in this process. Each has a seed, so that it is the same every time."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        batch_sampler = repeated_batch_sampler(loader) or loader.batch_sampler
        while hasattr(batch_sampler, "batch_sampler"):  # Accelerate wraps the script's own.
            batch_sampler = batch_sampler.batch_sampler
        self.batch_sampler = batch_sampler
        self.sampler: Any = loader.sampler if batch_sampler is None else getattr(batch_sampler, "sampler", None)
        has_plain_batches = batch_sampler is None or type(batch_sampler) is torch.utils.data.BatchSampler
        self.is_plain = has_plain_batches and type(self.sampler).__name__ in _PLAIN_SAMPLERS
        self.batch_size: int = getattr(batch_sampler, "batch_size", None) or 1

    def first_shapes(self) -> Shapes | None:
        """They change if the script gives a later epoch another transform."""
        with _apart_from_script(), contextlib.suppress(Exception):  # The data set may work only in a worker.
            return self._shapes_of_sample(0)
        return None

    def largest_batches(self, batches_in_run: int) -> Findings:
        """There are none if all samples have one shape."""
        if self.is_plain and self.batch_size > 1 and self.loader.collate_fn is torch.utils.data.default_collate:
            return Findings([], 0)  # That function stacks the samples, and so takes only one shape.
        with _apart_from_script():
            drawn = self._draw_batches()
            shapes = self._read_shapes([index for batch in drawn for index in batch])
            if len(set(shapes.values())) == 1:
                return Findings([], len(shapes))
            sizes = {index: elements(it) for index, it in shapes.items()}
            if self.is_plain and getattr(self.sampler, "shuffle", "Random" in type(self.sampler).__name__):
                chosen = self._worst_when_shuffled(shapes, sizes, batches_in_run)
            else:
                # A batch takes memory by its longest sample if it is padded, and by their sum if it is joined.
                known = [[sizes.get(_key(index), 0) for index in batch] for batch in drawn]
                chosen = [drawn[known.index(max(known, key=by))] for by in (lambda it: len(it) * max(it), sum)]
            return Findings(_without_smaller([self._collate_largest(batch) for batch in chosen]), len(shapes))

    def _draw_batches(self) -> list[list[Any]]:
        if self.is_plain:
            count, size = len(self.loader.dataset), self.batch_size
            starts = range(0, count, size)
            # The batches lie evenly over the data, in an order that is even wherever the reading stops.
            chosen = random.Random(0).sample(starts, min(len(starts), -(-_MAX_SAMPLES // size)))
            ends = dict.fromkeys([starts[max(0, count // size - 1)], 0, *chosen])  # Sorted data is largest at an end.
            return [list(range(start, min(count, start + size))) for start in ends]
        batches: list[list[Any]] = []
        count = 0
        for batch in ([index] for index in self.sampler) if self.batch_sampler is None else self.batch_sampler:
            batches.append(list(batch))
            count += len(batches[-1])
            if count >= _MAX_SAMPLES:
                break
        return batches

    def _read_shapes(self, indices: list[Any]) -> dict[Any, Shapes]:
        """Later trials find the shapes in sweep's folder."""
        first = random.Random(0).sample(indices, min(len(indices), _FIRST_SAMPLES))
        shapes = {_key(index): self._shapes_of_sample(index) for index in first}
        if len(set(shapes.values())) == 1:
            return shapes
        count = len(self.loader.dataset) if self.is_plain else 0
        landmarks = [self._shapes_of_sample(index) for index in range(0, count, 1 + count // _FIRST_SAMPLES)]
        digest = hashlib.sha256(repr((count, landmarks or shapes)).encode()).hexdigest()
        path = os.path.join(link.SWEEP_FOLDER, f"shapes-{digest}.json")
        saved: dict[Any, Shapes] = {}
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            saved = {key: tuple(map(tuple, it)) for key, it in json.load(file)}
        read_bytes = 0
        for index in indices:
            key = _key(index)
            shapes[key] = shapes.get(key) or saved.get(key) or self._shapes_of_sample(index)
            read_bytes += 2 * elements(shapes[key])  # It was collated twice, and an element is about four bytes.
            if read_bytes > _MAX_BYTES:
                break
        with contextlib.suppress(OSError), open(path, "w") as file:
            json.dump(list({**saved, **shapes}.items()), file)
        return shapes

    def _worst_when_shuffled(
        self, shapes: dict[Any, Shapes], sizes: dict[Any, int], batches_in_run: int
    ) -> list[list[Any]]:
        """Any sample can come, but the largest never all come together."""
        indices, size = list(sizes), min(self.batch_size, len(sizes))
        as_tensor, generator = torch.tensor(list(sizes.values()), device="cpu"), torch.Generator().manual_seed(0)
        epochs = math.ceil(min(_DRAWN_RUNS * batches_in_run * size, _MAX_DRAWN_SAMPLES) / len(indices))
        orders = (torch.randperm(len(indices), generator=generator, device="cpu") for _ in range(epochs))
        batches = torch.cat([order[: len(indices) // size * size].view(-1, size) for order in orders])
        rank = min(len(batches), math.ceil(_SHARE_OF_WORSE_RUNS * len(batches) / batches_in_run))
        worst = [indices[place] for place in batches[as_tensor[batches].sum(1).topk(rank).indices[-1]].tolist()]
        # The tallest image and the widest may be two, as may the longest source and the longest target.
        sides = {index: (sizes[index], *itertools.chain(*shapes[index])) for index in indices}
        places = range(min(map(len, sides.values())))
        extremes = list(dict.fromkeys(max(indices, key=lambda index: sides[index][place]) for place in places))
        ordinary = sorted(indices, key=sizes.__getitem__)[max(0, len(indices) - size) // 2 :]
        filled = (itertools.islice(itertools.cycle(batch), self.batch_size) for batch in (worst, extremes + ordinary))
        return [list(batch) for batch in filled]

    def _collate_largest(self, indices: list[Any]) -> Any:
        samples = [self._sample(index) for index in indices]
        largest, *_ = batches = [self._collate(samples, seed) for seed in (0, 1)]
        if shapes_of(batches[0]) != shapes_of(batches[1]):
            more = (self._collate(samples, seed) for seed in range(2, _RANDOM_COLLATIONS))
            largest = max(itertools.chain(batches, more), key=lambda batch: elements(shapes_of(batch)))
        return largest

    def _shapes_of_sample(self, index: Any) -> Shapes:
        """Only the collation shows how large a text or a file's name becomes. Mixup refuses a batch of one."""
        sample = self._sample(index)
        return shapes_of(self.loader.collate_fn(sample if self.batch_sampler is None else [sample, _copy(sample)]))

    def _sample(self, index: Any) -> Any:
        seeds.seed_all(index if isinstance(index, int) else 0)
        dataset = self.loader.dataset
        return dataset[index] if hasattr(dataset, "__getitem__") else dataset.__getitems__([index])[0]

    def _collate(self, samples: list[Any], seed: int) -> Any:
        seeds.seed_all(seed)
        copies = list(map(_copy, samples))
        return self.loader.collate_fn(copies[0] if self.batch_sampler is None else copies)


def _copy(sample: Any) -> Any:
    """A function that collates may take keys out of its samples."""
    return dict(sample) if type(sample) is dict else sample


def _key(index: Any) -> Any:
    return index if isinstance(index, int) else repr(index)


def _without_smaller(batches: list[Any]) -> list[Any]:
    """Leaves out a batch that is nowhere larger than another."""
    sides = [tuple(itertools.chain(*shapes_of(batch))) for batch in batches]
    kept = dict(zip(sides, batches))

    def is_within(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
        return one != other and len(one) == len(other) and all(a <= b for a, b in zip(one, other))

    return [batch for one, batch in kept.items() if not any(is_within(one, other) for other in kept)]


@contextlib.contextmanager
def _apart_from_script() -> Iterator[None]:
    """Puts the random generators back afterwards, and spares the reading the tracker's cost."""
    numpy = sys.modules.get("numpy.random")
    states = random.getstate(), torch.get_rng_state(), numpy and numpy.get_state()
    try:
        with _disable_current_modes():
            yield
    finally:
        random.setstate(states[0])
        torch.set_rng_state(states[1])
        if numpy:
            numpy.set_state(states[2])
