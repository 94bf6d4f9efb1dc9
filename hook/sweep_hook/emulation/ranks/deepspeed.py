"""Lets rank 0 stand for a job of DeepSpeed's. Its launcher reads the hostfile, and reaches none of the hosts."""

from __future__ import annotations

import importlib
import os
import re
import sys
import types
from typing import Any, Callable, NoReturn

from ...patching import on_import, wrap
from .. import reporting
from . import job
from .job import Job

_RUNNER = "deepspeed.launcher.runner"

_has_saved = False  # Whether this process has written a checkpoint of ZeRO's.


def install() -> None:
    on_import(_RUNNER, lambda runner: wrap(runner, "main", _launch_first_rank))
    on_import("deepspeed", lambda _: wrap(importlib.import_module("runpy"), "_run_code", _run_main_module))
    on_import("deepspeed.ops.adam.fused_adam", lambda module: wrap(module.FusedAdamBuilder, "load", _load_fused_adam))
    on_import("deepspeed.runtime.engine", _attach_to_engine)


def _attach_to_engine(module: Any) -> None:
    wrap(module.DeepSpeedEngine, "_save_zero_checkpoint", _save_partition)
    wrap(module.DeepSpeedEngine, "_get_mp_rank_zero_checkpoint_names", _name_partitions)


def _save_partition(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    global _has_saved
    _has_saved = True
    save(*args, **kwargs)


def _name_partitions(name_files: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
    """A checkpoint that this trial has saved lacks the other ranks' files, so rank 0's stands for them."""
    files = name_files(*args, **kwargs)
    return [files[0] if _has_saved and not os.path.exists(file) else file for file in files]


def _load_fused_adam(*_: Any, **__: Any) -> Any:
    """DeepSpeed would compile this kernel, which needs nvcc and takes a minute. It works in place, with no memory."""
    return types.SimpleNamespace(multi_tensor_adam=lambda *_: None)


def _run_main_module(run: Callable[..., Any], code: Any, *args: Any, **kwargs: Any) -> Any:
    """`python -m` runs a module's code anew, with the `main` that would connect to the hosts."""
    if code.co_filename.endswith(os.path.join(*_RUNNER.split(".")) + ".py"):
        importlib.import_module(_RUNNER).main()
    return run(code, *args, **kwargs)


def _launch_first_rank(main: object, args: list[str] | None = None) -> NoReturn:
    runner = sys.modules[_RUNNER]
    flags = runner.parse_args(args)
    if flags.autotuning:
        reporting.refuse("it runs DeepSpeed's autotuner, which starts jobs of its own")
    slots = _slots_of_hosts(runner, flags)
    if len(slots) > 1 or flags.force_multi:
        _read_environment_files(runner)
    wanted = Job.of(sum(slots), max(slots)).under_gpus_flag()
    wanted.take_launchers_place()
    os.environ.update(LOCAL_SIZE=str(wanted.ranks_per_node), CROSS_RANK="0", CROSS_SIZE=str(wanted.nodes))

    python = [] if flags.no_python else [sys.executable, "-u", *(["-m"] if flags.module else [])]
    local_rank = [] if flags.no_local_rank else ["--local_rank=0"]
    job.replace_process([*python, flags.user_script, *local_rank, *flags.user_args])


def _slots_of_hosts(runner: Any, flags: Any) -> list[int]:
    """How many ranks the launcher would start on each host.

    `--num_nodes` needs no hostfile here, since a cluster often writes that only when the job starts.
    """
    if max(flags.num_nodes, flags.num_gpus) >= 0 and (flags.include or flags.exclude):
        raise ValueError("deepspeed does not take --num_nodes or --num_gpus together with --include or --exclude")
    hosts = runner.fetch_hostfile(flags.hostfile)
    chosen = runner.parse_inclusion_exclusion(hosts or {"localhost": _local_slots(flags)}, flags.include, flags.exclude)
    slots = [flags.num_gpus if flags.num_gpus > 0 else len(gpus) for gpus in chosen.values()]
    if flags.num_nodes > 0:
        slots = slots[: flags.num_nodes] if hosts else slots * flags.num_nodes
    if not any(slots):
        raise ValueError("the hostfile, --include and --exclude leave deepspeed no GPU")
    return slots


def _local_slots(flags: Any) -> int:
    """Without a hostfile the launcher counts the node's GPUs. The node is taken to have all that the command names."""
    named = [int(slot) for slot in re.findall(r"[:,](\d+)", flags.include + flags.exclude)]
    if named:
        return max(job.USUAL_GPUS_PER_NODE, max(named) + 1)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(visible.split(",")) if visible else job.gpus_shown()


def _read_environment_files(runner: Any) -> None:
    """A job of several nodes gets the variables of `.deepspeed_env`. None may replace one that the emulator needs."""
    for folder in reversed(runner.DEEPSPEED_ENVIRONMENT_PATHS):
        path = os.path.join(folder, runner.DEEPSPEED_ENVIRONMENT_NAME)
        if os.path.isfile(path):
            with open(path) as file:
                for name, value in (line.split("=", 1) for line in file if "=" in line):
                    os.environ.setdefault(name.strip(), value.strip().strip("\"'"))
