"""The time and host memory of a whole `sweep exec --find-max` of ResNet-50, beside one import of its packages.

Run it with a Python that has PyTorch for CUDA: `scripts/cuda-python bench/search_speed.py`.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import table
from settings import MIB

ROOT = Path(__file__).resolve().parent.parent
IMPORT = [sys.executable, "-c", "import torch, torchvision"]
SCRIPT = [sys.executable, str(ROOT / "tests/cases/zoo/zoo.py"), "resnet50", "--batch-size", "{batch}"]
GPUS = ("h100-80gb --memory 16GiB", "t4", "l4", "a100-40gb", "h100-80gb", "h200", "b200")
ESTIMATES = [f"--estimate --gpu {gpu}" for gpu in GPUS]
SAMPLE_SECONDS = 0.1


def time_of(command: list[str], folder: str) -> tuple[float, str]:
    """Returns the seconds from start to exit, and the output."""
    start = time.perf_counter()
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if run.returncode:
        raise SystemExit(f"{shlex.join(command)} ended with status {run.returncode}:\n{run.stderr}")
    return time.perf_counter() - start, run.stdout


def peak_bytes_of(command: list[str], folder: str) -> int:
    """Of all the command's processes, with shared pages counted once. Reading that slows them, so it is not timed."""
    peak_bytes = 0
    with psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as parent:
        while parent.poll() is None:
            with contextlib.suppress(psutil.Error):
                processes = [parent, *parent.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(process.memory_full_info().pss for process in processes))
            time.sleep(SAMPLE_SECONDS)
    return peak_bytes


def line_of(sweep: Path, flags: str, repeats: int, folder: str) -> list[object]:
    search = [str(sweep), "exec", "--find-max", "--format", "json", *shlex.split(flags), "--", *SCRIPT]
    import_times, search_times = [], []
    for _ in range(repeats):
        import_times.append(time_of(IMPORT, folder)[0])
        seconds, output = time_of(search, folder)
        search_times.append(seconds)
    report = json.loads(output)
    importing, searching = statistics.median(import_times), statistics.median(search_times)
    times = [f"{searching:.1f}", f"{importing:.1f}", f"{searching / importing:.1f}"]
    return [flags, report["max_batch"], len(report["trials"]), *times, f"{peak_bytes_of(search, folder) / MIB:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--flags", action="append", help="sweep's, for one row, such as --flags='--memory 16GiB'")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sweep", type=Path, default=ROOT / "target/release/sweep", metavar="PROGRAM")
    args = parser.parse_args()
    print(table.markdown(["flags", "answer", "trials", "seconds", "one import", "imports", "host MiB"], []))
    with tempfile.TemporaryDirectory() as folder:
        time_of(IMPORT, folder)  # The first import reads the packages from disk.
        for flags in args.flags or ESTIMATES:
            print(table.markdown_line(line_of(args.sweep.resolve(), flags, args.repeats, folder)), flush=True)


if __name__ == "__main__":
    main()
