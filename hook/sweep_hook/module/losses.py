"""The losses that a config can ask for by a plain name.

Logits have their classes in dimension 1. With one class the target is floats of the same shape, and with more it is
indices, without that dimension.
"""

from __future__ import annotations

from typing import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from . import names

Loss = Callable[[Tensor, Tensor], Tensor]

_DICE_SMOOTHING = 1e-5
_FOCAL_GAMMA = 2


def cross_entropy(logits: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    if logits.shape[1] == 1:
        return F.binary_cross_entropy_with_logits(logits.float(), target, reduction=reduction)
    return F.cross_entropy(logits.float(), target, reduction=reduction)


def dice(logits: Tensor, target: Tensor) -> Tensor:
    """Soft Dice for each sample and class."""
    if logits.shape[1] == 1:
        probabilities = logits.float().sigmoid()
    else:
        probabilities = logits.float().softmax(1)
        target = torch.zeros_like(probabilities).scatter_(1, target.unsqueeze(1), 1.0)
    positions = tuple(range(2, logits.ndim)) or (0,)
    overlap, total = (probabilities * target).sum(positions), (probabilities + target).sum(positions)
    return (1 - (2 * overlap + _DICE_SMOOTHING) / (total + _DICE_SMOOTHING)).mean()


def dice_and_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    logits = logits.float()
    return cross_entropy(logits, target) + dice(logits, target)


def focal(logits: Tensor, target: Tensor) -> Tensor:
    entropies = cross_entropy(logits, target, reduction="none")
    return ((1 - torch.exp(-entropies)) ** _FOCAL_GAMMA * entropies).mean()


def dice_and_focal(logits: Tensor, target: Tensor) -> Tensor:
    logits = logits.float()
    return focal(logits, target) + dice(logits, target)


# Each loss with its spellings, of which the first is its own name.
_SPELLINGS: list[tuple[Loss, tuple[str, ...]]] = [
    (dice_and_cross_entropy, ("dice_ce", "ce_dice", "dice_bce", "bce_dice", "dice_cross_entropy")),
    (dice_and_focal, ("dice_focal", "focal_dice")),
    (dice, ("dice", "soft_dice")),
    (cross_entropy, ("ce", "cross_entropy", "bce", "binary_cross_entropy")),
    (focal, ("focal",)),
]
NAMES = [spellings[0] for _, spellings in _SPELLINGS]


def stem(name: str) -> str:
    """The form in which names of losses are compared, so that `DiceCELoss` matches `dice_ce`."""
    return names.normalize(name).replace("loss", "")


def find(name: str) -> tuple[str, Loss] | None:
    """The loss with this spelling, and its own name."""
    return next(((spellings[0], loss) for loss, spellings in _SPELLINGS if stem(name) in map(stem, spellings)), None)
