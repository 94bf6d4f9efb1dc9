"""Sets an allowance aside for each of NCCL's communicators. `overhead.rs` in src/host/ has the figures.

A process group gets its communicator at its first collective on the GPU, so one that is never used costs nothing.
"""

from __future__ import annotations

from typing import Any

from torch import distributed

from ... import link
from . import job
from .set_aside import SetAside

# NCCL builds these from sends and receives, for which it connects this rank to every other.
_CONNECTING_ALL = {"alltoall_", "alltoall_base_", "gather_", "gather_into_tensor_"}

_connected_peers: dict[str, int] = {}  # By the name of each group that has a communicator.
_memory = SetAside()


def note_collective(name: str, group: Any, is_on_gpu: bool, root_rank: int) -> None:
    if not is_on_gpu or group.size() == 1 or not _uses_nccl(group):
        return
    peers = _peers_on_node(group) if name in _CONNECTING_ALL and root_rank == 0 else 0
    if peers > _connected_peers.get(group.group_name, -1):
        _connected_peers[group.group_name] = peers
        set_aside_buffers()


def forget_destroyed_groups() -> None:
    for name in _connected_peers.keys() - set(distributed.distributed_c10d._world.pg_names.values()):
        del _connected_peers[name]
        set_aside_buffers()


def set_aside_buffers() -> None:
    """A job has one allowance even before its first collective. With `--gpus`, sweep has taken that off the limit."""
    allowance = (link.EMULATION or {})["communication"]
    communicators = max(len(_connected_peers), 1) - (job.gpus_flag() is not None)
    peers = sum(_connected_peers.values())
    _memory.resize(communicators * allowance["communicator_bytes"] + peers * allowance["peer_bytes"])


def _uses_nccl(group: Any) -> bool:
    backend: Any = distributed.distributed_c10d._world.pg_map.get(group, ("nccl", None))[0]
    return "nccl" in distributed.distributed_c10d.BackendConfig(backend).get_device_backend_map().values()


def _peers_on_node(group: Any) -> int:
    """Connections to other nodes share one set of buffers."""
    ranks = distributed.distributed_c10d._world.pg_group_ranks.get(group, range(group.size()))
    return sum(0 < rank < job.ranks_on_node() for rank in ranks)
