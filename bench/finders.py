"""Batch finders side by side: the largest XNet2d batch under one memory cap, and the time to find it.

Each finder is a whole process, timed from its start to its exit. A trial is three steps in bf16 at 256 x 256.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import table
from table import Row

BENCH = Path(__file__).resolve().parent
FINDERS = {
    "lightning": "Lightning's Tuner",
    "accelerate": "Accelerate",
    "exec": "sweep exec, on the PyTorch script",
    "builtin": "sweep, on its own engine",
}


def command_of(finder: str, args: argparse.Namespace) -> list[str]:
    search = ["--find-max", "--device", "cuda", "--memory", f"{args.memory_gib}GiB", "--format", "json"]
    if finder == "builtin":
        return [str(args.sweep), *search, "--precision", "bf16"]
    if finder == "exec":
        script = [sys.executable, str(BENCH / "train_xnet2d.py"), "--batch-size", "{batch}"]
        return [str(args.sweep), "exec", *search, "--logs", str(args.output.with_suffix(".logs")), "--", *script]
    return [sys.executable, str(BENCH / "peer_finders.py"), finder, "--memory-gib", str(args.memory_gib)]


def run(command: Sequence[str], log: Path, timeout: float) -> Row:
    """The command prints a JSON object with `max_batch` last on stdout, and a line for each size on stderr."""
    start = time.perf_counter()
    with log.open("w") as stderr, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as child:
        try:
            stdout = child.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            child.kill()  # sweep's worker then ends the trial.
            stdout = None
    seconds = time.perf_counter() - start
    text = log.read_text(errors="replace")
    row: Row = {"tried": [int(batch) for batch in re.findall(r"^batch (\d+) \(", text, re.MULTILINE)]}
    if stdout is None:
        return row | {"error": f"not finished after {timeout:g} s"}
    if child.returncode:
        return row | {"error": f"exit status {child.returncode}; see {log.name}"}
    report = json.loads(stdout[max(0, stdout.rfind("\n{")) :])
    return row | {"max_batch": report["max_batch"], "seconds": seconds, "report": report}


def markdown(rows: Sequence[Row]) -> str:
    lines = [
        [
            FINDERS[row["finder"]],
            row.get("error") or row["max_batch"],
            f"{len(row['tried'])}: {', '.join(map(str, row['tried']))}",
            f"{row['seconds']:.1f}" if "seconds" in row else "",
        ]
        for row in rows
    ]
    return table.markdown(["finder", "answer", "sizes tried", "seconds"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--finders", nargs="+", choices=FINDERS, default=list(FINDERS))
    parser.add_argument("--memory-gib", type=float, default=24)
    parser.add_argument("--timeout", type=float, default=900, metavar="SECONDS", help="for each finder")
    parser.add_argument("--together", action="store_true", help="run the PyTorch ones at once, if all caps fit the GPU")
    parser.add_argument("--sweep", type=Path, default=BENCH.parent / "target/release/sweep", metavar="PROGRAM")
    parser.add_argument("--output", type=Path, default=BENCH.parent / "target/bench/finders.json", metavar="FILE")
    args = parser.parse_args()
    if {"exec", "builtin"} & set(args.finders) and not args.sweep.is_file():
        parser.error(f"there is no {args.sweep}; run `make cuda`, or name the program with --sweep")
    args.output.parent.mkdir(parents=True, exist_ok=True)

    def measure(finder: str) -> Row:
        log = args.output.with_name(f"{args.output.stem}-{finder}.log")
        return {"finder": finder} | run(command_of(finder, args), log, args.timeout)

    rows: list[Row] = []
    sharing = [finder for finder in args.finders if args.together and finder != "builtin"]
    for group in [*([finder] for finder in args.finders if finder not in sharing), sharing]:
        with ThreadPoolExecutor() as pool:
            for done in as_completed([pool.submit(measure, finder) for finder in group]):
                rows.append(done.result())
                saved = {"memory_gib": args.memory_gib, "together": sharing, "rows": rows}
                args.output.write_text(json.dumps(saved, indent=1))
    print(markdown(sorted(rows, key=lambda row: args.finders.index(row["finder"]))))
    if len(sharing) > 1:
        print("\nThe PyTorch finders ran at the same time, and shared the GPU.")
    sys.exit(any("error" in row for row in rows))


if __name__ == "__main__":
    main()
