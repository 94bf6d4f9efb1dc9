"""Process groups that have their real size, and wait for no other rank."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from typing import Any, Callable

from torch import distributed
from torch.distributed import distributed_c10d
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ... import link, ranks
from ...patching import on_import, wrap
from .. import reporting
from . import communicators, job, neighbours, set_aside

# What takes the place of each backend. The emulator answers for NCCL. Gloo would connect to its peers, and allocates
# nothing on the GPU, so PyTorch's backend that does nothing serves as well.
_STAND_INS = {"nccl": "nccl", "gloo": "fake", "fake": "fake"}


def install() -> None:
    for module in (distributed, sys.modules["torch.distributed.rendezvous"]):
        module.TCPStore = module.FileStore = _LocalStore  # type: ignore[attr-defined]
    wrap(distributed_c10d, "_new_process_group_helper", _create_group)
    wrap(distributed, "destroy_process_group", _destroy_group)
    wrap(distributed_c10d, "_store_based_barrier", lambda *_, **__: None)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL would compare each collective among the ranks, through Gloo.
    wrap(distributed_c10d, "_create_process_group_wrapper", lambda create, wrapped_pg, **_: wrapped_pg)
    on_import("torch.distributed.fsdp._init_utils", _attach_to_fsdp)


class _LocalStore(distributed.HashStore):  # type: ignore[misc, name-defined]
    """Takes the place of the stores through which ranks meet. It uses no address and no file."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes(super().get(key))

    def wait(self, keys: list[str], *timeout: Any) -> None:
        if not self.check(keys):
            reporting.refuse(f"it waits in a torch.distributed store for another rank to set {', '.join(keys)}")


def _create_group(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(create).bind(*args, **kwargs)
    backend = call.arguments["backend"]
    call.arguments["backend"] = _stand_in_for(backend)
    if call.arguments["backend"] == "fake":
        call.arguments.pop("backend_options", None)
        call.arguments.pop("pg_options", None)  # This is its name in PyTorch 2.4.
    if not distributed.is_initialized():
        _join_job(call.arguments["group_rank"], call.arguments["group_size"])

    group, store = create(*call.args, **call.kwargs)
    if store is not None:  # Otherwise this rank is not in the group.
        distributed_c10d._world.pg_map[group] = (backend, store)  # `get_backend` reads it.
    return group, store


def _stand_in_for(backend: str) -> str:
    by_device = distributed_c10d.BackendConfig(backend).get_device_backend_map()  # type: ignore[arg-type]
    for name in by_device.values():
        if name not in _STAND_INS:
            reporting.refuse(f"it makes a process group with the {name} backend, and only NCCL and Gloo are emulated")
    if "gloo" not in by_device.values():
        return backend
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # It registers the backend.
    if "nccl" not in by_device.values():
        return "fake"
    # PyTorch hands NCCL's options to each of a group's backends. Gloo ignores them, and its stand-in would reject them.
    fake = distributed.Backend._plugins["FAKE"]
    if fake.extended_api:
        distributed.Backend._plugins["FAKE"] = fake._replace(creator_fn=lambda group, _: fake.creator_fn(group, None))
    return ",".join(f"{device}:{_STAND_INS[name]}" for device, name in by_device.items())


def _join_job(rank: int, size: int) -> None:
    if rank != 0:
        # A launcher that sweep does not know has started every rank.
        print(f"sweep: rank 0 stands for all {size} ranks on an emulated GPU, so rank {rank} ends here", flush=True)
        os._exit(0)
    if job.gpus_flag() not in (None, size):
        reporting.refuse(f"its process group's size is {size} and --gpus is {job.gpus_flag()} (make the two agree)")
    link.send("stands_for", ranks=size)
    register_optimizer_step_pre_hook(_wait_for_watchdogs)
    register_optimizer_step_pre_hook(set_aside.report_growth)
    if size > 1:
        communicators.set_aside_buffers()
    neighbours.join_job(size)


def _destroy_group(destroy: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    destroy(*args, **kwargs)
    communicators.forget_destroyed_groups()


def _wait_for_watchdogs(*_: Any) -> None:
    """NCCL's watchdog lets go of a collective's tensors ten times a second. An emulated step can be over sooner.

    Without this wait, DDP's first buckets would count towards the peak in some trials and not in others.
    """
    if distributed.ProcessGroupNCCL is getattr(distributed_c10d, "ProcessGroupNCCL2", None):
        return  # The backend that replaces it in newer PyTorch has no such wait.
    for group, (backend, _store) in list(distributed_c10d._world.pg_map.items()):
        if "nccl" in _stand_in_for(backend):
            group._wait_for_pending_works()


def _attach_to_fsdp(module: Any) -> None:
    wrap(module, "_init_intra_and_inter_node_groups", _shard_within_node)


def _shard_within_node(create: Callable[[Any, int], Any], group: Any, gpus_counted: int) -> Any:
    """Hybrid sharding counts the node's GPUs, and Lightning may have asked for more than PyTorch had counted."""
    return create(group, max(gpus_counted, ranks.local_world_size()))
