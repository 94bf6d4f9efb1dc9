"""The estimates for tests/cases/runs, whose peaks come late, beside what an H100 measured. It needs no GPU.

Run it with a Python that has their packages: `scripts/cuda-python bench/runs_accuracy.py`. With `--on-gpu` it also
trains each whole run on the GPU here, without sweep and under the cap: at the recommended batch, which must last, and
at one more than four thirds of it, which should not.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Semaphore

import table
from settings import MIB
from table import Row
from zoo_accuracy import CAP_BYTES, CAPPED

ROOT = Path(__file__).resolve().parent.parent
RUNS = ROOT / "tests/cases/runs"
HEADER = ["run", "batch", "measured MiB", "estimated MiB", "error", "peak in", "recommended", "largest"]
GPU_HEADER = ["recommended lasts", "4/3 + 1 lasts"]
# In a container PyTorch starts a thread for each core of the host, and runs side by side would starve each other.
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "2"}

room_on_gpu = Semaphore(4)  # So many capped runs fit on a GPU of 80 GB.


def rows_in(folder: Path) -> list[Row]:
    """The measurements in a folder, each with its command. The default script has the name of the folder."""
    rows = json.loads((folder / "measured.json").read_text())
    return [row | {"command": [str(folder / f"{row.get('script', folder.name)}.py"), row["name"]]} for row in rows]


def run(before_script: list[str], row: Row, batch: object) -> subprocess.CompletedProcess[str]:
    script = [*row["command"], "--batch-size", str(batch)]
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.run([*before_script, *script], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)


def estimate(sweep: Path, row: Row, *flags: str) -> Row:
    command = [str(sweep), "exec", "--estimate", "--gpu", "h100-80gb", "--format", "json", *flags]
    ended = run([*command, "--", sys.executable], row, "{batch}")
    if ended.returncode:
        raise RuntimeError(f"sweep ended with status {ended.returncode}:\n{ended.stderr}{ended.stdout}")
    report: Row = json.loads(ended.stdout)
    return report


def lasts(row: Row, batch: int) -> str:
    with room_on_gpu:
        ended = run([sys.executable, "-c", CAPPED, str(CAP_BYTES)], row, batch)
    if ended.returncode and "OutOfMemoryError" not in ended.stderr:
        raise RuntimeError(ended.stderr)
    return "no" if ended.returncode else "yes"


def line_of(sweep: Path, row: Row, on_gpu: bool) -> list[object]:
    trial = estimate(sweep, row, "--batch-sizes", str(row["batch"]))["trials"][0]
    measured, estimated = row["allocated_bytes"], trial["allocated_bytes"]
    highest = max(trial["activities"], key=lambda activity: activity["allocated_bytes"])["name"]
    search = estimate(sweep, row, "--find-max", "--memory", str(CAP_BYTES))
    batch = search["recommended_batch"]
    peaks = [f"{measured / MIB:.0f}", f"{estimated / MIB:.0f}", f"{estimated / measured - 1:+.2%}"]
    on_h100 = [lasts(row, size) for size in (batch, 4 * batch // 3 + 1)] if on_gpu else []
    return [f"`{row['name']}`", row["batch"], *peaks, highest, batch, search["max_batch"], *on_h100]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", type=Path, default=ROOT / "target/release/sweep", metavar="PROGRAM")
    parser.add_argument("--on-gpu", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="how many runs are compared at once")
    flags = parser.parse_args()
    with ThreadPoolExecutor(flags.jobs) as pool:
        lines = list(pool.map(lambda row: line_of(flags.sweep.resolve(), row, flags.on_gpu), rows_in(RUNS)))
    print(table.markdown(HEADER + GPU_HEADER * flags.on_gpu, lines))


if __name__ == "__main__":
    main()
