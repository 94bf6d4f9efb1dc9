"""The largest batch that sweep estimates under a cap, beside the one that it then measures on the GPU that is here.

The measurements are written to a file, which tests/cli/measured_searches.rs holds against the estimate with no GPU.
"""

from __future__ import annotations

import argparse
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import table
from settings import MIB

ROOT = Path(__file__).parent.parent
CONFIGS = [
    "--precision bf16",
    "--precision bf16 --set train.checkpointing=true",
    "--precision f16 --validate --set train.ema=true",
    "--precision f32 --image-size 320 320",
    "--precision f16 --image-size 250 190 --set model.wavelet_type=db2 model.wavelet_level=2 dataset.num_classes=4",
    "--precision f16 --image-size 333 277 --validate --set model.global_ratio=1.5 train.checkpointing=true",
    "--precision bf16 --set model.encoder_channels=[48,96,192,256] model.guide_mode=gate optimizer.name=sgd",
    "--precision bf16 --image-size 320 256 --set model.encoder_depths=[2,2,4,2] model.ssm_forward_type=v05_noz",
    "--precision bf16 --set model.name=gpt model.depth=12",
    "--precision f16 --set model.name=gpt model.depth=4 model.length=777 train.checkpointing=true",
]
CAPS_GIB = [8, 16, 24]
# The second step is the first that is replayed as a graph, and no later one takes more memory.
STEPS = 2
MOST_TRIALS = 3
# What a worker holds outside its cap, with some to spare.
CONTEXT_BYTES = 1024 * MIB

Report = dict[str, Any]


@dataclass
class Measurement:
    flags: str
    cap_gib: int
    max_batch: int
    allocated_bytes: int
    reserved_bytes: int
    # The trials that found the largest batch, without those that time the recommendation.
    trials: int


def report_of(sweep: Path, *arguments: str, steps: int = STEPS) -> Report:
    command = [str(sweep), "--device", "cuda", "--steps", str(steps), "--format", "json", *arguments]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        raise SystemExit(f"{shlex.join(command)} ended with status {run.returncode}:\n{run.stdout}\n{run.stderr}")
    report: Report = json.loads(run.stdout)
    return report


def search(sweep: Path, flags: str, cap_gib: int, *more: str) -> Report:
    return report_of(sweep, "--find-max", "--memory", f"{cap_gib}GiB", *more, *shlex.split(flags))


def measure(sweep: Path, flags: str, cap_gib: int) -> Measurement:
    report = search(sweep, flags, cap_gib)
    if report["limit_bytes"] != cap_gib * 1024 * MIB:
        raise SystemExit(f"the GPU had less than {cap_gib} GiB free for {flags}; try --one-at-a-time")
    trials = {trial["batch"]: trial for trial in report["trials"]}
    largest = trials[report["max_batch"]]
    refused = trials[report["max_batch"] + 1]
    if refused["status"] != "oom":
        raise SystemExit(f"the search for {flags} under {cap_gib} GiB did not end for lack of memory: {refused}")
    searching = [batch for batch in trials if batch > report["recommended_batch"] or batch >= largest["batch"]]
    return Measurement(
        flags, cap_gib, largest["batch"], largest["allocated_bytes"], largest["reserved_bytes"], len(searching)
    )


def measure_all(sweep: Path, free_bytes: int, one_at_a_time: bool) -> list[Measurement]:
    """Takes one cap after another, with as many searches at once as the GPU has room for."""
    measurements: list[Measurement] = []
    for cap_gib in CAPS_GIB:
        at_once = 1 if one_at_a_time else max(1, free_bytes // (cap_gib * 1024 * MIB + CONTEXT_BYTES))
        print(f"{cap_gib} GiB: {len(CONFIGS)} searches, up to {at_once} at once", file=sys.stderr, flush=True)
        with ThreadPoolExecutor(at_once) as pool:
            searches = [pool.submit(measure, sweep, flags, cap_gib) for flags in CONFIGS]
            measurements += [started.result() for started in searches]
    return measurements


def keeps_the_promises(measured: Measurement, estimated: int) -> bool:
    unused_bytes = measured.reserved_bytes - measured.allocated_bytes
    return (
        measured.max_batch - 1 <= estimated <= measured.max_batch
        and measured.trials <= MOST_TRIALS
        and unused_bytes <= max(0.03 * measured.allocated_bytes, 32 * MIB)
    )


def line_of(measured: Measurement, estimated: int) -> list[object]:
    return [
        f"`{measured.flags}`",
        measured.cap_gib,
        estimated,
        measured.max_batch,
        measured.trials,
        f"{measured.allocated_bytes / MIB:.0f}",
        f"{measured.reserved_bytes / MIB:.0f}",
    ]


def write(path: Path, gpu: str, measurements: list[Measurement]) -> None:
    """Each search takes one line, so that a diff shows which of them changed."""
    lines = ",\n".join(f"  {json.dumps(asdict(measured))}" for measured in measurements)
    path.write_text(f'{{"gpu": {json.dumps(gpu)}, "searches": [\n{lines}\n]}}\n')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", type=Path, default=ROOT / "target/release/sweep", metavar="PROGRAM")
    parser.add_argument("--output", type=Path, default=ROOT / "tests/cases/measured_searches.json", metavar="FILE")
    parser.add_argument("--one-at-a-time", action="store_true", help="for a GPU whose free memory may change")
    args = parser.parse_args()

    probe = report_of(args.sweep, "--batch-sizes", "2")
    measurements = measure_all(args.sweep, probe["limit_bytes"], args.one_at_a_time)
    write(args.output, probe["device"]["name"], measurements)

    rows = [(each, search(args.sweep, each.flags, each.cap_gib, "--estimate")["max_batch"]) for each in measurements]
    header = ["config", "cap GiB", "estimated", "measured", "trials", "allocated MiB", "reserved MiB"]
    print(table.markdown(header, [line_of(*row) for row in rows]))
    misses = [f"{row[0].flags} under {row[0].cap_gib} GiB" for row in rows if not keeps_the_promises(*row)]
    if misses:
        raise SystemExit("\n".join(["These searches miss the estimate, or take too many trials or bytes:", *misses]))


if __name__ == "__main__":
    main()
