"""Makes the optimizer that the config names."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from . import names
from .arguments import Call
from .importing import locate
from .job import Entry, Job
from .refusal import Refusal, refusing
from .summary import Summary

_DEFAULT_LEARNING_RATE = 1e-3


def make_optimizers(module: nn.Module, job: Job, summary: Summary) -> list[Optimizer]:
    """The config's optimizer, followed by AdamW if there are parameters of a kind that it cannot update."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not trained:
        raise Refusal(f"{job.target} has no parameter that requires a gradient, so there is nothing to train")
    optimizer_class: Any = torch.optim.AdamW if job.optimizer is None else _find(job.optimizer)
    name = optimizer_class.__name__
    suitable = _suitable_parameters(name, module, trained)
    if not suitable:
        raise Refusal(f"{name} can update none of the parameters of {job.target}; choose another optimizer")

    call = Call(optimizer_class, name)
    del call.parameters[next(iter(call.parameters))]  # The parameters to update come first.
    others = call.pass_named([entry for entry in job.optimizer_arguments if entry.value is not None or entry.problem])
    others = [entry for entry in others if not entry.names_class]
    call.refuse_typos([entry for entry in others if not entry.is_for_training])
    call.refuse_unused(others)
    if job.optimizer is not None and job.optimizer.value.endswith("_fused"):
        call.arguments["fused"] = True
    if call.is_required("lr") or name == "SGD":  # Before PyTorch 2.2, SGD has no default.
        call.arguments.setdefault("lr", _DEFAULT_LEARNING_RATE)
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in call.arguments.items()}
    with refusing(f"cannot build the optimizer {name}"):
        optimizers = [optimizer_class(suitable, **arguments)]

    shown_arguments = ", ".join(f"{key}={value}" for key, value in arguments.items())
    summary.optimizer = f"{name}({shown_arguments})" if arguments else name
    suitable_ids = set(map(id, suitable))
    rest = [parameter for parameter in trained if id(parameter) not in suitable_ids]
    if rest:
        optimizers.append(torch.optim.AdamW(rest))
        summary.optimizer += ", and AdamW for the parameters that it cannot update"
    return optimizers


def _find(entry: Entry) -> Any:
    name: str = entry.value
    is_path = "." in name or ":" in name
    if is_path and not name.startswith(("optim.", "torch.optim.")):
        return locate(name)
    classes = {
        names.normalize(known): value
        for known, value in vars(torch.optim).items()
        if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
    }
    # Hugging Face's Trainer says `adamw_torch` and `adamw_torch_fused`.
    found = classes.get(names.normalize(name.rpartition(".")[2].partition("_torch")[0]))
    if found is None:
        known_names = ", ".join(sorted(value.__name__ for value in classes.values()))
        raise entry.refusal(
            f"is {name}; torch.optim has {known_names}. Give another by its path, as in timm.optim.Lion"
        )
    return found


def _suitable_parameters(optimizer: str, module: nn.Module, trained: list[nn.Parameter]) -> list[nn.Parameter]:
    if optimizer == "Muon":
        return [parameter for parameter in trained if parameter.ndim == 2]
    if optimizer == "SparseAdam":
        tables = [layer for layer in module.modules() if isinstance(layer, (nn.Embedding, nn.EmbeddingBag))]
        sparse_ids = {id(table.weight) for table in tables if table.sparse}
        return [parameter for parameter in trained if id(parameter) in sparse_ids]
    return trained
