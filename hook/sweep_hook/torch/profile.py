"""Records every allocation of a PyTorch script, and sends them when its steps are over or its memory runs out."""

from __future__ import annotations

import atexit
import itertools
import resource
import sys
import threading
from typing import Any

from .. import errors, link, ranks
from ..observer import Event, StepObserver
from . import cuda_history, owners, sites
from .devices import DeviceReplays
from .history import History
from .module_names import ModuleNames, is_compiler_graph
from .recorder import Recorder
from .replay import Replay
from .timeline import Entry, ModuleMark, ObjectKey, PhaseEvent, RolesMark

_EVENTS_IN_A_MESSAGE = 5000
_PASS_STARTS = (Event.FORWARD_START, Event.VALIDATION_START)


class _RunningModules(threading.local):
    def __init__(self) -> None:
        self.stack: list[ObjectKey] = []  # The outermost comes first.


class ProfileObserver(StepObserver):
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.names = ModuleNames()
        self.modules = _RunningModules()
        self.step = 1
        self.last_event: PhaseEvent | None = None
        self.has_optimizer = False
        self.backward_depth = 0  # A checkpoint may run a backward pass inside another.
        self.is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
        self.updating_optimizer: Any = None  # The one whose `step` is running.
        self.devices = DeviceReplays(torch)
        self.recorder = Recorder(torch, record_shapes=True, consume=self._consume)
        if link.HOST_CAP_BYTES is not None:
            self.recorder.lines.on_line = self._check_host_cap
        torch.nn.modules.module.register_module_forward_pre_hook(self._enter_module)
        torch.nn.modules.module.register_module_forward_hook(self._leave_module, always_call=True)
        errors.listeners.append(self._on_out_of_memory)
        atexit.register(self._on_exit)

    def on_event(self, event: Event, optimizer: Any = None) -> None:
        if event is Event.OPTIMIZER_CREATED:
            self.has_optimizer = True
            self._follow_libraries()
        elif event in (Event.UPDATE_START, Event.UPDATE_END):
            self.updating_optimizer = optimizer if event is Event.UPDATE_START else None
            self.recorder.mark(RolesMark(owners.roles_in_optimizer(optimizer)))
        elif event is Event.BACKWARD_START and self.updating_optimizer is not None:
            # L-BFGS calls its closure many times in one update, and replaces its state in between.
            self.recorder.mark(RolesMark(owners.roles_in_optimizer(self.updating_optimizer)))
        elif event is Event.BACKWARD_END:
            self.backward_depth -= 1
        is_inside_backward = self.backward_depth > 0
        if event is Event.BACKWARD_START:
            self.backward_depth += 1
        if not is_inside_backward:
            self._mark_phase_event(event)
        self._check_host_cap()

    def on_step(self, count: int) -> None:
        self.step = count + 1
        self.recorder.lines.reset_run_counts()
        last = self.last_event
        if count == link.STEPS and link.REHEARSAL is None:
            if last is not None:  # No further step follows, so the last update must not begin a forward phase.
                last.step, last.event = count, Event.UPDATE_START
            self.finish()
        elif last is not None and last.event is Event.UPDATE_END:
            last.step = self.step  # What follows the update belongs to the next step.
            if count == 1:  # If the script ends early, its model is gone before the last scan.
                self.recorder.mark(RolesMark(self.names.scan(self.torch)))

    def _consume(self, timeline: list[Entry]) -> None:
        self.devices.consume(timeline)
        if link.ON_GPU:
            # Each chunk takes a snapshot of all live blocks. At a fixed length, a long step would take quadratic time.
            self.recorder.set_chunk_length(len(self.devices.busiest().ledger.alive) // 2)

    def _mark_phase_event(self, event: Event) -> None:
        last = self.last_event
        if event in _PASS_STARTS and last is not None and (last.event, last.step) == (event, self.step):
            return  # A loop calls a module again, as an unrolled RNN does.
        site = sites.of_frame(sys._getframe(), with_library=True) if event is Event.BACKWARD_START else sites.NO_SITE
        positions = cuda_history.positions(self.torch.cuda) if link.ON_GPU else {}
        self.last_event = PhaseEvent(event, self.step, site, positions)
        self.recorder.mark(self.last_event)

    def _follow_libraries(self) -> None:
        """On the CPU this begins only with the optimizer, because following their imports would take minutes."""
        lines = self.recorder.lines
        if not link.ON_GPU and not lines.follows_libraries and self.recorder.records_this_thread():
            lines.start(follows_libraries=True)

    def _enter_module(self, module: Any, _: object) -> None:
        if self.is_compiling() or not self.recorder.is_running or is_compiler_graph(module):
            return
        is_outermost = not self.modules.stack and not self.backward_depth
        if is_outermost and self.has_optimizer:
            if self.torch.is_grad_enabled():
                self.on_event(Event.FORWARD_START)
            elif not module.training and any(parameter.requires_grad for parameter in module.parameters()):
                # A frozen module, such as a teacher, is part of the forward pass instead.
                self.on_event(Event.VALIDATION_START)
        self.modules.stack.append(owners.key_of(module))
        self.recorder.mark(ModuleMark(self.modules.stack[-1]))
        self.recorder.end_chunk_if_long()
        self._check_host_cap()

    def _leave_module(self, module: Any, *_: object) -> None:
        if self.is_compiling():
            return
        stack, key = self.modules.stack, owners.key_of(module)
        if key in stack:
            while stack.pop() != key:  # An inner module that was interrupted has not been taken off.
                pass
            self.recorder.mark(ModuleMark(stack[-1] if stack else None))
            self._check_host_cap()

    def _check_host_cap(self) -> None:
        """On the CPU the cap is on resident memory. sweep waits a while for this check before it ends the process."""
        if link.HOST_CAP_BYTES is None:
            return
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if peak_bytes > link.HOST_CAP_BYTES and self.recorder.records_this_thread():
            self.finish(over_cap_bytes=peak_bytes)

    def _on_out_of_memory(self, text: str) -> None:
        if self.recorder.records_this_thread():
            self.finish(error=text)

    def _on_exit(self) -> None:
        # Before Python 3.12, the CPU's out-of-memory error is not seen as it is raised.
        error = getattr(sys, "last_value", None)
        if error is not None and errors.is_out_of_memory(error):
            self._on_out_of_memory(errors.text_of(error))
        if not self.recorder.records_this_thread():
            return
        if self.has_optimizer:
            self.finish()
        else:  # This process does not train. It may be torchrun's own.
            self.recorder.close()

    def finish(self, error: str | None = None, over_cap_bytes: int | None = None) -> None:
        if not self.recorder.records_this_thread():
            link.give_up("the script trains in another thread than the one that imported PyTorch")
        if cuda_history.busiest_gpu(getattr(self.torch, "xpu", None)) is not None:
            link.give_up("a script that trains on an XPU cannot be profiled; `sweep leak` can read it")
        link.send("writing", over_cap_bytes=over_cap_bytes)
        try:
            is_over_cap = over_cap_bytes is not None
            self._send(self._final_replay(error, is_over_cap), is_over_cap)
        except Exception as problem:  # sweep waits for the history, and the script must not catch this.
            link.give_up(f"the script's tensors could not be described: {problem!r}")

    def _final_replay(self, error: str | None, is_over_cap: bool) -> Replay:
        roles = RolesMark(self.names.scan(self.torch))
        self.devices.error = error
        self.recorder.close()
        self.devices.add_final_roles(roles)
        replay = self.devices.busiest()
        if is_over_cap:
            replay.run_out_at_peak()
        return replay

    def _send(self, replay: Replay, ends_trial: bool) -> None:
        history = History(replay, self.names)
        events = history.events()
        while part := list(itertools.islice(events, _EVENTS_IN_A_MESSAGE)):
            link.send("history_part", events=part)
        send = link.end_trial if ends_trial else link.send
        send(
            "history",
            rank=ranks.global_rank(),
            allocator="cuda" if link.ON_GPU else "cpu",
            readings=history.readings(),
            omitted={"backward_ops": self.recorder.has_left_out_ops, "blocks": replay.ledger.dropped_blocks},
        )
