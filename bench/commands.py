"""The time of each command on a small and a large input, through `sweep` and through programs on the library.

It needs no GPU, and `cargo build --release --bins --examples`. Run it with `scripts/cuda-python bench/commands.py`.
"""

from __future__ import annotations

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import table

ROOT = Path(__file__).resolve().parent.parent


class Command(NamedTuple):
    words: str  # A program of target/release and its arguments, in which each input takes the place of INPUT.
    small: str
    large: str


GPT = "--set model.name=gpt model.depth=2", "--set model.name=gpt model.depth=96"
TAPE = "--set model.hidden=64", "--set model.hidden=16384"
MODULE = "torchvision.models:resnet18", "torchvision.models:vit_l_16"
ZOO = "-- python zoo/zoo.py resnet50 --batch-size", "-- python remedies/with_trainer.py 8b --lora --batch-size"
COMMANDS = [
    Command("sweep --print-config INPUT", *GPT),
    Command("sweep --find-max --gpu h200 INPUT", *GPT),
    Command("sweep --find-max --gpu all INPUT", *GPT),
    Command("sweep --batch-sizes 4096 --gpu l4 INPUT", *GPT),
    Command("sweep profile --gpu h200 INPUT", *GPT),
    Command("sweep compare --gpu h200 --batch-sizes 2 --vary train.checkpointing=false,true INPUT", *GPT),
    Command("sweep --find-max --gpu h200 --input 3x224x224 --model INPUT", *MODULE),
    Command("sweep exec --find-max --gpu h200 INPUT {batch}", *ZOO),
    Command("sweep exec --batch-sizes 4 --memory 900MiB --gpu l4 INPUT {batch}", *ZOO),
    Command("sweep profile --gpu h200 INPUT 4", *ZOO),
    Command("sweep leak --gpu h200 INPUT 4", *ZOO),
    Command("examples/tape --find-max --gpu h200 INPUT", *TAPE),
    Command("examples/tape --find-max --gpu all INPUT", *TAPE),
    Command("examples/tape --batch-sizes 256 --device cpu INPUT", *TAPE),
    Command("examples/tape profile --device cpu INPUT", *TAPE),
    Command("examples/tape leak --device cpu INPUT", *TAPE),
    Command("examples/stock --find-max --device cpu --memory INPUT", "64MiB", "1GiB"),
]


def seconds_of(programs: Path, command: str) -> str:
    """Status 1 is an answer too: nothing fits, or memory leaks."""
    program, *words = shlex.split(command)
    words = [str(ROOT / "tests/cases" / word) if word.endswith(".py") else word for word in words]
    words = [sys.executable if word == "python" else word for word in words]
    words += ["--python", sys.executable] if "--model" in words else []
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run = subprocess.run([programs / program, *words], cwd=folder, capture_output=True, text=True)
    if run.returncode > 1:
        raise SystemExit(f"{command} ended with status {run.returncode}:\n{run.stderr}{run.stdout}")
    return f"{time.perf_counter() - start:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", type=Path, default=ROOT / "target/release", metavar="FOLDER")
    parser.add_argument("--only", default="", metavar="TEXT", help="times only the commands that have this text")
    flags = parser.parse_args()
    print(table.markdown(["command", "small, s", "large, s"], []))
    for words, *inputs in (command for command in COMMANDS if flags.only in command.words):
        times = [seconds_of(flags.programs.resolve(), words.replace("INPUT", it)) for it in inputs]
        print(table.markdown_line([f"`{words}`", *times]), flush=True)


if __name__ == "__main__":
    main()
