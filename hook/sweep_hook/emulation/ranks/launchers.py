"""Makes torchrun, `accelerate launch` and `torch.multiprocessing.spawn` start rank 0 alone."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Callable

from ...patching import on_import, wrap
from . import job
from .job import Job

_LOCAL_RANK_MACRO = "${local_rank}"  # torchrun fills this in for each rank, in the script's arguments.


def install() -> None:
    on_import("torch.distributed.launcher.api", lambda module: wrap(module, "launch_agent", _launch_first_rank))
    on_import("accelerate.commands.utils", _attach_to_accelerate_parser)
    # Accelerate connects to the master's port to see whether it is free. No port is needed here.
    on_import("accelerate.utils.launch", lambda module: wrap(module, "is_port_in_use", lambda *_, **__: False))


def attach(torch: Any) -> None:
    module = sys.modules["torch.multiprocessing.spawn"]  # A function of that name hides it.
    wrap(module, "start_processes", _start_first_process)
    torch.multiprocessing.start_processes = module.start_processes


def _launch_first_rank(launch: object, config: Any, entrypoint: Any, args: list[Any], *_: Any, **__: Any) -> Any:
    """Takes the place of torchrun's agent, which `accelerate launch` uses too.

    An elastic job is given its fewest nodes, since FSDP's shards are largest then.
    """
    Job(config.min_nodes, config.nproc_per_node).under_gpus_flag().take_launchers_place()
    os.environ["TORCHELASTIC_RUN_ID"] = config.run_id or "none"
    args = [word.replace(_LOCAL_RANK_MACRO, "0") if isinstance(word, str) else word for word in args]
    if callable(entrypoint):
        return {0: entrypoint(*args)}
    job.replace_process([entrypoint, *map(str, args)])


def _attach_to_accelerate_parser(module: Any) -> None:
    wrap(getattr(module, "CustomArgumentParser", None), "parse_known_args", _show_gpus_to_accelerate)


def _show_gpus_to_accelerate(parse: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Accelerate ignores `--num_processes` on a machine that has one GPU."""
    flags, other_words = parse(*args, **kwargs)
    job.show_gpus(max(getattr(flags, "num_processes", None) or 1, job.gpus_shown()))
    return flags, other_words


def _start_first_process(
    start: Callable[..., Any], fn: Any, args: Any = (), nprocs: int = 1, join: bool = True, *more: Any, **kwargs: Any
) -> Any:
    gpus_before = job.gpus_shown()
    job.show_gpus(max(nprocs, gpus_before))
    try:
        context = start(fn, args, min(nprocs, 1), join, *more, **kwargs)
    finally:
        job.show_gpus(gpus_before)
    # A trial ends inside the process that trains. One that has returned did other work, such as a share of the
    # preprocessing, and the script needs the other shares too.
    if join and nprocs > 1:
        start(functools.partial(_run_later_process, fn), args, nprocs - 1, join, *more, **kwargs)
    return context


def _run_later_process(function: Callable[..., None], index: int, *args: Any) -> None:
    function(index + 1, *args)
