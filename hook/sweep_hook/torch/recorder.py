"""Runs PyTorch's profiler, which sees each op and each allocation of this thread and of autograd's.

The recorder holds no tensor. Each mark is recorded as an op that does nothing, so its place among the others is exact.

The profiler takes several KiB for each op, so it is restarted often, and each chunk of the timeline is handed on and
dropped. It cannot be restarted inside an op or a backward pass. A backward pass that is too long for one chunk is
recorded without its ops: that keeps every allocation and its node, in a third of the memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import sys
import threading
from types import FrameType
from typing import Any, Callable

from .. import link
from ..patching import wrap
from . import autograd_graph
from .line_tracer import LineTracer
from .profiler_events import MARK_PREFIX, is_outside_ops, to_timeline
from .timeline import Entry, LineMark, Mark

# A chunk ends after so many marks, loop iterations and autograd nodes together. It then takes about 25 MiB.
_CHUNK_LENGTH = 1000
# What a node of a backward pass takes until its chunk has been read, as measured for a GRU cell with PyTorch 2.13.
_NODE_BYTES_WITH_OPS = 24 << 10
_NODE_BYTES_WITHOUT_OPS = 8 << 10
_MAX_BYTES_WITH_OPS = 512 << 20

# Python code that is called from these parts of PyTorch runs inside an op.
_OP_CALLERS = (
    "autograd/function.py",
    "_ops.py",
    "library.py",
    "_library/",
    "_dynamo/",
    "_functorch/",
    "_higher_order_ops/",
    "_inductor/",
)


class Recorder:
    def __init__(self, torch: Any, record_shapes: bool, consume: Callable[[list[Entry]], None]) -> None:
        """`consume` is called with each chunk of the timeline, while the profiler is off. It must make no tensor."""
        if not hasattr(torch._C._profiler, "_RecordFunctionFast"):
            link.give_up(f"sweep needs PyTorch 2.2 or later to follow allocations, not {torch.__version__}")
        self.torch = torch
        self.autograd = torch._C._autograd
        self.profiler = torch._C._profiler
        self.settings = torch.autograd.profiler.profile(
            profile_memory=True, record_shapes=record_shapes, use_kineto=True
        )
        self.consume = consume
        self.thread = threading.get_ident()
        self.torch_folder = os.path.join(os.path.dirname(torch.__file__), "")
        self.chunk_length = _CHUNK_LENGTH
        self.is_running = False
        self.records_ops = True
        self.has_left_out_ops = False
        self.marks: list[Mark] = []
        self.loop_iterations = 0  # In this chunk.
        self.first_node_number = 0  # The sequence number of this chunk's first autograd node.

        wrap(torch.autograd.profiler, "_prepare_profiler", self._give_up_on_second_profiler)
        wrap(torch.utils.data._utils.worker, "_worker_loop", self._run_loader_worker)
        autograd_graph.wrap_backward_passes(torch, self._run_backward_pass)
        self.lines = LineTracer()
        self.lines.on_loop = self._on_loop
        if not link.ON_GPU:  # On a GPU the allocator records the lines.
            self.lines.site_listeners.append(lambda site: self.mark(LineMark(site)))
            _count_every_thread()
        self._start(records_ops=True)
        self.lines.start()

    def records_this_thread(self) -> bool:
        """Autograd's threads count too, while they run a backward pass for the recorded thread."""
        return self.is_running and self.autograd._profiler_enabled()

    def mark(self, mark: Mark) -> None:
        if self.records_this_thread() and self.records_ops:
            with self.profiler._RecordFunctionFast(f"{MARK_PREFIX}{len(self.marks)}"):
                self.marks.append(mark)

    def set_chunk_length(self, length: int) -> None:
        """It is kept between the usual length and the longest that a backward pass with its ops may be."""
        self.chunk_length = min(max(length, _CHUNK_LENGTH), _MAX_BYTES_WITH_OPS // _NODE_BYTES_WITH_OPS)

    def end_chunk_if_long(self) -> None:
        new_nodes = self.autograd._get_sequence_nr() - self.first_node_number
        is_long = len(self.marks) + self.loop_iterations + new_nodes > self.chunk_length
        # Ops are still left out here if a long backward pass has raised an error.
        if (is_long or not self.records_ops) and self._can_restart():
            self.end_chunk()

    def end_chunk(self, next_records_ops: bool = True) -> None:
        # A collection could free tensors while the profiler is off.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            self._stop_and_consume(must_be_outside_ops=True)
            self._start(next_records_ops)
        finally:
            if was_collecting:
                gc.enable()

    def close(self) -> None:
        """Hands on the last chunk."""
        self.lines.stop()
        self._stop_and_consume(must_be_outside_ops=False)

    def _start(self, records_ops: bool) -> None:
        config, activities = self.settings.config(), {self.profiler.ProfilerActivity.CPU}
        # The script's own ranges are left out: one that is open across a restart would write into freed records.
        scopes = {self.profiler.RecordScope.BACKWARD_FUNCTION}
        if records_ops:
            scopes.add(self.profiler.RecordScope.FUNCTION)
        self.autograd._prepare_profiler(config, activities)
        self.autograd._enable_profiler(config, activities, scopes)
        self.is_running = True
        self.records_ops = records_ops
        self.loop_iterations = 0
        self.first_node_number = self.autograd._get_sequence_nr()
        self.mark(LineMark(self.lines.site))

    def _stop_and_consume(self, must_be_outside_ops: bool) -> None:
        self.mark(LineMark(self.lines.site))  # Its place shows whether an op is running.
        self.is_running = False
        marks, self.marks = self.marks, []
        try:
            result = self.autograd._disable_profiler()
            if must_be_outside_ops and self.records_ops and not is_outside_ops(result, len(marks) - 1):
                link.give_up("the script loops or steps inside one of PyTorch's ops, where sweep cannot follow it")
            timeline = to_timeline(result, marks)
            del result
            self.consume(timeline)
        except Exception as problem:  # These parts of PyTorch are not public, and the script must not catch this.
            link.give_up(f"the records of PyTorch {self.torch.__version__} could not be read: {problem!r}")

    def _can_restart(self) -> bool:
        """An op that ends after a restart would write into the records that were freed."""
        is_in_backward_pass = self.torch._C._current_graph_task_id() != -1
        if threading.get_ident() != self.thread or not self.records_this_thread() or is_in_backward_pass:
            return False
        return not _is_called_by_an_op(self.torch_folder)

    def _on_loop(self) -> None:
        self.loop_iterations += 1
        self.end_chunk_if_long()

    def _run_backward_pass(self, roots: list[Any], run: Callable[[], Any]) -> Any:
        if not self._can_restart():
            return run()
        node_count = sum(1 for _ in autograd_graph.nodes(roots))
        if node_count <= _CHUNK_LENGTH:
            self.end_chunk_if_long()
            return run()
        records_ops = _has_room_for_ops(node_count)
        self.has_left_out_ops |= not records_ops
        self.end_chunk(next_records_ops=records_ops)
        result = run()
        if self.is_running:
            self.end_chunk()
        return result

    def _give_up_on_second_profiler(self, prepare: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.is_running:
            link.give_up("the script starts PyTorch's profiler, which sweep is using; turn it off in the script")
        prepare(*args, **kwargs)

    def _run_loader_worker(self, work: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A forked worker inherits the running profiler, whose records nobody would ever read there."""
        self.is_running = False
        self.lines.stop()
        self.autograd._enable_record_function(False)
        work(*args, **kwargs)


def _is_called_by_an_op(torch_folder: str) -> bool:
    op_callers = tuple(torch_folder + path for path in _OP_CALLERS)
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code, caller = frame.f_code, frame.f_back
        # The hook's own wrappers turn the compiler off through `_compile.py`, which starts no op.
        turns_compiler_off = caller is not None and caller.f_code.co_filename == torch_folder + "_compile.py"
        if code.co_name == "__torch_dispatch__" or (code.co_filename.startswith(op_callers) and not turns_compiler_off):
            return True
        frame = caller
    return False


def _has_room_for_ops(node_count: int) -> bool:
    """Ends the trial if the records of this backward pass would pass the cap even without its ops."""
    budget_bytes = _MAX_BYTES_WITH_OPS
    if link.HOST_CAP_BYTES is not None:
        room_bytes = link.HOST_CAP_BYTES - _resident_bytes_with_files()
        least_bytes = node_count * _NODE_BYTES_WITHOUT_OPS
        if least_bytes > room_bytes:
            link.give_up(
                f"recording a backward pass of {node_count} nodes takes about {least_bytes >> 20} MiB, and only "
                f"{max(room_bytes, 0) >> 20} MiB are left under the cap; raise --memory or leave it out"
            )
        budget_bytes = min(budget_bytes, room_bytes // 2)  # The other half is left for the pass itself.
    return node_count * _NODE_BYTES_WITH_OPS <= budget_bytes


def _resident_bytes_with_files() -> int:
    """This is what the cap counts."""
    with open("/proc/self/statm", "rb") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _count_every_thread() -> None:
    """Without this flag of PyTorch's, the CPU's allocator counts only what the profiled thread takes and frees."""
    for name in ("FLAGS_caffe2_report_cpu_memory_usage", "_ZN3fLB36FLAGS_caffe2_report_cpu_memory_usageE"):
        with contextlib.suppress(OSError, ValueError):  # The second is its name in a build with gflags.
            ctypes.c_bool.in_dll(ctypes.CDLL("libc10.so"), name).value = True
