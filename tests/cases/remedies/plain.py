"""Models in a loop that is written by hand. Each flag makes a change as sweep's advice words it."""

import argparse
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=["unet3d", "wide", "flat"])
parser.add_argument("--batch-size", type=int, required=True)
parser.add_argument("--side", type=int, default=192)
parser.add_argument("--validation-batch", type=int)
parser.add_argument("--checkpoint", metavar="CLASS")
parser.add_argument("--autocast", action="store_true")
parser.add_argument("--optimizer", choices=["plain", "fused", "8bit"], default="plain")
flags = parser.parse_args()
torch.set_float32_matmul_precision("high")

with torch.device("cuda"):
    if flags.model == "unet3d":
        sys.path.append(str(Path(__file__).parent.parent / "zoo"))
        from zoo import UNet3d

        model, shape = UNet3d(), (1, *[flags.side] * 3)
    elif flags.model == "wide":
        model, shape = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(12))), (flags.side, 8192)
    else:
        layers = (layer for _ in range(12) for layer in (nn.Conv2d(64, 64, 3, padding=1), nn.GELU()))
        model, shape = nn.Sequential(*layers), (64, flags.side, flags.side)
if flags.checkpoint:
    apply_activation_checkpointing(model, check_fn=lambda m: type(m).__name__ in [flags.checkpoint])
if "RANK" in os.environ:
    torch.distributed.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(model)
if flags.optimizer == "8bit":
    import bitsandbytes

    optimizer = bitsandbytes.optim.AdamW8bit(model.parameters(), 1e-5)
else:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=flags.optimizer == "fused" or None)


def loss_of(samples: int) -> torch.Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=flags.autocast):
        return model(torch.randn(samples, *shape, device="cuda")).float().square().mean()


def validate() -> None:
    model.eval()
    with torch.no_grad():
        for batch in DataLoader(range(64), flags.validation_batch):
            loss_of(len(batch)).item()
    model.train()


for step in range(1, 1001):
    optimizer.zero_grad()
    loss = loss_of(flags.batch_size)
    loss.backward()
    optimizer.step()
    loss.item()
    if flags.validation_batch and step % 10 == 0:
        validate()
