"""Stands between a script and its data loaders: brings the largest batches, repeats one, and ends an epoch early."""

from __future__ import annotations

import math
import weakref
from typing import Any, Callable, Hashable, Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..emulation import values
from ..torch.loaders import length_of, name_of
from . import growth, largest_batches, loops
from .course import Course, Shortcuts
from .largest_batches import Samples, elements, shapes_of
from .skeleton import take_apart
from .stand_ins import is_plain

# A pass without training steps, such as a validation, gets this many batches unless memory grows in it.
_BATCHES_WITHOUT_STEPS = 5
# If memory does grow, its first pass gets up to this many, and the rest is projected.
_BATCHES_WHILE_GROWING = 200
# A run is taken to have this many epochs if its loops do not tell.
_USUAL_EPOCHS = 100
# A stream is read ahead for its largest batch by this many batches or elements, or by the first few if all are alike.
_MAX_STREAM_BATCHES = 500
_MAX_STREAM_ELEMENTS = 1 << 28
_FIRST_STREAM_BATCHES = 4


class RepeatedBatch:
    """Gives one batch again and again, in new containers, since a script may change those."""

    def __init__(self, skeleton: Any, tensors: list[Any]) -> None:
        self._skeleton = skeleton
        with _disable_current_modes():
            self._originals = [tensor.detach().clone() for tensor in tensors]
        self._copies: list[tuple[Any, int] | None] = [None] * len(tensors)

    @classmethod
    def of(cls, batch: Any) -> RepeatedBatch | None:
        parts = take_apart(batch)
        # A batch that is on the GPU would stay there for good.
        return cls(*parts) if parts and all(tensor.is_cpu and is_plain(tensor) for tensor in parts[1]) else None

    def again(self) -> Any:
        with _disable_current_modes(), torch.inference_mode(False):
            return self._skeleton.build([self._unchanged(index).detach() for index in range(len(self._copies))])

    def _unchanged(self, index: int) -> Any:
        copy = self._copies[index]
        if copy is None or copy[0]._version != copy[1]:
            tensor = self._originals[index].clone()
            values.mark_as_unchanging(tensor)
            copy = self._copies[index] = tensor, tensor._version
        return copy[0]


class _Data:
    """What is known of the loaders over one data set. A script may make a new one for each epoch."""

    def __init__(self) -> None:
        self.batch: RepeatedBatch | None = None
        self.largest: list[Any] | None = None  # The largest batches that are still to come, once they are found.
        self.is_trained_on = False
        self.has_had_a_pass = False


class Loaders:
    def __init__(self, course: Course) -> None:
        self.course = course
        self.data: dict[Hashable, _Data] = {}
        self.batches_per_step = 1
        self.steps_without_pass = math.inf
        self.is_after_epoch = False  # Whether a pass has ended since the last batch or step.
        self.read_last: Callable[[], Pass | None] = lambda: None
        self.training: Callable[[], Pass | None] = lambda: None  # The pass from which the steps take their batches.

    def is_reading_other_data(self) -> bool:
        last = self.read_last()
        return last is not None and last is not self.training() and not last.is_taken_for_epoch()

    def before_end_of_step(self) -> None:
        training, last = self.training(), self.read_last()
        if training is not None and training.delivered > training.delivered_before_step:
            self.batches_per_step = max(self.batches_per_step * training.is_over, training.batches_of_step())
        elif last is not None and last.delivered > last.delivered_before_step:
            training, self.training = last, weakref.ref(last)
            self.course.begin_epoch()
        if training is not None:
            training.delivered_before_step = training.delivered
            if training.data is not None:
                training.data.is_trained_on = True
        self.is_after_epoch = False
        self.steps_without_pass = self.steps_without_pass + 1 if training is None else 0


