"""Reads the batches that a script's data loaders deliver, and finds the loader that it trains on."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator

from .. import link
from ..patching import wrap

# A script that starts so many epochs on a loader without a batch, and takes no step, never will.
_MAX_EMPTY_EPOCHS = 100
# Only the first tensors of a batch, and only its first levels of nesting, are looked at.
_MAX_ITEMS = 16
_MAX_DEPTH = 4


@dataclass(eq=False)
class LoaderRecord:
    """What is known of the loaders over one data set. A script may make a new one for each epoch."""

    requested: int | None  # The batch size that the loader was given.
    samples: int | None  # The length of an epoch. A stream has none.
    data: str  # What sweep calls the data set.
    leaves_one_sample: bool = False  # Whether each epoch ends with a batch of a single sample.
    largest: int = 0  # The most samples that a batch has held.
    has_short_batch: bool = False  # Whether a batch has held fewer than that.
    has_delivered: bool = False
    sample_shapes: set[object] = field(default_factory=set)  # Two at most, which is enough to tell that they differ.
    batches_in_step: int = 0  # How many it has delivered since the last step ended.
    backward_passes: int = 0  # How many have followed one of its batches.

    def cannot_fill_a_batch(self) -> bool:
        return self.samples is not None and self.requested is not None and self.samples < self.requested


class LoaderWatcher:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.records: dict[object, LoaderRecord] = {}
        self.delivered_last: LoaderRecord | None = None  # The last to deliver since the last backward pass.
        self.backward_passes = 0
        self.empty_epochs = 0
        data = torch.utils.data
        iterator = data.dataloader._BaseDataLoaderIter
        wrap(data.DataLoader, "__init__", self._create_loader)
        wrap(iterator, "__init__", self._create_iterator)
        wrap(iterator, "_reset", self._reset_iterator)
        wrap(iterator, "_next_index", self._next_indices)
        wrap(iterator, "__next__", self._next_batch)

    def count_backward(self) -> LoaderRecord | None:
        """Returns the loader whose batch this backward pass is for, if one has delivered since the last pass."""
        self.backward_passes += 1
        record, self.delivered_last = self.delivered_last, None
        if record is not None:
            record.backward_passes += 1
        return record

    def training_loader(self) -> LoaderRecord | None:
        """The loader whose batches were most often followed by a backward pass."""
        record = max(self.records.values(), key=lambda record: record.backward_passes, default=None)
        if record is None or record.backward_passes == 0:
            return None
        # A loader that was only read before training, to compute statistics perhaps, has a size of its own.
        was_read_once = record.backward_passes == 1 and self.backward_passes > 1
        return None if was_read_once and record.requested != link.BATCH else record

    def _create_loader(self, initialize: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
        """A loader that drops its only batch may never be iterated: a script can first divide by its length."""
        initialize(loader, *args, **kwargs)
        if _drops_last(loader):
            record = self._record_of(loader)
            if record.cannot_fill_a_batch():
                link.send("empty_loader", requested=record.requested, samples=record.samples)

    def _create_iterator(self, initialize: Callable[..., None], iterator: Any, loader: Any) -> None:
        iterator._sweep_record = self._record_of(loader)
        # The sizes of the batches whose indices have been drawn. With workers, that runs ahead of the script.
        iterator._sweep_sizes = collections.deque()
        initialize(iterator, loader)

    def _reset_iterator(self, reset: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        iterator._sweep_sizes = collections.deque()
        reset(iterator, *args, **kwargs)

    def _next_indices(self, next_index: Callable[[Any], Any], iterator: Any) -> Any:
        indices = next_index(iterator)
        is_stream = isinstance(iterator._dataset, self.torch.utils.data.IterableDataset)
        if not is_stream and hasattr(iterator, "_sweep_sizes"):
            iterator._sweep_sizes.append(length_of(indices) if iterator._auto_collation else _list_length(indices))
        return indices

    def _next_batch(self, next_batch: Callable[[Any], Any], iterator: Any) -> Any:
        record: LoaderRecord | None = getattr(iterator, "_sweep_record", None)
        if record is None:
            return next_batch(iterator)
        try:
            batch = next_batch(iterator)
        except StopIteration:
            self._count_empty_epoch(record)
            raise
        size = iterator._sweep_sizes.popleft() if iterator._sweep_sizes else None
        record.has_delivered = True
        record.batches_in_step += 1
        if not self.torch.is_grad_enabled():  # It is a validation batch.
            return batch
        shapes = list(tensor_shapes(batch))
        if size is None:
            is_stacked = iterator._collate_fn is self.torch.utils.data.default_collate
            size = size_from_shapes(shapes, record.requested, is_stacked)
        if size is not None:
            record.has_short_batch |= size < record.largest
            record.largest = max(record.largest, size)
            if size == record.largest and len(record.sample_shapes) < 2:
                record.sample_shapes.add(without_batch_dimension(shapes, size))
            self.delivered_last = record
        return batch

    def _count_empty_epoch(self, record: LoaderRecord) -> None:
        if not record.has_delivered and self.backward_passes == 0:
            self.empty_epochs += 1
            if self.empty_epochs == 1 and record.samples is None:
                link.send("empty_loader", requested=record.requested, samples=None)
            if self.empty_epochs >= _MAX_EMPTY_EPOCHS and self.delivered_last is None:
                link.give_up("the script's data loader delivers no batch")

    def _record_of(self, loader: Any) -> LoaderRecord:
        data = self.torch.utils.data
        batch_sampler = getattr(loader, "batch_sampler", None)
        requested = getattr(batch_sampler, "batch_size", None)
        requested = requested if isinstance(requested, int) and requested > 0 else None
        samples = None
        if not isinstance(loader.dataset, data.IterableDataset):
            # Accelerate's batch sampler for one rank wraps the user's, and has no sampler of its own.
            samples = length_of(getattr(batch_sampler, "sampler", loader.dataset))
        key = type(loader.dataset), requested, samples
        if key not in self.records:
            keeps_the_rest = type(batch_sampler) is data.BatchSampler and not _drops_last(loader)
            leaves_one_sample = keeps_the_rest and samples is not None and samples % (requested or 1) == 1
            self.records[key] = LoaderRecord(requested, samples, name_of(loader.dataset), leaves_one_sample)
        return self.records[key]


def tensor_shapes(batch: Any, depth: int = 0) -> Iterator[tuple[int, ...]]:
    """The shapes of the tensors and arrays in a batch, whichever lists, tuples and mappings hold them."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, (list, tuple)):
        for item in batch[:_MAX_ITEMS] if depth < _MAX_DEPTH else ():
            yield from tensor_shapes(item, depth + 1)
        return
    try:
        shape = tuple(int(length) for length in batch.shape)
    except (AttributeError, RuntimeError, TypeError):  # It is no tensor, or a nested one that has no single shape.
        return
    if shape:
        yield shape


