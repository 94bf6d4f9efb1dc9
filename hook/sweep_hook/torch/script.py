"""Follows a PyTorch script through its optimizers, its gradient scaler and its data loaders."""

from __future__ import annotations

import collections
import importlib
from typing import TYPE_CHECKING, Any, Callable

from .. import errors, host_memory, link
from ..observer import Event, StepObserver
from ..patching import wrap
from ..steps import StepCounter
from . import checkpointing
from .accumulation import Accumulation
from .cuda_history import TraceObserver
from .makeup import Makeup
from .memory import CudaAllocator
from .training_signs import TrainingSigns

if TYPE_CHECKING:
    from ..timing.recorder import Recorder

# After this many skipped steps in a row, a gradient scaler has halved its scale to below 2**-32.
_MAX_SKIPPED_STEPS = 50


def attach(torch: Any) -> None:
    if hasattr(torch, "optim"):  # Otherwise it is the user's own module of that name.
        _TorchScript(torch)


class _TorchScript:
    def __init__(self, torch: Any) -> None:
        self.allocator = CudaAllocator(torch)
        self.steps = StepCounter("pytorch", str(torch.__version__), self.allocator.read_memory)
        self.step_depths: collections.Counter[int] = collections.Counter()  # Running `step` calls, by optimizer id.
        self.skipped_steps = 0  # Calls of `GradScaler.step` since the last update.
        self.has_run_backward = False
        self.updated_since_backward: set[int] = set()  # The ids of optimizers.
        self.signs = TrainingSigns(torch, self.allocator.allocated_bytes if link.ON_GPU else host_memory.heap_bytes)
        self.accumulation = Accumulation(torch)
        self.steps.more_fields = [self.signs.end_step, lambda: {"accumulation": self.accumulation.own_steps}]
        self.makeup = Makeup(torch)
        self.recorder = None
        if link.EMULATION is not None and link.INSPECTION is None:
            from ..timing.recorder import Recorder

            self.recorder = Recorder(self.steps)
            self.steps.more_fields += [self.recorder.end_step, self.describe_makeup]
        # A script may compile its training step, and the compiler must not trace into the hook.
        self.uncompiled = getattr(torch, "_disable_dynamo", lambda function: function)
        self.before_backward = self.uncompiled(lambda loss: self.prepare_backward(loss))
        self.after_backward = self.uncompiled(lambda: self.end_backward())

        errors.watch_error_type(getattr(torch.cuda, "OutOfMemoryError", None))
        errors.watch_error_type(getattr(torch, "AcceleratorError", None))
        self.watch_optimizers(torch)
        wrap(getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler, "step", self.scaler_step)
        wrap(torch.autograd, "backward", self.backward)
        if hasattr(torch.autograd, "_engine_run_backward"):  # From PyTorch 2.3 on.
            wrap(torch.autograd, "_engine_run_backward", self.run_autograd)
        else:
            wrap(torch.autograd, "backward", self.run_autograd)
            wrap(torch.autograd, "grad", self.run_autograd)
        self.observer: StepObserver = _create_observer(torch, self.steps, self.accumulation, self.recorder)
        self.steps.on_step = self.observer.on_step
        self.make_changes()
        link.on_new_trial.append(self.make_changes)

    def make_changes(self) -> None:
        if link.CHANGES is not None and self.recorder is not None and not link.IN_TEMPLATE:
            from .. import changes

            changes.make(link.CHANGES, self.recorder)

    def describe_makeup(self) -> dict[str, Any]:
        return {"makeup": self.makeup.describe()} if link.CHANGES is not None and self.steps.count == link.STEPS else {}

    def watch_optimizers(self, torch: Any) -> None:
        module = importlib.import_module("torch.optim.optimizer")
        if not hasattr(module, "register_optimizer_step_post_hook"):
            link.give_up(f"sweep needs PyTorch 2.0 or later to count steps, not {torch.__version__}")
        module.register_optimizer_step_pre_hook(self.uncompiled(lambda optimizer, *_: self.before_update(optimizer)))
        module.register_optimizer_step_post_hook(self.uncompiled(lambda optimizer, *_: self.after_update(optimizer)))
        wrap(module.Optimizer, "__init__", self.create_optimizer)

    def create_optimizer(self, initialize: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(optimizer, *args, **kwargs)
        self.steps.add_optimizer(optimizer)
        self.updated_since_backward.discard(id(optimizer))  # An earlier optimizer may have had this id.
        self.observer.on_event(Event.OPTIMIZER_CREATED)

    def before_update(self, optimizer: Any) -> None:
        self.step_depths[id(optimizer)] += 1
        self.accumulation.before_update(optimizer)
        self.observer.on_event(Event.UPDATE_START, optimizer)

    def after_update(self, optimizer: Any) -> None:
        self.step_depths[id(optimizer)] -= 1
        if self.step_depths[id(optimizer)] > 0:  # A subclass that calls super().step() runs the hooks twice.
            return
        self.skipped_steps = 0
        self.observer.on_event(Event.UPDATE_END, optimizer)
        # DeepSpeed calls `step` once for each part of the parameters, and before training to create the state.
        follows_backward = self.has_run_backward and id(optimizer) not in self.updated_since_backward
        self.updated_since_backward.add(id(optimizer))
        if self.steps.count < link.STEPS:
            self.signs.after_update(optimizer, follows_backward)
            if link.CHANGES is not None:
                self.makeup.after_update(optimizer)
        if follows_backward and not self.observer.is_skipping():
            self.accumulation.after_update(optimizer)
        if follows_backward:
            self.steps.count_update(id(optimizer))

    def scaler_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A gradient scaler skips the optimizer's update when a gradient is not finite."""
        self.skipped_steps += 1  # If the update does run, `after_update` sets this back to 0.
        result = step(*args, **kwargs)
        if self.skipped_steps:
            self.steps.restart_step()
        if self.skipped_steps >= _MAX_SKIPPED_STEPS:
            link.end_trial("never_finite", skipped=self.skipped_steps)
        return result

    def backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        self.before_backward(tensors)
        try:
            backward(tensors, *args, **kwargs)
        finally:
            self.after_backward()

    def prepare_backward(self, loss: Any) -> None:
        if self.steps.count < link.STEPS:
            self.signs.before_backward(loss)
            if link.CHANGES is not None and self.steps.count == link.STEPS - 1:
                self.makeup.before_backward()
        if self.steps.count == self.steps.backward_passes == 0:
            checkpointing.report_if_idle()
        self.accumulation.before_backward()
        self.steps.backward_passes += 1
        self.observer.on_event(Event.BACKWARD_START)

    def end_backward(self) -> None:
        if self.recorder is not None:
            self.recorder.end_backward()
        self.observer.on_event(Event.BACKWARD_END)

    def run_autograd(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Both `backward()` and `torch.autograd.grad` end here."""
        self.updated_since_backward.clear()
        self.has_run_backward = True
        return run(*args, **kwargs)


def _create_observer(
    torch: Any, steps: StepCounter, accumulation: Accumulation, recorder: Recorder | None
) -> StepObserver:
    """An observer's module is imported only when it is needed, since every Python process of a trial loads the hook."""
    profile = None
    if link.INSPECTION == "profile":
        from .profile import ProfileObserver

        profile = ProfileObserver(torch)
    if link.INSPECTION == "leak":
        from .leak import LeakObserver

        return LeakObserver(torch)
    if link.EMULATION is not None and (link.REHEARSAL is not None or link.SKIPS_EVALUATIONS or link.IN_TEMPLATE):
        from ..rehearsal import RehearsalObserver

        return RehearsalObserver(steps, accumulation.release, profile, recorder)
    return profile or (TraceObserver(torch) if link.ON_GPU else StepObserver())