class Pass:
    """One pass over a loader. It takes the place of the loader's own iterator."""

    def __init__(self, loaders: Loaders, loader: Any, start: Callable[[], Iterator[Any]]) -> None:
        self._loaders, self._course, self._loader, self._start = loaders, loaders.course, loader, start
        self._is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self._length = length_of(loader)
        self.data = self._find_data() if self._course.has_begun else None
        # A pass that only repeats a batch needs no workers, which take long to start.
        self._iterator = None if self.data and self.data.batch else start()
        self.delivered = self.delivered_before_step = 0
        self.is_over = False
        self.last_batch: int | None = None  # The number of the batch after which it ends early.
        self._first_step, self._steps_before = self._course.step, self._course.budget.steps
        self._held: list[tuple[int, int]] = []  # A batch's number, and the memory that was held before it.
        self._calls_before_batch = self._course.calls_between_steps
        self._is_evaluated = False  # Whether one of its batches went to a model outside a training step.

    def __iter__(self) -> Pass:
        return self

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)

    def __next__(self) -> Any:
        calls = self._course.calls_between_steps
        self._is_evaluated |= self._loaders.read_last() is self and calls > self._calls_before_batch
        self._loaders.read_last, self._calls_before_batch = weakref.ref(self), calls
        try:
            batch = self._next_batch() if self._course.has_begun else self._next_real_batch()
        except StopIteration:
            if self.delivered == self.last_batch and not self.is_over:
                self._count_batch(None if self._length is None else self._length - self.delivered)
            self._iterator, self.is_over, self._loaders.is_after_epoch = iter(()), True, True
            if self.data is not None:
                self.data.has_had_a_pass = True
            raise
        self._count_batch(0)
        self.delivered += 1
        self._loaders.is_after_epoch = False
        return batch

    def is_taken_for_epoch(self) -> bool:
        """A pass over the training data is taken for an epoch, until it shows that it only evaluates the model."""
        return self.data is not None and self.data.is_trained_on and not self._is_evaluated

    def batches_of_step(self) -> int:
        return self.delivered - self.delivered_before_step

    def last_step(self) -> int | None:
        """The step with which the real run would end this pass."""
        return self._length and self._first_step + math.ceil(self._length / self._loaders.batches_per_step)

    def end_after(self, steps: int) -> None:
        steps += self._course.budget.steps - self._steps_before
        self.last_batch = max(self.delivered, steps * self._loaders.batches_per_step)  # A script may read ahead.
        if self._length is None:
            self._course.coverage["has_cut_stream"] = True

    def _count_batch(self, more: int | None) -> None:
        if self._loaders.is_reading_other_data():
            self._course.later_work.next_batch(name_of(self._loader.dataset), more)
        else:
            self._course.later_work.end_work_between_steps()

    def _next_real_batch(self) -> Any:
        if self._iterator is None:
            self._iterator = self._start()
        return next(self._iterator)

    def _find_data(self) -> _Data:
        loader = self._loader
        identity = None if self._is_stream else Samples(loader).first_shapes()
        key = type(loader.dataset), self._length, type(loader.collate_fn), identity or id(loader.dataset)
        return self._loaders.data.setdefault(key, _Data())

    def _next_batch(self) -> Any:
        data = self.data = self.data or self._find_data()
        is_training = self.is_taken_for_epoch() or self._course.budget.steps > self._steps_before
        if self._course.shortcuts < (Shortcuts.TRAINING_BATCHES if is_training else Shortcuts.ALL):
            batch = self._next_real_batch()
            return data.largest.pop() if is_training and self._is_largest_due(data, True) and data.largest else batch
        if not is_training:
            self._follow_pass_without_steps(data)
        if self.is_over or self.delivered == self.last_batch or (data.batch and self.delivered == self._length):
            raise StopIteration
        if data.batch is None:
            batch = self._next_real_batch()
            if self._length in (None, 1) or self.delivered + 1 != self._length:  # The last batch may be short.
                data.batch = RepeatedBatch.of(batch)
            return batch
        return data.largest.pop() if self._is_largest_due(data, is_training) and data.largest else data.batch.again()

    def _is_largest_due(self, data: _Data, is_training: bool) -> bool:
        """A step's last batch meets the most memory, since the gradients of the others are alive then."""
        if data.largest is None:
            data.largest = self._find_largest(is_training)
        if not (data.largest and is_training):
            return bool(data.largest)
        self._course.run_steps(0, 1)
        if (self.delivered + 1) % self._loaders.batches_per_step and self.delivered + 1 != self._length:
            return False
        self._course.expect_batch(*largest_batches.describe(data.largest[-1]))
        return True

    def _find_largest(self, is_training: bool) -> list[Any]:
        count = (self._length or 1) * (loops.most_rounds_around_loop() or _USUAL_EPOCHS)
        if self._course.total_steps is not None:
            count = self._course.total_steps * self._loaders.batches_per_step
        try:
            batches, read = self._read_stream() if self._is_stream else Samples(self._loader).largest_batches(count)
        except Exception as error:  # It is the script's own code, which may work only in a worker.
            self._course.coverage["error_in_samples"] = f"{type(error).__name__}: {error}".splitlines()[0]
            return []
        if read and is_training:
            total = None if self._is_stream else length_of(self._loader.dataset)
            self._course.coverage["samples"] = {"read": read, "total": total, "are_alike": not batches}
        return batches

    def _read_stream(self) -> largest_batches.Findings:
        largest, count, read_elements = None, 0, 0
        seen: dict[Hashable, int] = {}
        with _disable_current_modes():
            for count, batch in enumerate(self._start() if self._iterator is None else self._iterator, 1):
                shapes = shapes_of(batch)
                largest = batch if elements(shapes) > max(seen.values(), default=-1) else largest
                seen[shapes] = elements(shapes)
                read_elements += seen[shapes]
                is_uniform = len(seen) == 1 and count >= _FIRST_STREAM_BATCHES
                if is_uniform or count >= _MAX_STREAM_BATCHES or read_elements > _MAX_STREAM_ELEMENTS:
                    break
            else:
                self._length = self.delivered + max(1, count)
        return largest_batches.Findings([largest] if len(seen) > 1 else [], count * (self._loader.batch_size or 1))

    def _follow_pass_without_steps(self, data: _Data) -> None:
        """Ends a pass such as a validation, and takes the memory that the rest of it would have kept."""
        course = self._course
        if not course.is_in_forward_pass:
            course.gradients.release()
        self._held.append((self.delivered, course.held_bytes()))
        growth_bytes = growth.slope(self._held[len(self._held) // 2 :]) * ((self._length or 0) - self.delivered - 1)
        is_growing = course.is_notable(growth_bytes)
        course.ballast.is_watching |= is_growing
        # Until its first update, an epoch of training looks the same.
        least = _BATCHES_WITHOUT_STEPS + self._loaders.batches_per_step
        goes_on = is_growing and not data.has_had_a_pass and not course.budget.is_half_used()
        if self.last_batch is None and self.delivered >= (_BATCHES_WHILE_GROWING if goes_on else least):
            course.project(growth_bytes)
            self.last_batch = self.delivered + 1
