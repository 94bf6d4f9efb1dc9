"""Collects what sweep needs to judge a trial: the batches that were delivered, and signs of a heavier phase."""

from __future__ import annotations

from typing import Any, Callable

from .. import link
from . import graph
from .loaders import LoaderWatcher


class TrainingSigns:
    def __init__(self, torch: Any, bytes_in_use: Callable[[], int | None]) -> None:
        self.loaders = LoaderWatcher(torch)
        self.cudnn = torch.backends.cudnn
        self.bytes_in_use = bytes_in_use
        self.has_read_graph = False
        self.needs_two_samples = False
        self.resting_bytes: int | None = None  # What was in use after the last update.
        self.activation_bytes: int | None = None  # The most that a forward pass of this step has added to that.
        self.parameter_counts: dict[int, tuple[int, int]] = {}  # By optimizer id: all values, and those not trained.

    def before_backward(self, loss: Any) -> None:
        loader = self.loaders.count_backward()
        in_use = self.bytes_in_use()
        if in_use is not None and self.resting_bytes is not None:
            self.activation_bytes = max(self.activation_bytes or 0, in_use - self.resting_bytes)
        if not self.has_read_graph:
            self.has_read_graph = True
            nodes = graph.nodes_of(loss)
            link.send("precision", precision=graph.precision_of(nodes))
            self.needs_two_samples = loader is not None and graph.needs_two_samples(nodes, loader.largest)

    def after_update(self, optimizer: Any, follows_backward: bool) -> None:
        self.resting_bytes = self.bytes_in_use()
        if not follows_backward:
            return
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        total = sum(parameter.numel() for parameter in parameters)
        untrained = sum(parameter.numel() for parameter in parameters if parameter.grad is None)
        if untrained == total:  # Some optimizers free the gradients that they have used.
            untrained = sum(parameter.numel() for parameter in parameters if not parameter.requires_grad)
        _, untrained_before = self.parameter_counts.get(id(optimizer), (total, total))
        self.parameter_counts[id(optimizer)] = total, min(untrained, untrained_before)

    def end_step(self) -> dict[str, Any]:
        """The fields that this adds to a step's event."""
        fields: dict[str, Any] = {
            "activation_bytes": self.activation_bytes,
            "has_cudnn_benchmark": bool(self.cudnn.benchmark),
            "parameters": sum(total for total, _ in self.parameter_counts.values()),
            "untrained_parameters": sum(untrained for _, untrained in self.parameter_counts.values()),
        }
        self.activation_bytes = None
        loader = self.loaders.training_loader()
        if loader is not None:
            fields.update(data=loader.data, batches=loader.batches_in_step)
            loader.batches_in_step = 0
            fields["loader"] = {
                "requested": loader.requested,
                "samples": loader.samples,
                "delivered": loader.largest,
                "has_short_batch": loader.has_short_batch,
                "shapes_differ": len(loader.sample_shapes) > 1,
                "leaves_one_sample": loader.leaves_one_sample,
                "needs_two_samples": self.needs_two_samples,
            }
        return fields
