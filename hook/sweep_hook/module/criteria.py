"""Makes the loss functions that the config or `--loss` names."""

from __future__ import annotations

import inspect
from typing import Any, Callable, NamedTuple

from torch import nn

from . import losses
from .arguments import Call
from .importing import locate
from .job import Entry, Job
from .refusal import refusing
from .summary import Summary


class Criterion(NamedTuple):
    name: str
    function: Callable[[Any, Any], Any]
    is_ours: bool


def by_plain_name(name: str) -> Criterion | None:
    found = losses.find(name)
    return None if found is None else Criterion(*found, is_ours=True)


def of_job(job: Job, summary: Summary) -> list[Criterion]:
    """The terms that are summed. There are none if no loss is named, or none that is known."""
    if job.loss is None:
        return []
    terms = job.loss.value if isinstance(job.loss.value, list) else [job.loss.value]
    arguments = job.loss_arguments if len(terms) == 1 else []
    criteria = []
    for name in terms:
        criterion = _find(name, arguments)
        if criterion is not None:
            criteria.append(criterion)
            continue
        problem = f"is {name}, which is neither in torch.nn nor one of {', '.join(losses.NAMES)}"
        if job.loss.is_override:
            raise job.loss.refusal(f"{problem}; name your own with --loss MODULE:CALLABLE")
        summary.warnings.append(f"{job.loss.refusal(problem)}, and is left out; name it with --loss MODULE:CALLABLE")
    return criteria


def _find(name: str, arguments: list[Entry]) -> Criterion | None:
    if "." in name or ":" in name:
        return _make(name, locate(name), arguments)
    ours = by_plain_name(name)
    if ours is not None and not hasattr(nn, name):
        return ours
    classes = (known for known in dir(nn) if known.endswith("Loss") and losses.stem(known) == losses.stem(name))
    class_name = next(classes, None)
    return None if class_name is None else _make(class_name, getattr(nn, class_name), arguments)


def _make(name: str, found: Any, arguments: list[Entry]) -> Criterion:
    if not inspect.isclass(found):
        return Criterion(name, found, is_ours=False)
    call = Call(found, name)
    # A loss's `weight` is a tensor, which a config cannot hold. The key often weighs the term instead.
    keys = [entry for entry in arguments if not entry.names_class and entry.name not in ("weight", "pos_weight")]
    others = call.pass_named(keys)
    call.refuse_unused(others)
    call.refuse_missing("loss")
    with refusing(f"cannot build {name}"):
        return Criterion(name, found(**call.arguments), is_ours=False)
