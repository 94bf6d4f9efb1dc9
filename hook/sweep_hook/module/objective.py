"""Turns the module's output into a loss, with synthetic targets of the output's shape."""

from __future__ import annotations

import warnings
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ..errors import is_out_of_memory
from . import criteria, outputs
from .criteria import Criterion
from .inputs import Batch
from .job import Job
from .refusal import Refusal, users_traceback
from .summary import Summary

MakeTarget = Callable[[Tensor], Tensor]


def _indices(logits: Tensor) -> Tensor:
    return torch.randint(max(2, logits.shape[1]), (logits.shape[0], *logits.shape[2:]), device=logits.device)


def _indices_with_channel(logits: Tensor) -> Tensor:
    return _indices(logits).unsqueeze(1)


def _zeros_and_ones(logits: Tensor) -> Tensor:
    return torch.empty(logits.shape, device=logits.device).bernoulli_(0.5)


class Objective:
    def __init__(self, job: Job, batch: Batch, summary: Summary, device: torch.device) -> None:
        self.job, self.batch, self.summary = job, batch, summary
        self.criteria = criteria.of_job(job, summary)
        for criterion in self.criteria:
            if isinstance(criterion.function, nn.Module):
                criterion.function.to(device)
        self.terms: list[_Term] = []  # They are chosen at the first output.
        self.targets: dict[tuple[MakeTarget, torch.Size], Tensor] = {}

    def loss_of(self, output: Any) -> Tensor:
        if self.summary.loss is None:
            self.summary.outputs = outputs.shapes(output)
        is_loss_forced = self.job.loss is not None and self.job.loss.is_override
        own_loss = None if is_loss_forced else outputs.own_loss(output)
        if own_loss is not None:
            self._report("the module's own")
            return own_loss

        predictions = outputs.predictions(output, 1 + len(self.batch.first.shape))
        if not predictions:
            raise Refusal(
                f"{self.job.target} returned a {type(output).__name__} that holds neither a loss nor a prediction; "
                "it may return a tensor, a list of them, or a mapping with `loss`, `logits`, `seg_logits` or `out`"
            )
        logits = [self._with_classes_second(prediction) for prediction in predictions]
        if not self.terms:
            self._choose_terms(logits)
        values = [term.value(output, logits) for term in self.terms]
        return sum(values[1:], values[0])

    def target(self, make: MakeTarget, logits: Tensor) -> Tensor:
        """Targets are kept from step to step, as the inputs are."""
        key = (make, logits.shape)
        if key not in self.targets:
            self.targets[key] = make(logits)
        return self.targets[key]

    def _with_classes_second(self, prediction: Tensor) -> Tensor:
        if prediction.ndim == 1:
            return prediction.unsqueeze(1)
        is_one_for_each_token = self.batch.has_tokens and prediction.ndim == 3
        return prediction.flatten(0, 1) if is_one_for_each_token else prediction

    def _choose_terms(self, logits: list[Tensor]) -> None:
        default = criteria.by_plain_name("dice_ce" if logits[0].ndim > 3 else "ce")
        assert default is not None
        chosen = self.criteria or [default]
        self.terms = [_Term(criterion, self) for criterion in chosen]

        classes, channels = self.job.data.get("num_classes"), logits[0].shape[1]
        # A binary task may have one channel or two, and the background may or may not be counted as a class.
        if classes is not None and abs(classes.value - channels) > 1 and not self.batch.has_tokens:
            problem = f"is {classes.value}, but the output has {channels} channels"
            self.summary.warnings.append(f"{classes.refusal(problem)}; if the module takes it, put it under model")
        heads = f", on each of {len(logits)} outputs" if len(logits) > 1 else ""
        self._report(" + ".join(criterion.name for criterion in chosen) + heads)

    def _report(self, loss: str) -> None:
        if self.summary.loss is None:
            self.summary.loss = loss
            self.summary.send()


class _Term:
    """One criterion, and the way in which it is called.

    Nothing says which form of target a loss takes, or whether it takes the whole output or the logits in it. So the
    first step tries each way until one works.
    """

    def __init__(self, criterion: Criterion, objective: Objective) -> None:
        self.criterion, self.objective = criterion, objective
        self.way: tuple[bool, MakeTarget] | None = None

    def value(self, output: Any, logits: list[Tensor]) -> Tensor:
        if self.way is not None:
            return self._call(output, logits, *self.way)
        forms: list[MakeTarget] = [_indices, _indices_with_channel]
        forms.insert(0 if logits[0].shape[1] == 1 else len(forms), _zeros_and_ones)
        if self.criterion.is_ours:
            self.way = (False, forms[0])
            return self.value(output, logits)

        tracebacks = []
        for way in [(takes_whole_output, form) for takes_whole_output in (True, False) for form in forms]:
            targets_before = dict(self.objective.targets)
            try:
                with warnings.catch_warnings():
                    # PyTorch's regression losses only warn of a target that they broadcast.
                    warnings.filterwarnings("error", message="Using a target size")
                    value = self._call(output, logits, *way)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                tracebacks.append(users_traceback(error))
                self.objective.targets = targets_before
                continue
            self.way = way
            return value
        raise Refusal(
            f"the loss {self.criterion.name} fails on an output of shape {list(logits[0].shape)}, both with class "
            f"indices and with floats of that shape for its target\n{tracebacks[0]}"
        )

    def _call(self, output: Any, logits: list[Tensor], takes_whole_output: bool, make_target: MakeTarget) -> Tensor:
        if takes_whole_output:
            is_sequence = self.objective.batch.has_tokens and logits[0].shape[0] != self.objective.batch.size
            target = self.objective.target(make_target, logits[0])
            pairs = [(output, target.unflatten(0, (self.objective.batch.size, -1)) if is_sequence else target)]
        else:
            pairs = [(head, self.objective.target(make_target, head)) for head in logits]
        values = [_as_number(self.criterion.function(prediction, target)) for prediction, target in pairs]
        return sum(values[1:], values[0])


def _as_number(result: Any) -> Tensor:
    """A loss may return one value for each element, or its parts beside the total."""
    number = result.mean() if isinstance(result, Tensor) and result.ndim > 0 else outputs.own_loss(result)
    if number is None:
        raise TypeError(f"the loss returned a {type(result).__name__}, not a tensor")
    return number
