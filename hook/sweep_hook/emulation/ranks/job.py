"""The size of the job, and the environment that tells it to rank 0."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple, NoReturn

from ... import link
from ...ranks import local_world_size

_GPU_COUNT_VARIABLE = "SWEEP_EMULATED_GPU_COUNT"  # `gpu.rs` in the emulator reads it.
_MAX_GPUS_SHOWN = 16  # PyTorch does not start on a machine with more.
USUAL_GPUS_PER_NODE = 8


class Job(NamedTuple):
    nodes: int
    ranks_per_node: int

    @classmethod
    def of(cls, ranks: int, gpus_per_node: int) -> Job:
        """The job on the fewest nodes that share the ranks equally."""
        ranks_per_node = max(size for size in range(1, gpus_per_node + 1) if ranks % size == 0)
        return cls(ranks // ranks_per_node, ranks_per_node)

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def under_gpus_flag(self) -> Job:
        """`--gpus` takes the place of a launcher's count. The nodes stay as large as the launcher's where they can."""
        ranks = gpus_flag()
        return self if ranks is None else Job.of(ranks, self.ranks_per_node)

    def become_first_rank(self) -> None:
        """Sets the variables that torchrun gives rank 0. Nothing connects to the master's address."""
        os.environ.update(
            RANK="0",
            LOCAL_RANK="0",
            GROUP_RANK="0",
            ROLE_RANK="0",
            ROLE_NAME="default",
            WORLD_SIZE=str(self.ranks),
            LOCAL_WORLD_SIZE=str(self.ranks_per_node),
            GROUP_WORLD_SIZE=str(self.nodes),
            ROLE_WORLD_SIZE=str(self.ranks),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT="29500",
            TORCHELASTIC_RUN_ID="none",
            TORCHELASTIC_RESTART_COUNT="0",
            TORCHELASTIC_MAX_RESTARTS="0",
        )

    def take_launchers_place(self) -> None:
        """Gives a launcher's process the environment of its first rank."""
        self.become_first_rank()
        show_gpus(self.ranks_per_node)
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # It names GPUs of the real node.


def replace_process(command: list[str]) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os.execvp(command[0], command)


def gpus_flag() -> int | None:
    """The value of `--gpus`, or None if the command alone decides the number of ranks."""
    ranks = int((link.EMULATION or {})["ranks"])
    return ranks if ranks > 1 else None


def apply_gpus_flag() -> None:
    """With `--gpus`, the command's first Python starts as torchrun would start it. Its children inherit that."""
    if gpus_flag() is not None and _GPU_COUNT_VARIABLE not in os.environ:
        job = Job(1, USUAL_GPUS_PER_NODE).under_gpus_flag()
        job.become_first_rank()
        show_gpus(job.ranks_per_node)


def ranks_on_node() -> int:
    """`torch.multiprocessing.spawn` sets no variable, and its ranks are shown one GPU for each of them."""
    return max(local_world_size(), gpus_shown())


def gpus_shown() -> int:
    return int(os.environ.get(_GPU_COUNT_VARIABLE, 1))


def show_gpus(count: int) -> None:
    """PyTorch counts the GPUs once, so this serves only processes in which CUDA has not started."""
    os.environ[_GPU_COUNT_VARIABLE] = str(min(count, _MAX_GPUS_SHOWN))
