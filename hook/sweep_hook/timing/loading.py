"""Times data loaders on this machine, and sizes their batches."""

from __future__ import annotations

import collections
import contextlib
import os
import time
from collections.abc import Mapping
from typing import Any, Callable

import torch

from .. import link
from ..patching import wrap
from ..torch.loaders import name_of

# A worker's first batch includes its warm-up, and two more tell enough.
_REPORTED_BATCHES = 3
_MAX_DEPTH = 6

_fetched: collections.Counter[tuple[int, int]] = collections.Counter()  # By the process and the id of the data set.


def time_fetches() -> None:
    fetch = torch.utils.data._utils.fetch
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        wrap(fetcher, "fetch", _fetch)
    wrap(torch.utils.data.dataloader._MultiProcessingDataLoaderIter, "__init__", _start_workers)


def busy_seconds() -> float:
    """A clock that runs while this thread works or waits for a file, and stops while it waits for a core."""
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat") as figures:
        return time.perf_counter() - int(figures.read().split()[1]) / 1e9
    return time.perf_counter()


def pinned_bytes() -> int:
    """The most that PyTorch has had pinned. It tells that from version 2.7 on."""
    stats: dict[str, int] = getattr(torch.cuda, "host_memory_stats", dict)()
    return int(stats.get("reserved_bytes.peak") or stats.get("allocated_bytes.peak", 0))


def _start_workers(initialize: Callable[..., None], iterator: Any, loader: Any) -> None:
    queued = loader.num_workers * loader.prefetch_factor
    settings = {"workers": loader.num_workers, "queued_batches": queued, "pins": bool(loader.pin_memory)}
    link.send("workers_started", data=name_of(loader.dataset), **settings)
    initialize(iterator, loader)


def _fetch(fetch: Callable[[Any, Any], Any], fetcher: Any, indices: Any) -> Any:
    key = os.getpid(), id(fetcher.dataset)
    _fetched[key] += 1
    if _fetched[key] > _REPORTED_BATCHES:
        return fetch(fetcher, indices)
    start = busy_seconds()
    batch = fetch(fetcher, indices)
    link.send("fetched", data=name_of(fetcher.dataset), seconds=busy_seconds() - start, bytes=_bytes_of(batch))
    return batch


def _bytes_of(value: Any, depth: int = 0) -> int:
    if isinstance(value, torch.Tensor):
        return int(value.numel() * value.element_size())
    if isinstance(getattr(value, "nbytes", None), int):
        return int(value.nbytes)
    parts = value if isinstance(value, (list, tuple)) else getattr(value, "__dict__", {}).values()
    parts = value.values() if isinstance(value, Mapping) else parts
    return sum(_bytes_of(part, depth + 1) for part in parts) if depth < _MAX_DEPTH else 0
