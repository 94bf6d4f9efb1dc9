"""One process stands for all ranks of a distributed job.

The launchers start rank 0 alone, and tell it the size of the whole job. Its process groups connect to nobody, and each
collective gives what it would if every rank held the same values.
"""

from __future__ import annotations

from typing import Any

from . import deepspeed, job, launchers, lightning


def install() -> None:
    """Runs as Python starts."""
    job.apply_gpus_flag()
    launchers.install()
    deepspeed.install()
    lightning.install()


def attach(torch: Any) -> None:
    """Runs once PyTorch is imported."""
    from . import collectives, neighbours, process_groups, unsupported

    launchers.attach(torch)
    unsupported.install()
    neighbours.install()
    if torch.distributed.is_available():
        process_groups.install()
        collectives.install()
