"""Counts what the other ranks of the node put on a GPU that is not their own, which is nearly always GPU 0.

Each of them then has a CUDA context there, and an allocator that keeps its memory until `empty_cache`. Nothing is
counted unless the source shows that they all run the line, and that it gives them all the same GPU.
"""

from __future__ import annotations

import ast
import functools
import os
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Callable

import torch

from ... import link, steps
from ...patching import wrap
from ...torch import sites
from ...torch.ops import Op
from .. import reporting, tracker
from . import job, lightning, source
from .set_aside import SetAside
from .source import Place

_INNER_FOLDERS = tuple(os.path.join(os.path.dirname(str(it.__file__)), "") for it in (torch, link))
_BLOCK_BYTES = 512

# `StrayCause` in src/trial/warning.rs explains each.
_SAVED_DEVICE, _FIXED_DEVICE, _NONE_CHOSEN_YET = "saved_device", "fixed_device", "none_chosen_yet"


class _Neighbours:
    """What each of the other ranks holds on the GPU."""

    def __init__(self) -> None:
        self.world_size = 1
        self.has_set_device = False
        # Until a rank picks its GPU by number, each may be meant to see only one, as under `srun --gpus-per-task 1`.
        self.picks_gpu = False
        self.is_loading = False
        self._has_context = False
        self._live_bytes = self._cached_bytes = 0
        self._unreported: dict[tuple[sites.Line, str], None] = {}
        self._reported: set[tuple[sites.Line, str]] = set()
        self._memory = SetAside()

    def add(self, cause: str, place: Place, storage: Any = None) -> None:
        if source.may_run_on_some_ranks(place):
            return
        self._has_context = True
        self._unreported[reporting.current_line(), cause] = None
        if storage is not None:
            size = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
            self._live_bytes += size
            self._cached_bytes = max(self._cached_bytes, self._live_bytes)
            weakref.finalize(storage, self._free, size)
        self.settle()

    def empty_cache(self, place: Place) -> None:
        if self._cached_bytes > self._live_bytes and not source.may_run_on_some_ranks(place):
            self._cached_bytes = self._live_bytes
            self.settle()

    def settle(self) -> None:
        """A script may use the GPU before it has shown that it is a job whose ranks see all the node's GPUs."""
        others = min(job.ranks_on_node(), self.world_size) - 1
        if not (others and self._has_context and self.picks_gpu) or _sees_one_gpu():
            return
        for (file, line), cause in (it for it in self._unreported if it not in self._reported):
            link.send("stray_memory", file=file, line=line, ranks=others, cause=cause)
        self._reported.update(self._unreported)
        self._unreported.clear()
        self._memory.resize(others * ((link.EMULATION or {})["context_bytes"] + self._cached_bytes))

    def _free(self, size: int) -> None:
        self._live_bytes -= size


_neighbours = _Neighbours()


def install() -> None:
    tracker.listeners.append(_on_op)
    wrap(torch.serialization, "_get_restore_location", _watch_load)
    for name in ("_cuda_setDevice", "_accelerator_setDeviceIndex"):
        wrap(torch._C, name, _set_device)
    wrap(torch._C, "_cuda_emptyCache", _empty_cache)
    wrap(torch._C, "_cuda_synchronize", functools.partial(_open_context, "synchronize"))
    wrap(torch.cuda, "mem_get_info", functools.partial(_open_context, "mem_get_info"))


def join_job(world_size: int) -> None:
    _neighbours.world_size = world_size
    _neighbours.settle()


def _sees_one_gpu() -> bool:
    """A launcher's own value has been removed, so this one is the script's or its wrapper's."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible is not None and "," not in visible


def _may_have_neighbours() -> bool:
    """Lightning tells the number of ranks only when the script makes its Trainer."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    return is_main_thread and (job.ranks_on_node() > 1 or lightning.is_imported())


