"""sweep beside PyTorch on one GPU: peak memory and step time, as a markdown table and as JSON.

Each PyTorch mode and batch is a process of its own. Those that fit on the GPU together compile and warm up
together; the timed steps run in one process at a time, while the others are idle.
"""

from __future__ import annotations

import argparse
import json
import math
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import settings
import table
import turns
from settings import MIB
from table import Row

BENCH = Path(__file__).resolve().parent
BASELINE = [sys.executable, str(BENCH / "baseline.py")]
# Plain eager mode is the baseline for memory, so it leaves out cudnn.benchmark, which may choose larger workspaces.
TUNED = ["--channels-last", "--cudnn-benchmark"]
MODES = {
    "eager": [],
    "channels-last": TUNED,
    "compile": [*TUNED, "--compile", "default"],
    "reduce-overhead": [*TUNED, "--compile", "reduce-overhead"],
    "max-autotune": [*TUNED, "--compile", "max-autotune"],
}
# The first compilation for max-autotune takes far longer than all the others together.
DEFAULT_MODES = [mode for mode in MODES if mode != "max-autotune"]
# In a process of its own, so that this one holds nothing on the GPU.
PROBE = """
import sys, torch, mamba_scan
if not torch.cuda.is_available():
    sys.exit(f"PyTorch {torch.__version__} finds no GPU: use a Python with PyTorch for CUDA.")
if mamba_scan.MISSING:
    sys.exit(mamba_scan.MISSING)
print(torch.cuda.mem_get_info()[0])
"""


def free_bytes() -> int:
    probe = subprocess.run([sys.executable, "-c", PROBE], cwd=BENCH, stdout=subprocess.PIPE, text=True)
    if probe.returncode:
        sys.exit(2)
    return int(probe.stdout)


def sweep_command(args: argparse.Namespace, batch_sizes: list[int], steps: int) -> list[str]:
    return [str(args.sweep), "--device", "cuda", "--format", "json", *settings.flags(args, batch_sizes, steps)]


def sweep_rows(args: argparse.Namespace, checkpointing: bool) -> Iterator[Row]:
    command = sweep_command(args, args.batch_sizes, args.steps)
    command += ["--set", f"train.checkpointing={json.dumps(checkpointing)}"]
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    name = {"program": "sweep", "mode": "checkpointing" if checkpointing else ""}
    if not run.stdout:
        yield from (name | {"batch": batch, "error": f"exit status {run.returncode}"} for batch in args.batch_sizes)
        return
    report = json.loads(run.stdout)
    for trial in report["trials"]:
        failure = {} if trial["status"] == "ok" else {"error": f"{trial['status']}: {trial['message']}"}
        yield name | {"device": report["device"]["name"], "parameters": report["parameters"]} | trial | failure


def pytorch_rows(args: argparse.Namespace, budget_bytes: int) -> Iterator[Row]:
    # Eager PyTorch reserves 181 MiB for an image of 256 x 256 in half precision, and its context takes the rest.
    image_bytes = 181 * MIB * math.prod(args.image_size) // 256**2 * (2 if args.precision == "f32" else 1)
    jobs = [
        turns.Job(
            mode,
            batch,
            command=[*BASELINE, "--wait", *MODES[mode], *settings.flags(args, [batch], args.steps)],
            log=args.output.with_name(f"{args.output.stem}-{mode}-{batch}.log"),
            expected_bytes=batch * image_bytes + 1024 * MIB,
        )
        # The slow compilations come first, so that they share a group.
        for mode in sorted(set(args.modes), key=list(MODES).index, reverse=True)
        for batch in args.batch_sizes
    ]
    # The quick groups run first, so that a run that is cut short has their rows.
    for group in reversed(turns.groups(jobs, budget_bytes, args.jobs or len(jobs))):
        print("warming up:", ", ".join(f"{job.mode} {job.batch}" for job in group), file=sys.stderr)
        for job, result in turns.run_group(group, args.timeout):
            yield {"program": "PyTorch", "mode": job.mode, "batch": job.batch} | result


def whole_process(args: argparse.Namespace) -> dict[str, float | None]:
    """Seconds from start to exit for batches 4, 6 and 8 at three steps each, or None where a batch failed."""
    batch_sizes, steps = [4, 6, 8], 3
    commands = {
        "sweep": [*sweep_command(args, batch_sizes, steps), "--check"],
        "PyTorch eager": [*BASELINE, *settings.flags(args, batch_sizes, steps)],
    }
    seconds: dict[str, float | None] = {}
    for name, command in commands.items():
        start = time.perf_counter()
        run = subprocess.run(command, stdout=subprocess.PIPE)
        seconds[name] = time.perf_counter() - start if run.returncode == 0 else None
    return seconds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    settings.add_flags(parser, batch_sizes=[8, 32, 128])
    parser.add_argument(
        "--modes", nargs="*", choices=MODES, default=DEFAULT_MODES, help="all but max-autotune by default"
    )
    parser.add_argument("--whole-process", action="store_true", help="also time both programs on batches 4, 6 and 8")
    parser.add_argument("--sweep", type=Path, default=BENCH.parent / "target/release/sweep", metavar="PROGRAM")
    parser.add_argument("--output", type=Path, default=BENCH.parent / "target/bench/compare.json", metavar="FILE")
    parser.add_argument("--timeout", type=float, default=1800, metavar="SECONDS", help="for each group's warm-up")
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="most processes in a group; with 1, inductor tunes on an idle GPU"
    )
    args = parser.parse_args()
    args.sweep = args.sweep.resolve()
    if not args.sweep.is_file():
        parser.error(f"{args.sweep} is missing: `make cuda` builds it")
    return args


def print_report(record: dict[str, Any], args: argparse.Namespace) -> None:
    rows = record["rows"]
    facts = sorted({row[key] for row in rows for key in ("device", "framework") if key in row})
    facts += [args.precision, "{} x {}".format(*args.image_size), *args.set, f"median of steps 2 to {args.steps}"]
    print(f"{', '.join(facts)}\n\n{table.comparison(rows)}")
    if seconds := record.get("whole_process_seconds"):
        lines = [[name, "failed" if value is None else f"{value:.2f}"] for name, value in seconds.items()]
        print("\n" + table.markdown(["whole process, batches 4, 6 and 8", "seconds"], lines))


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    budget_bytes = int(0.92 * free_bytes()) if args.modes or args.whole_process else 0
    args.output.parent.mkdir(parents=True, exist_ok=True)
    record: dict[str, Any] = {"settings": vars(args), "rows": []}

    def save() -> None:
        partial = args.output.with_suffix(".partial")
        partial.write_text(json.dumps(record, indent=1, default=str) + "\n")
        partial.replace(args.output)

    def keep(rows: Iterator[Row]) -> None:
        for row in rows:
            record["rows"].append(row)
            save()
            print(*table.line_of(row, [])[:5], sep="\t", file=sys.stderr)

    try:
        keep(sweep_rows(args, checkpointing=False))
        keep(sweep_rows(args, checkpointing=True))
        if args.whole_process:
            record["whole_process_seconds"] = whole_process(args)
            save()
        keep(pytorch_rows(args, budget_bytes))
    finally:
        print_report(record, args)
    counts = {row["parameters"] for row in record["rows"] if "parameters" in row}
    if len(counts) > 1:
        sys.exit(f"the two programs built different models, of {sorted(counts)} parameters: the table does not hold")


if __name__ == "__main__":
    main()
