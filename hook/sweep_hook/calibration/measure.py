"""Measures the GPU, and writes what src/host/gpus/calibration.rs reads. Arguments: FILE SECONDS."""

from __future__ import annotations

import gzip
import json
import sys
import time
from typing import Any, Callable

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from . import passes, products
from .draws import Draws
from .stopwatch import Stopwatch

# Each family's share of the time. Convolutions have the most kernels, and cuDNN takes long to choose one.
_SHARES: dict[Callable[[Draws], products.Case], int] = {
    products.convolution: 42,
    products.attention: 14,
    products.linear: 9,
    products.attention_without_cudnn: 3,
    products.recurrence: 4,
    products.batched_product: 2,
    passes.normalization_of_images: 6,
    passes.arithmetic: 2,
    passes.activation: 1,
    passes.copy: 2,
    passes.reduction: 1,
    passes.ordering: 1,
    passes.normalization_of_tokens: 1,
    passes.softmax: 2,
    passes.pooling: 2,
    passes.resizing: 3,
    passes.indexing: 2,
    passes.update: 2,
    passes.transfer: 1,
}
# More cases than this for each share make a calibration larger, and hardly better.
_MOST_CASES_IN_SHARE = 150
_MOST_ELEMENTS = 1 << 28
# A case holds up to so many bytes for each element of its largest tensor.
_BYTES_FOR_ELEMENT = 64


def measure_ops(seconds: float, most_elements: int) -> list[dict[str, Any]]:
    """The families take turns, so each has its share whenever the time ends. Each draws the same cases on any GPU."""
    stopwatch, end = Stopwatch(), time.monotonic() + seconds
    spent, cases = dict.fromkeys(_SHARES, 0.0), dict.fromkeys(_SHARES, 0)
    while spent and (start := time.monotonic()) < end:
        family = min(spent, key=lambda it: spent[it] / _SHARES[it])
        cases[family] += 1
        try:
            case = family(Draws(f"{family.__name__} {cases[family]}", most_elements))
            with stopwatch:
                case()
        except RuntimeError as error:  # Not every GPU and PyTorch has a kernel or the memory for every case.
            print(f"left out a case of {family.__name__}: {str(error).splitlines()[0]}", file=sys.stderr)
        stopwatch.collect()
        spent[family] += time.monotonic() - start
        if cases[family] >= _MOST_CASES_IN_SHARE * _SHARES[family]:
            del spent[family]
    print(", ".join(f"{family.__name__} {count}" for family, count in cases.items()), file=sys.stderr)
    return stopwatch.samples


class _Counter(TorchDispatchMode):
    ops = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops += 1
        return function(*args, **(kwargs or {}))


def host_nanoseconds_for_op() -> int:
    """What Python, autocast and autograd take with the launch, in layers too small to keep the GPU busy."""
    layers = nn.Sequential(*(it for _ in range(20) for it in (nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()))).cuda()
    features = torch.ones(4, 4, 16, device="cuda")

    def seconds_of_pass() -> float:
        start = time.perf_counter()
        layers.zero_grad()
        with torch.autocast("cuda"):
            loss = layers(features).sum()
        loss.backward()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    with _Counter() as counter:
        seconds_of_pass()
    return round(1e9 * sorted(seconds_of_pass() for _ in range(31))[15] / counter.ops)


def main() -> None:
    path, seconds = sys.argv[1], float(sys.argv[2])
    if not torch.cuda.is_available():
        sys.exit("this PyTorch finds no GPU")
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    properties = torch.cuda.get_device_properties(0)
    samples = measure_ops(seconds, min(_MOST_ELEMENTS, 1 << (free_bytes // _BYTES_FOR_ELEMENT).bit_length() - 1))
    header = {
        "format": 1,
        "gpu": properties.name,
        "chip": {
            "architecture": 10 * properties.major + properties.minor,
            "multiprocessors": properties.multi_processor_count,
            "shared_memory_bytes": getattr(properties, "shared_memory_per_multiprocessor", 100 << 10),
            "l2_bytes": getattr(properties, "L2_cache_size", 4 << 20),
        },
        "total_bytes": total_bytes,
        "context_bytes": total_bytes - torch.cuda.mem_get_info()[0] - torch.cuda.memory_reserved(),
        "pytorch": str(torch.__version__),
        "host_nanoseconds_for_op": host_nanoseconds_for_op(),
    }
    with gzip.open(path, "wt") as file:
        file.writelines(json.dumps(line, separators=(",", ":")) + "\n" for line in (header, *samples))
