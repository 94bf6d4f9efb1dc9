"""The estimated times of the zoo's steps, beside what an H100 and an H200 measured. It needs no GPU.

Run it with a Python that has the zoo's packages: `scripts/cuda-python bench/step_times.py`.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import table
from table import Row
from zoo_accuracy import BENCH, ZOO, estimate

HEADER = ["model", "batch", "GPU", "bound by", "measured ms", "estimated ms", "range", "error"]
BUSY_SHARE = 0.8  # The GPU bounds a step whose kernels take this much of it.
WITH_EXTENSION = "xnet2d"  # Its scan is no op of PyTorch's, so no calibration has it.


def with_estimates(sweep: Path, rows: list[Row]) -> list[Row]:
    """The rows are of one model, and all are compiled or none is."""
    gpus, batches = (sorted({str(row[key]) for row in rows}) for key in ("gpu", "batch"))
    flags = ["--steps", "3", "--gpu", ",".join(gpus), "--batch-sizes", *batches]
    report, _ = estimate(sweep, {"script": "timed.py", "args": name_of(rows[0]).split()}, *flags)
    trials = {(trial.get("card", report["card"])["name"], trial["batch"]): trial for trial in report["trials"]}
    return [row | {"trial": trials[row["gpu"], row["batch"]]} for row in rows]


def name_of(row: Row) -> str:
    return str(row["model"]) + (" --compile" if row.get("compile") else "")


def is_bound_by_gpu(row: Row) -> bool:
    return bool(row["kernel_seconds"] >= BUSY_SHARE * row["step_seconds"])


def error_of(row: Row) -> float:
    return float(row["trial"]["step_seconds"] / row["step_seconds"] - 1)


def is_in_range(row: Row) -> bool:
    low, high = row["trial"]["step_seconds_range"]
    return bool(low <= row["step_seconds"] <= high)


def line_of(row: Row) -> list[object]:
    times = [row["step_seconds"], row["trial"]["step_seconds"], *row["trial"]["step_seconds_range"]]
    measured, estimated, low, high = (f"{1000 * seconds:.0f}" for seconds in times)
    subject = [f"`{name_of(row)}`", row["batch"], row["gpu"], "GPU" if is_bound_by_gpu(row) else "host"]
    return [*subject, measured, estimated, f"{low} to {high}", f"{error_of(row):+.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="the default is all")
    parser.add_argument("--sweep", type=Path, default=BENCH.parent / "target/release/sweep", metavar="PROGRAM")
    parser.add_argument("--jobs", type=int, default=1, help="how many models are estimated at once")
    flags = parser.parse_args()
    measured = json.loads((ZOO / "times.json").read_text())
    models = flags.models or sorted(set(map(name_of, measured)))
    of_models = [[row for row in measured if name_of(row) == model] for model in models]
    with ThreadPoolExecutor(flags.jobs) as pool:
        rows = [
            row for part in pool.map(lambda it: with_estimates(flags.sweep.resolve(), it), of_models) for row in part
        ]
    print(table.markdown(HEADER, list(map(line_of, rows))))
    for gpu in sorted({row["gpu"] for row in rows}):
        eager = [row for row in rows if row["gpu"] == gpu and not row.get("compile") and row["model"] != WITH_EXTENSION]
        errors = sorted(abs(error_of(row)) for row in eager if is_bound_by_gpu(row)) or [math.nan]
        median, ninth = statistics.median(errors), errors[math.ceil(0.9 * len(errors)) - 1]
        print(
            f"Of {len(errors)} eager steps that the {gpu} bounds: {median:.1%} at the median, nine in ten {ninth:.1%}."
        )
    print(f"{sum(map(is_in_range, rows))} of {len(rows)} measured times lie in their range.")


if __name__ == "__main__":
    main()
