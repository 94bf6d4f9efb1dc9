"""The host's memory that sweep estimates for a script, beside the peak that it measures on the GPU here."""

from __future__ import annotations

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import table
from settings import MIB
from zoo_accuracy import BENCH, run

# Each is a script of tests/cases/zoo with its arguments, and a batch.
CASES = [
    ("with_loader.py resnet50", 64),
    ("with_loader.py resnet50 --workers 4", 64),
    ("with_loader.py vit --workers 8 --pin", 64),
    ("with_loader.py deeplab --pin", 8),
    ("with_loader.py deeplab --workers 4 --pin", 8),
    ("with_loader.py unet3d", 4),
    ("with_loader.py unet3d --workers 4", 4),
    ("with_loader.py bert --workers 2", 8),
    ("with_loader.py llama", 2),
    ("with_trainer.py", 8),
    ("with_lightning.py", 64),
    ("with_accelerate.py", 32),
    ("../scripts/plain.py", 16),
    ("../scripts/prefetching_workers.py", 8),
]


def host_bytes(sweep: Path, words: str, batch: int, *flags: str) -> int:
    script, *arguments = words.split()
    command = [str(sweep), "exec", "--format", "json", "--batch-sizes", str(batch), *flags, "--", sys.executable]
    ended = run(command, {"script": script, "args": arguments}, "--batch-size", "{batch}")
    if ended.returncode:
        raise RuntimeError(f"{words}: sweep ended with status {ended.returncode}:\n{ended.stderr}{ended.stdout}")
    return int(json.loads(ended.stdout)["trials"][0]["host_bytes"])


def line_of(sweep: Path, words: str, batch: int) -> list[object]:
    estimated = host_bytes(sweep, words, batch, "--estimate")
    measured = host_bytes(sweep, words, batch, "--fresh", "--steps", "30", "--memory", "16GiB")
    return [f"`{words}`", batch, measured // MIB, estimated // MIB, f"{estimated / measured - 1:+.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", type=Path, default=BENCH.parent / "target/release/sweep", metavar="PROGRAM")
    parser.add_argument("--jobs", type=int, default=1, help="how many scripts run at once")
    flags = parser.parse_args()
    print(table.markdown(["script", "batch", "measured MiB", "estimated MiB", "error"], []))
    with ThreadPoolExecutor(flags.jobs) as pool:
        for line in pool.map(lambda case: line_of(flags.sweep.resolve(), *case), CASES):
            print(table.markdown_line(line), flush=True)


if __name__ == "__main__":
    main()
