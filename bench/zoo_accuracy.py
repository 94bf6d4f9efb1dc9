"""The emulator's estimates for tests/cases/zoo, beside what an H100 measured. It needs no GPU.

Run it with a Python that has the zoo's packages: `scripts/cuda-python bench/zoo_accuracy.py`. With `--on-gpu` it also
trains each recommended batch on the GPU here, without sweep, under the cap and with the headroom taken away.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import table
from settings import MIB
from table import Row

BENCH = Path(__file__).resolve().parent
ZOO = BENCH.parent / "tests/cases/zoo"
HEADER = ["model", "batch", "measured MiB", "estimated MiB", "error", "guesses"]
SEARCH_HEADER = ["largest", "estimated", "trials", "recommended", "share", "runs"]
CAP_BYTES = 16 << 30
HEADROOM = 0.1
# This runs the script that follows its first argument, with the allocator capped at that many bytes.
CAPPED = """
import os, runpy, sys, torch
torch.cuda.set_per_process_memory_fraction(int(sys.argv[1]) / torch.cuda.get_device_properties(0).total_memory)
del sys.argv[:2]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def name_of(measured: Row) -> str:
    variables = [f"{name}={value}" for name, value in measured.get("env", {}).items()]
    return " ".join([*(measured["args"] or [measured["script"]]), *variables])


def run(before_script: list[str], measured: Row, *after: str) -> subprocess.CompletedProcess[str]:
    command = [*before_script, str(ZOO / measured.get("script", "zoo.py")), *measured["args"], *after]
    search_path = os.pathsep.join(filter(None, [str(BENCH), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path} | measured.get("env", {})
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def estimate(sweep: Path, measured: Row, *flags: str) -> tuple[Row, int]:
    """Returns sweep's report, and how many times it ran the script."""
    with tempfile.TemporaryDirectory() as logs:
        command = [str(sweep), "exec", "--estimate", "--gpu", "h100-80gb", "--format", "json", "--logs", logs, *flags]
        ended = run([*command, "--", sys.executable], measured, "--batch-size", "{batch}")
        if ended.returncode:
            raise RuntimeError(f"sweep ended with status {ended.returncode}:\n{ended.stderr}{ended.stdout}")
        return json.loads(ended.stdout), len(os.listdir(logs))


def runs_on_gpu(measured: Row, batch: int, cap_bytes: float) -> bool:
    ended = run([sys.executable, "-c", CAPPED, str(int(cap_bytes))], measured, "--batch-size", str(batch), "--steps=3")
    if ended.returncode and "OutOfMemoryError" not in ended.stderr:
        raise RuntimeError(ended.stderr)
    return ended.returncode == 0


def compare(sweep: Path, measured: Row, on_gpu: bool) -> tuple[float, int | None, list[object]]:
    """Returns the error of the peak, the trials of the search, and the line of the table."""
    report, _ = estimate(sweep, measured, "--batch-sizes", str(measured["batch"]), "--steps", "3")
    estimated_bytes = report["trials"][0]["allocated_bytes"]
    error = estimated_bytes / measured["allocated_bytes"] - 1
    peaks = [f"{measured['allocated_bytes'] / MIB:.1f}", f"{estimated_bytes / MIB:.1f}", f"{error:+.2%}"]
    line: list[object] = [name_of(measured), measured["batch"], *peaks, len(report["guesses"])]
    if measured["max_batch"] is None:
        return error, None, [*line, *[""] * len(SEARCH_HEADER)]
    search, trials = estimate(sweep, measured, "--find-max", "--memory", str(CAP_BYTES))
    largest, recommended, runs = search["max_batch"], search["recommended_batch"], ""
    if on_gpu:
        caps = [CAP_BYTES * (1 - HEADROOM), CAP_BYTES]
        runs = "yes" if all(runs_on_gpu(measured, recommended, cap) for cap in caps) else "NO"
    share = f"{recommended / largest:.2f}"
    return error, trials, [*line, measured["max_batch"], largest, trials, recommended, share, runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help="as the table names them; the default is all")
    parser.add_argument("--on-gpu", action="store_true", help="train each recommended batch on the GPU here")
    parser.add_argument("--jobs", type=int, default=1, help="how many models at once; each takes 17 GiB of a GPU")
    parser.add_argument("--sweep", type=Path, default=BENCH.parent / "target/release/sweep", metavar="PROGRAM")
    args = parser.parse_args()
    measurements = json.loads((ZOO / "measured.json").read_text())
    chosen = [measured for measured in measurements if not args.models or name_of(measured) in args.models]

    print(table.markdown(HEADER + SEARCH_HEADER, []))
    errors, trial_counts = [], []
    with ThreadPoolExecutor(args.jobs) as pool:
        results = [pool.submit(compare, args.sweep.resolve(), measured, args.on_gpu) for measured in chosen]
        for measured, result in zip(chosen, results, strict=True):
            try:
                error, trials, line = result.result()
            except RuntimeError as failure:
                print(f"{name_of(measured)}: {failure}", file=sys.stderr)
                continue
            errors.append(abs(error))
            trial_counts += [trials] if trials else []
            print(table.markdown_line(line), flush=True)
    if errors:
        print(f"\nThe median error is {statistics.median(errors):.3%}, and the worst {max(errors):.2%}.")
    if trial_counts:
        print(
            f"A search takes {statistics.median(trial_counts):g} trials at the median, and {max(trial_counts)} at most."
        )
    sys.exit(len(errors) < len(chosen))


if __name__ == "__main__":
    main()
