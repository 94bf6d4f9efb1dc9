"""Peak memory and time of XNet2d train steps in PyTorch on CUDA, one JSON line per batch size."""

from __future__ import annotations

import argparse
import gc
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable

import torch
from torch import Tensor

import mamba_scan
import settings
import xnet2d

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
WARM_UP_STEPS = 4  # reduce-overhead compiles in the first, and records its graphs in the second.


def make_step(model: xnet2d.XNet2d, batch: int, args: argparse.Namespace, device: str) -> Callable[[], Tensor]:
    """A function that trains for one step and returns the loss."""
    layout = torch.channels_last if args.channels_last else torch.contiguous_format
    model.to(device, memory_format=layout)  # type: ignore[call-overload]
    scaler = torch.amp.GradScaler(device, enabled=args.precision == "f16")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    image = torch.randn(batch, model.stem.conv.in_channels, *args.image_size, device=device).to(memory_format=layout)
    mask = torch.randint(0, 2, (batch, 1, *args.image_size), device=device).float()

    def loss_of(image: Tensor, mask: Tensor) -> Tensor:
        return xnet2d.dice_ce_loss(model(image)["seg_logits"], mask)

    forward = torch.compile(loss_of, dynamic=False, mode=args.compile) if args.compile else loss_of

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device, DTYPES[args.precision], enabled=args.precision != "f32"):
            loss = forward(image, mask)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step


def wait_for_turn(step: Callable[[], Tensor]) -> None:
    for _ in range(WARM_UP_STEPS):
        step()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # What compiling left in the cache is not part of a steady step.
    print(json.dumps({"ready": True}), flush=True)
    if not sys.stdin.readline():
        sys.exit("stdin closed before the line that starts the timed steps")


def measure(config: xnet2d.Config, batch: int, args: argparse.Namespace) -> dict[str, object]:
    model = xnet2d.XNet2d(config)
    step = make_step(model, batch, args, "cuda")
    if args.wait:
        wait_for_turn(step)
    seconds = []
    for _ in range(args.steps):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        loss = step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    if not loss.isfinite():
        raise RuntimeError(f"the loss is {loss.item()}")
    return {
        "framework": f"PyTorch {torch.__version__}",
        "device": torch.cuda.get_device_name(),
        "parameters": sum(p.numel() for p in model.parameters()),
        "allocated_bytes": torch.cuda.max_memory_allocated(),
        "reserved_bytes": torch.cuda.max_memory_reserved(),
        "step_seconds": statistics.median(seconds[1:]),
        "seconds": seconds,
        "loss": loss.item(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    settings.add_flags(parser, batch_sizes=[4, 6, 8])
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--cudnn-benchmark", action="store_true", help="let cuDNN time its algorithms and choose")
    parser.add_argument("--compile", nargs="?", const="default", metavar="MODE")
    parser.add_argument("--wait", action="store_true", help="warm up, say so, and measure after a line on stdin")
    args = parser.parse_args()
    if mamba_scan.MISSING:
        parser.error(mamba_scan.MISSING)
    try:
        config = xnet2d.Config(num_classes=1, **settings.model_fields(args))
    except TypeError as error:
        parser.error(f"--set: {error}")
    torch.backends.cudnn.benchmark = args.cudnn_benchmark
    failed = False
    for batch in args.batch_sizes:
        try:
            result = measure(config, batch, args)
        except RuntimeError as error:
            traceback.print_exc()
            result, failed = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}, True
        if args.compile:
            torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        print(json.dumps({"batch": batch, **result}), flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
