"""Draws the chart of bench/README.md from the JSON that compare.py saves. It needs matplotlib."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib import pyplot, rcParams

from settings import MIB

COLOURS = {
    "PyTorch eager": "#c6ccd4",
    "PyTorch channels-last": "#a3abb7",
    "PyTorch compile": "#7a8494",
    "PyTorch reduce-overhead": "#4d5665",
    "sweep": "#0b6fc2",
    "sweep checkpointing": "#6fb7ee",
}
# Reserved memory is the one figure that means the same in every mode.
PANELS = [("ms an image", "step_seconds", 1e3, "%.2f"), ("reserved MiB an image", "reserved_bytes", 1 / MIB, "%.0f")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an SVG file")
    args = parser.parse_args()
    rows = [row for row in json.loads(args.results.read_text())["rows"] if "error" not in row]
    batches = sorted({row["batch"] for row in rows})
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "sweep", "font.size": 9})
    figure, panels = pyplot.subplots(1, len(PANELS), figsize=(9, 4.6), sharey=True, layout="constrained")
    for axes, (title, key, scale, style) in zip(panels, PANELS, strict=True):
        for place, (name, colour) in enumerate(COLOURS.items()):
            own = [row for row in rows if f"{row['program']} {row['mode']}".strip() == name]
            places = [batches.index(row["batch"]) * (len(COLOURS) + 1) + place for row in own]
            bars = axes.barh(places, [scale * row[key] / row["batch"] for row in own], 0.9, color=colour, label=name)
            axes.bar_label(bars, fmt=style, padding=2)
        middles = [index * (len(COLOURS) + 1) + (len(COLOURS) - 1) / 2 for index in range(len(batches))]
        axes.set_yticks(middles, [f"batch {batch}" for batch in batches])
        axes.set_title(f"{title} (less is better)", loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1)
    panels[0].invert_yaxis()
    panels[0].legend(loc="lower right", frameon=False)
    figure.savefig(args.chart, metadata={"Date": None} if args.chart.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
