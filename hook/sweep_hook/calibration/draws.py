"""Draws the sizes, types and layouts of the tensors on which ops are measured."""

from __future__ import annotations

import math
import random
from typing import Any, Sequence

import torch
from torch import Tensor


class Draws(random.Random):
    def __init__(self, seed: str, most_elements: int) -> None:
        super().__init__(seed)
        self.most_elements = most_elements
        self.half = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def size(self, low: float, high: float) -> int:
        """Each doubling is as likely as any other."""
        return round(math.exp(self.uniform(math.log(low), math.log(max(low, high)))))

    def width(self, low: int, high: int, odd_share: float = 0.0) -> int:
        """A number of channels or features, which people mostly take from 8, 12, 16, 20, 24, 32, 40, 48 and so on."""
        size = self.size(low, high)
        if self.chance(odd_share):
            return size
        step = max(8, 1 << (size.bit_length() - self.choice([1, 2, 3]))) if size >= 8 else 1
        return round(size / step) * step

    def elements(self) -> int:
        """Of one tensor. Most are large, since those take most of a step's time."""
        return self.size(self.most_elements >> 7 if self.chance(0.7) else 1 << 12, self.most_elements)

    def type(self, half_share: float = 0.6) -> torch.dtype:
        return self.half if self.chance(half_share) else torch.float32

    def rows(self, low: int = 32, high: int = 16384, odd_share: float = 0.15) -> list[int]:
        width = self.width(low, high, odd_share)
        return [max(1, self.elements() // width), width]

    def images(self, dimensions: int, channels: int, elements: int | None = None) -> list[int]:
        """A batch of about so many elements."""
        points = max(1, (elements or self.elements()) // channels)
        least, most = {1: (64, 65536), 2: (7, 512), 3: (4, 128)}[dimensions]
        batch = self.size(1, 16) if dimensions == 3 else self.size(2, 512)
        side = min(max(round((points / batch) ** (1 / dimensions)), least), most)
        side = self.width(side, side, odd_share=0.2) if side > 28 else side
        return [max(1, round(points / side**dimensions)), channels, *[side] * dimensions]

    def dimensions(self) -> int:
        return self.choice([2, 2, 2, 3])


def noise(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False, gradient: bool = True) -> Tensor:
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    layout = layouts.get(len(shape), torch.contiguous_format) if channels_last else torch.contiguous_format
    return (
        torch.empty(tuple(shape), dtype=dtype, device="cuda", memory_format=layout).normal_().requires_grad_(gradient)
    )


def indices(limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, shape, device="cuda")


def and_backward(result: Any) -> None:
    """The result serves as its own gradient, which then has its layout."""
    result.backward(result.detach())
