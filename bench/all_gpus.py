"""How long `--gpu all` takes beside one GPU's search, and how its interpolated answers compare with exact ones."""

from __future__ import annotations

import argparse
import json
import shlex
import subprocess
import time
from pathlib import Path
from typing import Any

import table

# Each generation that PyTorch for CUDA 13 runs on, with every architecture that another stands in for.
GPUS = ["t4", "a100-40gb", "rtx3090", "l4", "h100-80gb", "rtx5090"]


def search(sweep: Path, arguments: list[str], gpu: str) -> tuple[dict[str, Any], float]:
    """The report, and the seconds that it took."""
    start = 1 if arguments[0] == "exec" else 0
    flags = ["--find-max", "--estimate", "--format", "json", "--gpu", gpu]
    command = [str(sweep), *arguments[:start], *flags, *arguments[start:]]
    began = time.monotonic()
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        raise SystemExit(f"{shlex.join(command)} ended with status {run.returncode}:\n{run.stderr}")
    return json.loads(run.stdout), time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arguments", type=shlex.split, help="what to sweep, as in '--config train.yaml --model'")
    parser.add_argument("--gpus", nargs="+", default=GPUS, metavar="GPU")
    parser.add_argument("--sweep", type=Path, default=Path(__file__).parent.parent / "target/release/sweep")
    args = parser.parse_args()

    of_all, seconds_of_all = search(args.sweep, args.arguments, "all")
    answers = {answer["card"]["name"]: answer for answer in of_all["answers"]}
    print(f"--gpu all took {seconds_of_all:.1f} s for {len(answers)} GPUs.\n")
    print(table.markdown(["GPU", "alone, s", "all / alone", "largest, alone", "interpolated", "difference"], []))
    for gpu in args.gpus:
        alone, seconds = search(args.sweep, args.arguments, gpu)
        exact, shared = alone["max_batch"], answers[alone["card"]["name"]]["max_batch"]
        difference = f"{shared / exact - 1:+.1%}" if shared else ""
        line = [gpu, f"{seconds:.1f}", f"{seconds_of_all / seconds:.2f}", exact, shared, difference]
        print(table.markdown_line(line), flush=True)


if __name__ == "__main__":
    main()
