"""Estimated steps of an RTX 3090, beside those that timm publishes. It needs no GPU.

The figures are from results/benchmark-train-amp-nchw-pt112-cu113-rtx3090.csv in huggingface/pytorch-image-models, by
Ross Wightman. They are for PyTorch 1.12 with `cudnn.benchmark`.
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

import table
from zoo_accuracy import BENCH, estimate

# Each model's batch, and the milliseconds of its step.
PUBLISHED = {
    "resnet18": (512, 184.9),
    "resnet50": (512, 619.0),
    "resnext50_32x4d": (384, 578.0),
    "densenet121": (256, 348.8),
    "vgg16": (384, 825.0),
    "efficientnet_b0": (384, 262.1),
    "mobilenetv3_large_100": (512, 235.3),
    "regnety_032": (384, 549.8),
    "convnext_tiny": (256, 313.9),
    "vit_base_patch16_224": (192, 490.4),
    "swin_tiny_patch4_window7_224": (256, 394.8),
    "mixer_b16_224": (256, 484.0),
}


def estimated_ms(sweep: Path, model: str, batch: int) -> list[float]:
    """The estimate, and the two ends of its range."""
    flags = ["--gpu", "rtx3090", "--steps", "3", "--batch-sizes", str(batch)]
    report, _ = estimate(sweep, {"script": "timm_step.py", "args": [model]}, *flags)
    trial = report["trials"][0]
    return [1000 * seconds for seconds in (trial["step_seconds"], *trial["step_seconds_range"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", type=Path, default=BENCH.parent / "target/release/sweep", metavar="PROGRAM")
    sweep, errors = parser.parse_args().sweep.resolve(), []
    print(table.markdown(["model", "batch", "published ms", "estimated ms", "range", "error"], []))
    for model, (batch, published) in PUBLISHED.items():
        estimated, low, high = estimated_ms(sweep, model, batch)
        errors.append(estimated / published - 1)
        times = [f"{published:.0f}", f"{estimated:.0f}", f"{low:.0f} to {high:.0f}", f"{errors[-1]:+.0%}"]
        print(table.markdown_line([f"`{model}`", batch, *times]), flush=True)
    print(f"\nThe median error is {statistics.median(map(abs, errors)):.1%}.")


if __name__ == "__main__":
    main()
