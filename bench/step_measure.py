"""Times steps of tests/cases/zoo on the GPU here, without sweep, and prints their rows for times.json.

Each model has a process of its own. All are built, and compiled, at once. Then each is timed alone.
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import json
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from table import Row

ZOO = Path(__file__).resolve().parent.parent / "tests/cases/zoo"
WARM_UP_STEPS, TIMED_STEPS = 4, 7


def prepare(row: Row) -> Callable[[Callable[[], None]], None]:
    """Returns a function that trains, and calls its argument between two steps."""
    sys.path.insert(0, str(ZOO))
    zoo = importlib.import_module("timed").zoo
    make, precision = zoo.MODELS[row["model"]]
    model, loss_of = make()
    if row.get("compile"):
        model.compile()
        zoo.train(model, loss_of, precision, row["batch"], 2)

    def train(between_steps: Callable[[], None]) -> None:
        def loss(model: Any, batch: int) -> Any:
            between_steps()
            return loss_of(model, batch)

        zoo.train(model, loss, precision, row["batch"], WARM_UP_STEPS + TIMED_STEPS + 2)

    torch.ones(1, device="cuda")
    torch.cuda.empty_cache()
    return train


def times_of(train: Callable[[Callable[[], None]], None]) -> Row:
    """The last step but one is profiled, for the sum of its kernels."""
    starts: list[float] = []
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def between_steps() -> None:
        starts.append(time.perf_counter())
        if len(starts) == WARM_UP_STEPS + TIMED_STEPS + 1:
            profiler.start()
        elif len(starts) == WARM_UP_STEPS + TIMED_STEPS + 2:
            profiler.stop()

    train(between_steps)
    timed = starts[WARM_UP_STEPS:-1]
    seconds = statistics.median(end - start for start, end in itertools.pairwise(timed))
    kernel_seconds = sum(event.self_device_time_total for event in profiler.key_averages()) / 1e6
    return {"step_seconds": round(seconds, 4), "kernel_seconds": round(kernel_seconds, 4)}


def measure(row: Row, all_are_ready: Any, turn: Any) -> None:
    train = None
    try:
        train = prepare(row)
    except Exception:
        traceback.print_exc()
    all_are_ready.wait()
    with turn:
        if train is not None:
            print(json.dumps(row | times_of(train)), flush=True)
            del train
            torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="MODEL:BATCH[:compile]")
    parser.add_argument("--gpu", required=True, help="sweep's name for the GPU here")
    flags = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    all_are_ready, turn = context.Barrier(len(flags.cases)), context.Lock()
    for case in flags.cases:
        model, batch, *options = case.split(":")
        row = {"model": model, "batch": int(batch), **dict.fromkeys(options, True), "gpu": flags.gpu}
        context.Process(target=measure, args=(row, all_are_ready, turn)).start()
    for process in multiprocessing.active_children():
        process.join()


if __name__ == "__main__":
    main()