def size_from_shapes(shapes: list[tuple[int, ...]], requested: int | None, is_stacked: bool) -> int | None:
    """How many samples a batch holds, where no list of indices says so. None if its shapes do not show it.

    `is_stacked` says that PyTorch made the batch, which puts the samples along the first dimension.
    """
    if not shapes:
        return None
    if is_stacked or requested is None:
        return shapes[0][0]
    if any(requested in shape[:2] for shape in shapes):  # A sequence's batch may be its second dimension.
        return requested
    # The script's own function may also have packed the samples into one row, or listed them one by one.
    first_dimensions = {shape[0] for shape in shapes}
    return shapes[0][0] if len(first_dimensions) == 1 and 3 < shapes[0][0] < requested else None


def without_batch_dimension(shapes: list[tuple[int, ...]], size: int) -> object:
    """The shapes of one sample's tensors. Tensors that are not stacked, such as an image's boxes, are left out."""
    return frozenset(shape[1:] if shape[0] == size else shape[:1] + shape[2:] for shape in shapes if size in shape[:2])


def _drops_last(loader: Any) -> bool:
    return getattr(loader.batch_sampler, "drop_last", False) is True


def _list_length(indices: Any) -> int | None:
    return len(indices) if isinstance(indices, list) else None


def name_of(dataset: Any) -> str:
    """It is the same in a loader's worker, which may have a copy."""
    return f"{type(dataset).__name__} of {length_of(dataset)}"


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # A sampler's or a data set's `__len__` is the user's code, and may raise anything.
        return None
