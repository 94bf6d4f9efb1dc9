"""Seeds the random generators of an emulated trial, so that a script that sets no seed gets one answer every time."""

from __future__ import annotations

import sys
from typing import Any, Callable

from .. import link
from ..patching import on_import

# For each module, how to seed its generator.
_SEEDERS: dict[str, Callable[[Any, int], object]] = {
    "random": lambda module, seed: module.seed(seed),
    "numpy.random": lambda module, seed: module.seed(seed),
    "torch": lambda module, seed: hasattr(module, "optim") and module.default_generator.manual_seed(seed),
}


def install() -> None:
    for name, seeder in _SEEDERS.items():
        on_import(name, _seed_after_import(seeder))


def seed_all(seed: int = 0) -> None:
    for name, seeder in _SEEDERS.items():
        if name in sys.modules:
            seeder(sys.modules[name], seed)


def _seed_after_import(seeder: Callable[[Any, int], object]) -> Callable[[Any], None]:
    def seed(module: Any) -> None:
        if not link.IN_TEMPLATE:  # Each fork of a template seeds them itself.
            seeder(module, 0)

    return seed
