"""Makes Lightning's `Trainer` and `Fabric` take this process for rank 0 of a job that torchrun has started."""

from __future__ import annotations

import os
import sys
from typing import Any, Callable

from ...patching import on_import, wrap
from .. import sealing
from . import job
from .job import Job

# Lightning is published under two sets of names.
_TRAINER_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")
_CHOOSING_DEVICES = "_set_parallel_devices_and_init_accelerator"


def install() -> None:
    for package in _TRAINER_PACKAGES:
        on_import(f"{package}.trainer.connectors.accelerator_connector", _attach_to_connector)
        on_import(f"{package}.utilities.data", _hide_loader_check)
    for package in _FABRIC_PACKAGES:
        on_import(f"{package}.connector", _attach_to_connector)
        on_import(f"{package}.utilities.device_parser", _accept_any_gpus)


def is_imported() -> bool:
    return any(package in sys.modules for package in _TRAINER_PACKAGES + _FABRIC_PACKAGES)


def _attach_to_connector(module: Any) -> None:
    for name in ("_AcceleratorConnector", "_Connector"):
        wrap(getattr(module, name, None), _CHOOSING_DEVICES, _choose_devices)


def _hide_loader_check(module: Any) -> None:
    """Lightning sums the lengths of the ranks' loaders, only to check that none is empty."""
    sealing.hide_reads(module, "has_len_all_ranks")


def _accept_any_gpus(device_parser: Any) -> None:
    """By the time that the script asks for its GPUs, PyTorch may have counted one. Rank 0 needs no more."""
    wrap(device_parser, "_sanitize_gpu_ids", lambda check, gpus, *_, **__: gpus)


def _choose_devices(choose: Callable[[Any], None], connector: Any) -> None:
    choose(connector)
    if any(getattr(device, "type", None) != "cuda" for device in connector._parallel_devices):
        return
    wanted = Job(connector._num_nodes_flag, len(connector._parallel_devices)).under_gpus_flag()
    torch = sys.modules["torch"]
    connector._num_nodes_flag = wanted.nodes
    connector._parallel_devices = [torch.device("cuda", index) for index in range(wanted.ranks_per_node)]
    # Under a launcher Lightning checks that its own count is the launcher's, as it does in a real job.
    has_launcher = job.gpus_flag() is None and "TORCHELASTIC_RUN_ID" in os.environ
    if wanted.ranks > 1 and not has_launcher:
        wanted.become_first_rank()
