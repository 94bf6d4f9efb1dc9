"""Predict masks with the PyTorch reference, from the folder that the `train` example wrote.

Without --output, it predicts the run's validation images and fails unless it finds the masks that the run found.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

import xnet2d

LUMA = (0.299, 0.587, 0.114)
# Rounding may tip a pixel whose two likeliest labels have logits this close, in each precision of the run.
TIE = {"f32": 1e-3, "f16": 0.1, "bf16": 0.8}


def load_model(config: dict[str, Any], checkpoint: Path) -> xnet2d.XNet2d:
    settings = config["dataset"] | config["model"]
    fields = {field.name: settings[field.name] for field in dataclasses.fields(xnet2d.Config)}
    model = xnet2d.XNet2d(xnet2d.Config(**fields))
    model.load_state_dict(load_file(checkpoint), strict=True)
    return model.eval()


def read_image(path: Path, channels: int, size: list[int]) -> Tensor:
    """(1, channels, height, width) from 0 to 1, as the example reads it. Pillow keeps 8 bits of 16-bit colour."""
    with Image.open(path) as file:
        if file.mode.startswith("I"):
            values = np.repeat(np.asarray(file)[..., None] / 65535, 3, axis=2)
        else:
            values = np.asarray(file.convert("RGBA")) / 255
    values = values[..., :3] @ np.array(LUMA)[:, None] if channels == 1 else values[..., :channels]
    image = torch.from_numpy(values).permute(2, 0, 1)[None]
    return F.interpolate(image, size=size, mode="bilinear", antialias=True).float()


@torch.no_grad()
def label_logits(model: xnet2d.XNet2d, images: Tensor) -> Tensor:
    """(batch, labels, height, width). With one class, the background's logit is 0."""
    logits = model(images.to(model.classify.weight.device))["seg_logits"].cpu()
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def write_mask(path: Path, logits: Tensor) -> None:
    labels = logits.argmax(0).numpy() * (255 if len(logits) == 2 else 1)
    Image.fromarray(labels.astype(np.uint8 if len(logits) <= 256 else np.uint16)).save(path)


def disagreements(path: Path, logits: Tensor) -> Tensor:
    """For each pixel at which the file has another label, how far that label's logit lies below the highest."""
    with Image.open(path) as file:
        labels = torch.from_numpy(np.array(file, dtype=np.int64)) // (255 if len(logits) == 2 else 1)
    gaps = logits.amax(0) - logits.gather(0, labels[None])[0]
    return gaps[(labels != logits.argmax(0)) | gaps.isnan()]


def pngs(folder: Path) -> list[Path]:
    found = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".png" and path.name[0] != ".")
    if not found:
        raise ValueError(f"{folder} holds no .png file")
    return found


def run(args: argparse.Namespace) -> bool:
    config = json.loads((args.run / "config.json").read_text())
    model = load_model(config, args.run / f"{args.checkpoint}.safetensors").to(args.device)
    channels, size = config["dataset"]["in_channels"], config["dataset"]["image_size"]

    def predict(paths: list[Path]) -> Iterator[tuple[Path, Tensor]]:
        """Each path, with the logits of the image that has its name."""
        for start in range(0, len(paths), args.batch):
            batch = paths[start : start + args.batch]
            images = torch.cat([read_image(args.images / path.name, channels, size) for path in batch])
            yield from zip(batch, label_logits(model, images), strict=True)

    if args.output:
        images = pngs(args.images)
        args.output.mkdir(parents=True)
        for image, logits in predict(images):
            write_mask(args.output / image.name, logits)
        print(f"{len(images)} masks are in {args.output}")
        return True

    masks = pngs(args.run / "predictions")
    gaps = torch.cat([disagreements(mask, logits) for mask, logits in predict(masks)])
    print(f"{len(masks)} masks: {len(gaps)} of {len(masks) * size[0] * size[1]} pixels differ")
    if len(gaps) == 0:
        return True
    precision = json.loads((args.run / "sweep.json").read_text())["precision"]
    print(f"their logits are within {gaps.max():.2g} of a tie; rounding in {precision} explains {TIE[precision]}")
    return bool(gaps.max() <= TIE[precision])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the example's --output")
    parser.add_argument("images", type=Path, help="a folder of PNG images")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="write every image's mask into this new folder")
    parser.add_argument("--checkpoint", default="best", choices=["best", "last", "best-ema", "last-ema"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=16, metavar="N", help="images at a time")
    args = parser.parse_args()
    if args.batch < 1:
        parser.error("--batch is at least 1")
    if args.checkpoint != "best" and not args.output:
        parser.error("the run's own masks come from `best`, so another --checkpoint needs --output")
    torch.backends.cudnn.allow_tf32 = False
    try:
        same = run(args)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        parser.exit(2, f"error: {error}\n")
    if not same:
        sys.exit("error: the reference predicts other masks than the run did")


if __name__ == "__main__":
    main()
