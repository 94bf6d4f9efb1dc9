"""Holds the first remedy that sweep advises against a run on an H100 in which that change was made by hand.

`--advise` needs no GPU, and prints what is promised. Give that to `--measure` on an H100, for the table.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import NamedTuple

import table
from settings import MIB
from table import Row
from zoo_accuracy import BENCH, run

TOLERANCE = 0.03


class Case(NamedTuple):
    words: str  # A script of tests/cases/remedies, with its arguments.
    batch: int
    cap_gib: float
    change: str  # The remedy that `by_hand` makes.
    by_hand: str = ""


CASES = [
    Case("with_trainer.py 8b --lora", 4, 25, "checkpointing+accumulation", "--checkpoint"),
    Case("with_trainer.py small --tokens 8192", 1, 8, "checkpointing", "--checkpoint"),
    Case("with_trainer.py small --lora --tokens 16384", 1, 5, "checkpointing", "--checkpoint"),
    Case("with_trainer.py small", 8, 16, "accumulation"),
    Case("with_lightning.py vit_base_patch16_224", 256, 16, "accumulation"),
    Case("with_lightning.py resnet101", 384, 20, "accumulation"),
    Case("with_lightning.py convnext_base --side 2048", 1, 8, "checkpointing", "--checkpoint"),
    Case("with_lightning.py efficientnet_b4 --side 2048", 1, 8, "checkpointing", "--checkpoint"),
    Case("plain.py unet3d", 1, 13, "checkpointing", "--checkpoint Sequential"),
    Case("plain.py unet3d", 1, 15, "expandable_segments"),
    Case("plain.py unet3d --side 128 --validation-batch 16", 1, 10, "validation_batch", "--validation-batch 4"),
    Case("plain.py wide --side 4096 --validation-batch 32", 1, 20, "validation_batch", "--validation-batch 8"),
    Case("plain.py wide --side 2048", 1, 15, "fused_optimizer", "--optimizer fused"),
    Case("plain.py wide --side 2048", 1, 10, "8bit_optimizer", "--optimizer 8bit"),
    Case("plain.py flat --side 1536", 1, 12, "autocast", "--autocast"),
]


def report_of(sweep: Path, case: Case, flags: str, more_words: str = "", variables: Row | None = None) -> Row:
    script, *arguments = f"{case.words} {more_words}".split()
    command = [str(sweep), "exec", "--format", "json", "--memory", f"{int(1024 * case.cap_gib)}MiB", *flags.split()]
    subject = {"script": f"../remedies/{script}", "args": arguments, "env": variables or {}}
    ended = run([*command, "--", sys.executable], subject, "--batch-size", "{batch}")
    report: Row = json.loads(ended.stdout)
    return report


def advise(sweep: Path, case: Case) -> Row:
    report = report_of(sweep, case, f"--estimate --gpu h100-80gb --batch-sizes {case.batch}")
    remedy: Row = report["advice"][0]["remedies"][0]
    if remedy["change"] != case.change or not remedy["fits"]:
        raise SystemExit(f"{case.words} is now advised {remedy}; mend its case")
    return remedy | {"before_bytes": report["advice"][0]["needed_bytes"]}


def measure(sweep: Path, case: Case, remedy: Row) -> list[object]:
    steps = remedy["accumulation_steps"]
    by_hand = case.by_hand + (f" --accumulate {steps}" if steps else "")
    exported = [it.removeprefix("export ").split("=", 1) for it in remedy["settings"] if it.startswith("export ")]
    # The steps go past the third validation.
    flags = f"--steps {32 if 'validation' in case.words else 6} {remedy['flags'] or f'--batch-sizes {case.batch}'}"
    trial = report_of(sweep, case, flags, by_hand, dict(exported))["trials"][0]
    subject = [f"`{case.words}`", case.batch, case.cap_gib, remedy["before_bytes"] // MIB, case.change]
    if trial["status"] != "ok":
        return [*subject, trial["message"]]
    promised, needed, mark = remedy["needed_bytes"], trial["needed_bytes"], ""
    if needed > (1 + TOLERANCE) * promised:
        # A real run's need counts the workspaces that cuDNN took, and would have done without under a lower cap.
        tight = report_of(
            sweep, case._replace(cap_gib=(1 + TOLERANCE) * promised / 1024 / MIB), flags, by_hand, dict(exported)
        )["trials"][0]
        needed, mark = (tight["needed_bytes"], "\\*") if tight["status"] == "ok" else (needed, "")
    memory = [promised // MIB, f"{needed // MIB}{mark}", f"{promised / needed - 1:+.1%}"]
    times = [remedy["step_seconds"], *remedy["step_seconds_range"], trial["step_seconds"]]
    estimated, low, high, measured = (round(1000 * seconds) for seconds in times)
    return [*subject, *memory, f"{estimated} ({low} to {high})", measured]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweep", type=Path, default=BENCH.parent / "target/release/sweep", metavar="PROGRAM")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--advise", action="store_true")
    mode.add_argument("--measure", type=Path, metavar="PROMISES")
    flags = parser.parse_args()
    if flags.advise:
        for case in CASES:
            print(json.dumps(advise(flags.sweep.resolve(), case)), flush=True)
        return
    header = ["script", "batch", "cap GiB", "needed MiB", "remedy", "promised MiB", "measured MiB", "error"]
    print(table.markdown([*header, "promised ms", "measured ms"], []))
    for case, line in zip(CASES, flags.measure.read_text().splitlines(), strict=True):
        print(table.markdown_line(measure(flags.sweep.resolve(), case, json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
