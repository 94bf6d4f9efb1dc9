"""The estimated time of a built-in model's step on an H100, beside the measured one.

With --measure it times the steps on the GPU that is here, and prints tests/cases/built_in_times.json anew.
"""

from __future__ import annotations

import argparse
import json
import shlex
from pathlib import Path

import table
from estimates import CONFIGS, ROOT, report_of

BATCHES = {
    "--precision bf16": [2, 8, 32, 128],
    "--precision f16": [4, 6],
    "--precision bf16 --image-size 512 512": [16],
}
BATCHES |= {flags: [4, 32] for flags in CONFIGS if flags not in BATCHES}
BATCHES |= {"--set model.name=distortion": [131072]}


def step_seconds(sweep: Path, flags: str, batches: list[int], *more: str) -> list[float]:
    report = report_of(sweep, "--batch-sizes", *map(str, batches), *shlex.split(flags), *more, steps=12)
    return [trial["step_seconds"] for trial in report["trials"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweep", type=Path, default=ROOT / "target/release/sweep", metavar="PROGRAM")
    parser.add_argument("--measure", action="store_true")
    options = parser.parse_args()
    if options.measure:
        rows = [
            json.dumps({"flags": flags, "batch": batch, "step_seconds": round(seconds, 6)})
            for flags, batches in BATCHES.items()
            for batch, seconds in zip(batches, step_seconds(options.sweep, flags, batches), strict=True)
        ]
        print("[\n" + ",\n".join(rows) + "\n]")
        return
    print(table.markdown(["flags", "batch", "measured ms", "estimated ms", "error"], []))
    for row in json.loads((ROOT / "tests/cases/built_in_times.json").read_text()):
        [seconds] = step_seconds(options.sweep, row["flags"], [row["batch"]], "--estimate", "--gpu", "h100-80gb")
        times = [f"{1000 * it:.2f}" for it in (row["step_seconds"], seconds)]
        print(
            table.markdown_line(
                [f"`{row['flags']}`", row["batch"], *times, f"{seconds / row['step_seconds'] - 1:+.0%}"]
            )
        )


if __name__ == "__main__":
    main()
