"""What a rehearsal needs to know of the libraries that run a training loop, or that load its data in their own way."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from typing import TYPE_CHECKING, Any, Callable

from ..patching import on_import
from ..torch import sites
from . import deepspeed, loops
from .budget import Pace
from .course import Shortcuts
from .epochs import RepeatedBatch

if TYPE_CHECKING:
    from .observer import Rehearsal

_AUGMENTERS = {
    "batchgenerators.dataloading.single_threaded_augmenter": "SingleThreadedAugmenter",
    "batchgenerators.dataloading.multi_threaded_augmenter": "MultiThreadedAugmenter",
    "batchgenerators.dataloading.nondet_multi_threaded_augmenter": "NonDetMultiThreadedAugmenter",
}


def install(wrap_when_rehearsing: Callable[[Any, str, Callable[..., Any]], None]) -> None:
    def watch(module_name: str, owner: str, method: str, wrapper: Callable[..., Any]) -> None:
        on_import(module_name, lambda module: wrap_when_rehearsing(getattr(module, owner, None), method, wrapper))

    watch("transformers.trainer_callback", "CallbackHandler", "on_step_begin", _begin_trainer_step)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        module_name = f"{package}.loops.training_epoch_loop"
        watch(module_name, "_TrainingEpochLoop", "_should_check_val_fx", _ask_lightning_for_validation)
        watch(f"{package}.strategies.strategy", "_ForwardRedirection", "__call__", _call_through_wrapper)
    watch("deepspeed.runtime.engine", "DeepSpeedEngine", "backward", deepspeed.backward)
    watch("deepspeed.runtime.engine", "DeepSpeedEngine", "_take_model_step", deepspeed.update)
    for module_name, owner in _AUGMENTERS.items():
        watch(module_name, owner, "__next__", _next_of_augmenter)


def _begin_trainer_step(
    rehearsal: Rehearsal, begin: Callable[..., Any], handler: Any, arguments: Any, state: Any, *rest: Any, **named: Any
) -> Any:
    """Hugging Face's Trainer declares its schedule. Its step counter is kept level with the rehearsal's."""
    course = rehearsal.course
    if course.total_steps is None:
        course.step, course.total_steps = state.global_step, state.max_steps
        for strategy, every in (
            (arguments.save_strategy, state.save_steps),
            (arguments.eval_strategy, state.eval_steps),
        ):
            if strategy == "steps" and every:
                rehearsal.schedule.declare((state.global_step // every + 1) * every)
        with loops.names_in(sys._getframe(3)) as names:
            trainer = names.get("self")
        classes = (kind for watcher in (trainer, *handler.callbacks) for kind in type(watcher).__mro__)
        # Unless some code of the user's sees the steps, nothing can happen between those that are declared.
        rehearsal.is_all_declared = not any(map(_is_users, classes))
    if rehearsal.is_all_declared and course.is_skipping:
        course.budget.hurry(Pace.BY_EPOCHS)
    state.global_step = max(state.global_step, course.step)
    return begin(handler, arguments, state, *rest, **named)


def _is_users(kind: type) -> bool:
    try:
        return sites.user_file_name(inspect.getfile(kind)) is not None
    except (OSError, TypeError):  # It is a built-in class.
        return False


def _ask_lightning_for_validation(rehearsal: Rehearsal, ask: Callable[..., bool], loop: Any, *args: Any) -> bool:
    """Lightning validates after a number of batches, which an epoch that is cut short does not reach."""
    course, trainer, epoch = rehearsal.course, loop.trainer, rehearsal.loaders.training()
    if not rehearsal.schedule.on_closing:
        rehearsal.schedule.on_closing.append(functools.partial(setattr, trainer, "should_stop", True))
        total_steps = trainer.estimated_stepping_batches  # It is infinite or negative for a run with no end.
        course.total_steps = int(total_steps) if 0 < total_steps < float("inf") else None
    if epoch is not None and epoch.delivered == epoch.last_batch:
        return bool(loop._should_check_val_epoch())
    return ask(loop, *args)


def _call_through_wrapper(
    rehearsal: Rehearsal,
    call: Callable[..., Any],
    owner: Any,
    wrapper: Any,
    module: Any,
    step: str,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Under DDP and FSDP, Lightning makes a step the module's `forward` for one call, which a skipped call never ends.

    A validation step must run, since callbacks need what it logs.
    """
    forward, rehearsal.calls.may_skip = module.forward, step == "training_step"
    try:
        return call(owner, wrapper, module, step, *args, **kwargs)
    finally:
        module.forward, rehearsal.calls.may_skip = forward, True


_batches_of_augmenters: weakref.WeakKeyDictionary[Any, RepeatedBatch | None] = weakref.WeakKeyDictionary()


def _next_of_augmenter(rehearsal: Rehearsal, next_batch: Callable[[Any], Any], augmenter: Any) -> Any:
    """nnU-Net's batches come from these, and each takes far longer to make than a skipped step."""
    course = rehearsal.course
    source = getattr(augmenter, "generator", None) or getattr(augmenter, "data_loader", None)
    if not course.has_begun or course.shortcuts < Shortcuts.ALL or not getattr(source, "infinite", False):
        return next_batch(augmenter)
    repeated = _batches_of_augmenters.get(augmenter)
    if repeated is not None:
        return repeated.again()
    batch = next_batch(augmenter)
    _batches_of_augmenters[augmenter] = RepeatedBatch.of(batch)
    return batch