def _calling_frame() -> FrameType:
    """The innermost frame that is neither PyTorch's nor the hook's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_INNER_FOLDERS):
        frame = frame.f_back
    return frame


def _calls_of(frame: FrameType, name: str) -> list[ast.Call]:
    return [call for call in source.calls_at(Place.of(frame)) if source.name_of(call) == name]


def _set_device(set_device: Callable[..., None], *args: Any) -> None:
    set_device(*args)
    if _neighbours.has_set_device or not _may_have_neighbours():
        return
    frame = _calling_frame()
    devices = filter(None, (source.argument(call, 0, "device") for call in _calls_of(frame, "set_device")))
    if not any(source.is_written_out(device, Place.of(frame)) for device in devices):
        _neighbours.has_set_device = _neighbours.picks_gpu = True
        _neighbours.settle()


def _empty_cache(empty_cache: Callable[[], None]) -> None:
    empty_cache()
    _neighbours.empty_cache(Place.of(_calling_frame()))


def _open_context(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """These need a context, and allocate nothing."""
    if steps.taken() == 0 and _may_have_neighbours():
        frame = _calling_frame()
        _judge([source.argument(call, 0, "device") for call in _calls_of(frame, name)], frame)
    return function(*args, **kwargs)


def _on_op(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    """Looks at each tensor that is created on the GPU or copied to it, until the first step has ended."""
    if "device" not in op.argument_names or type(result) is not torch.Tensor or not result.is_cuda:
        return
    is_from_gpu = bool(args) and isinstance(args[0], torch.Tensor) and args[0].is_cuda
    if is_from_gpu or result.layout is not torch.strided or _neighbours.is_loading or steps.taken():
        return
    if _may_have_neighbours():
        frame = _calling_frame()
        # A library names no fixed GPU, and reading its source would take time.
        if not _neighbours.has_set_device or sites.user_file_name(frame.f_code.co_filename):
            _judge(_devices_named_at(Place.of(frame)), frame, result.untyped_storage())


def _devices_named_at(place: Place) -> list[ast.expr | None]:
    """None stands for `.cuda()` with no argument."""
    devices = []
    for call in source.calls_at(place):
        name = source.name_of(call)
        device = source.argument(call, 0 if name in ("cuda", "to") else None, "device")
        if device is not None or name == "cuda":
            devices.append(device)
    return devices


def _judge(devices: list[ast.expr | None], frame: FrameType, storage: Any = None) -> None:
    """A line may name several devices. It counts only if none of them may be the rank's own GPU."""
    place = Place.of(frame)
    if not _neighbours.picks_gpu and any(it and source.may_depend_on_rank(it, place) for it in devices):
        _neighbours.picks_gpu = True
        _neighbours.settle()
    causes = [_cause_of(it, frame, place) for it in devices if not (it and _is_no_gpu(source.value_of(it, frame)))]
    if causes and all(causes):
        _neighbours.add(str(causes[0]), place, storage)


def _cause_of(device: ast.expr | None, frame: FrameType, place: Place) -> str | None:
    is_asked_for = isinstance(device, ast.Call) and source.name_of(device) == "current_device"
    if device is None or is_asked_for or _is_current_gpu(source.value_of(device, frame)):
        return _cause_of_current_gpu()
    is_numbered = isinstance(source.value_of(device, frame), (int, str, torch.device))
    return _FIXED_DEVICE if is_numbered and source.is_written_out(device, place) else None


def _cause_of_current_gpu() -> str | None:
    return None if _neighbours.has_set_device else _NONE_CHOSEN_YET


def _is_current_gpu(device: Any) -> bool:
    return isinstance(device, (str, torch.device)) and str(device) == "cuda"


def _is_no_gpu(value: Any) -> bool:
    return isinstance(value, torch.dtype) or (isinstance(value, (str, torch.device)) and "cuda" not in str(value))


def _watch_load(get_restore_location: Callable[[Any], Any], map_location: Any) -> Any:
    """`torch.load` calls the result for each storage, with the device on which that was saved."""
    restore = get_restore_location(map_location)
    if not _may_have_neighbours():
        return restore
    place, path = Place.of(_calling_frame()), _path_being_loaded()

    def restore_and_count(storage: Any, location: str) -> Any:
        _neighbours.is_loading = True
        try:
            restored = restore(storage, location)
        finally:
            _neighbours.is_loading = False
        if path is not None and restored.device.type == "cuda":
            cause = _cause_of_load(map_location, location, path, place)
            if cause is not None:
                _neighbours.add(cause, place, getattr(restored, "_untyped_storage", restored))
        return restored

    return restore_and_count


def _path_being_loaded() -> str | None:
    """None for a buffer in memory, which may hold this rank's own tensors."""
    frame, file = sys._getframe(), None
    while frame.f_back and frame.f_code.co_filename.startswith(_INNER_FOLDERS):
        # The outermost of these has the script's own argument, which the hook may replace to map the file.
        file = frame.f_locals.get("f", file) if frame.f_code.co_name in ("load", "_load") else file
        frame = frame.f_back
    path = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    return os.fspath(path) if isinstance(path, (str, os.PathLike)) else None


def _cause_of_load(map_location: Any, location: str, path: str, place: Place) -> str | None:
    calls = [call for call in source.calls_at(place) if source.name_of(call) == "load"]
    devices = [it for it in (source.argument(call, 1, "map_location") for call in calls) if it is not None]
    target = map_location.get(location) if isinstance(map_location, dict) else map_location
    if _is_current_gpu(target):
        return _cause_of_current_gpu()
    if target is not None:
        return _FIXED_DEVICE if devices and all(source.is_written_out(it, place) for it in devices) else None
    # A file that each rank has saved for itself goes back to that rank's GPU. Rank 0's has a zero in its path.
    files = [call.args[0] for call in calls if call.args]
    is_named_by_rank = "rank" in os.path.basename(path) or any(source.may_depend_on_rank(it, place) for it in files)
    is_mapped_by_rank = any(source.may_depend_on_rank(it, place) for it in devices)
    return None if is_mapped_by_rank or ("0" in path and is_named_by_rank) else _SAVED_DEVICE
