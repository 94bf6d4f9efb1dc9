"""The estimates for tests/cases/recipes, which route, sample, sort or solve, beside what an H100 measured.

It needs no GPU. Run it with a Python that has the packages which on_libraries.py names there.
"""

from __future__ import annotations

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import table
from runs_accuracy import ROOT, estimate, rows_in
from settings import MIB
from table import Row

HEADER = ["recipe", "batch", "measured MiB", "first estimate", "estimated MiB", "error", "low end", "reserved error"]


def line_of(sweep: Path, row: Row) -> list[object]:
    trial = estimate(sweep, row, "--batch-sizes", str(row["batch"]))["trials"][0]
    peaks = [row["allocated_bytes"] // MIB, row.get("first_estimate_mib", ""), trial["allocated_bytes"] // MIB]
    low_end = trial["allocated_bytes_low"] // MIB if trial["allocated_bytes_low"] else ""
    allocated, reserved = (f"{trial[field] / row[field] - 1:+.1%}" for field in ("allocated_bytes", "reserved_bytes"))
    return [f"`{row['name']}`", row["batch"], *peaks, allocated, low_end, reserved]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the default is all")
    parser.add_argument("--sweep", type=Path, default=ROOT / "target/release/sweep", metavar="PROGRAM")
    parser.add_argument("--jobs", type=int, default=1, help="how many recipes are estimated at once")
    flags = parser.parse_args()
    rows = [row for row in rows_in(ROOT / "tests/cases/recipes") if not flags.names or row["name"] in flags.names]
    print(table.markdown(HEADER, []))
    with ThreadPoolExecutor(flags.jobs) as pool:
        for line in pool.map(lambda row: line_of(flags.sweep.resolve(), row), rows):
            print(table.markdown_line(line), flush=True)


if __name__ == "__main__":
    main()
