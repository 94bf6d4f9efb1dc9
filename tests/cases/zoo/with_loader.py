"""A model of zoo.py in a loop with a DataLoader, whose samples are made on the host."""

import argparse

import torch
import zoo
from torch.utils.data import DataLoader, Dataset

SHAPES = {"resnet50": (3, 224, 224), "vit": (3, 224, 224), "deeplab": (3, 512, 512), "unet3d": (4, 96, 96, 96)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=zoo.MODELS)
parser.add_argument("--batch-size", type=int, required=True)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--pin", action="store_true")
flags = parser.parse_args()


class Samples(Dataset):
    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.ones(SHAPES.get(flags.model, 1024))


build, precision = zoo.MODELS[flags.model]
model, loss_of = build()
batches = iter(DataLoader(Samples(), flags.batch_size, num_workers=flags.workers, pin_memory=flags.pin))
zoo.train(model, lambda model, _: loss_of(model, len(next(batches).cuda())), precision, flags.batch_size, 1000)
