"""Makes the synthetic batch that the module is called with."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from . import names
from .job import DEFAULT_CHANNELS, DEFAULT_SIDE, Input, Job
from .refusal import Refusal
from .summary import Summary

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Batch:
    def __init__(self, module: nn.Module, job: Job, summary: Summary, size: int, device: torch.device) -> None:
        self.module, self.job, self.size = module, job, size
        self.parameters = inspect.signature(module.forward).parameters
        inputs = list(job.inputs) or [self._default_input(summary)]
        self.first = inputs[0]
        self.has_tokens = not self._dtype(self.first).is_floating_point
        if job.loss is None or not job.loss.is_override:
            inputs += self._labels(inputs)
        self._check_against_forward(inputs)

        tensors = [(described.name, self._make(described, size, device)) for described in inputs]
        self.positional = [tensor for name, tensor in tensors if name is None]
        self.named = {name: tensor for name, tensor in tensors if name is not None}
        summary.inputs = [self._describe(described) for described in inputs]
        if not self.has_tokens and len(self.first.shape) > 2:
            summary.image_size = self.first.shape[1:]

    def forward(self) -> Any:
        return self.module(*self.positional, **self.named)

    def _default_input(self, summary: Summary) -> Input:
        layers = list(self.module.modules())
        convolution = next((layer for layer in layers if isinstance(layer, _CONVOLUTIONS)), None)
        first_name = getattr(self.module, "main_input_name", None) or next(iter(self.parameters), None)
        has_embedding = any(isinstance(layer, nn.Embedding) for layer in layers)
        if first_name in names.TOKENS or (has_embedding and convolution is None and "image_size" not in self.job.data):
            length = self.job.data_value("sequence_length")
            if length is None:
                raise Refusal(
                    f"{self.job.target} takes tokens, and the config does not say how many; "
                    f"pass --input {first_name}=1024:int64 or --set dataset.sequence_length=1024"
                )
            return Input(first_name if first_name in self.parameters else None, [length], "int64")

        size = self.job.data_value("image_size")
        dimensions = 2 if convolution is None else len(convolution.kernel_size)
        if size is None and (convolution is None or dimensions != 2):
            raise Refusal(
                f"the config does not say what {self.job.target} is called with; "
                "give one sample's shape, as in --input 1x96x96x96"
            )
        if size is None:
            size = DEFAULT_SIDE
            summary.warnings.append(f"the config has no image size, so {size}x{size} is used; pass --image-size H W")
        channels = self.job.data_value("in_channels") or getattr(convolution, "in_channels", 0) or DEFAULT_CHANNELS
        return Input(None, [channels, *([size] * dimensions if isinstance(size, int) else size)], None)

    def _labels(self, inputs: list[Input]) -> list[Input]:
        """The labels for a module that computes its own loss from them."""
        name = next((name for name in names.LABELS if name in self.parameters), None)
        if name is None or name in self._names_given(inputs):
            return []
        task = type(self.module).__name__
        if task.endswith(("SequenceClassification", "ImageClassification", "AudioClassification")):
            return [Input(name, [], "int64")]
        if self.has_tokens:
            return [Input(name, self.first.shape, "int64")]
        if task.endswith("SemanticSegmentation"):
            return [Input(name, self.first.shape[1:], "int64")]
        return []

    def _names_given(self, inputs: list[Input]) -> list[str]:
        positional_count = sum(described.name is None for described in inputs)
        return [*list(self.parameters)[:positional_count], *(described.name for described in inputs if described.name)]

    def _check_against_forward(self, inputs: list[Input]) -> None:
        signature = inspect.signature(self.module.forward)
        positional = [described for described in inputs if described.name is None]
        try:
            signature.bind(*positional, **{described.name: described for described in inputs if described.name})
        except TypeError as error:
            raise Refusal(
                f"cannot call {self.job.target}, whose forward takes {', '.join(self.parameters) or 'nothing'}: "
                f"{error}; give each input with --input NAME=SHAPE[:DTYPE]"
            ) from None

    def _name(self, described: Input) -> str:
        """The parameter of `forward` that the input goes to."""
        if described.name is not None:
            return described.name
        unnamed = [other for other in self.job.inputs if other.name is None] or [described]
        return next((name for name, other in zip(self.parameters, unnamed) if other is described), "")

    def _dtype(self, described: Input) -> torch.dtype:
        name = self._name(described)
        is_integral = name in (*names.TOKENS, "attention_mask") or name.endswith("_ids")
        return getattr(torch, described.dtype or ("int64" if is_integral else "float32"))

    def _describe(self, described: Input) -> str:
        """In the form that `--input` takes."""
        name = f"{described.name}=" if described.name else ""
        shape = "x".join(map(str, described.shape)) or "scalar"
        return f"{name}{shape}:{str(self._dtype(described))[len('torch.') :]}"

    def _make(self, described: Input, size: int, device: torch.device) -> Tensor:
        name, shape, dtype = self._name(described), (size, *described.shape), self._dtype(described)
        if dtype.is_floating_point:
            # Labels and masks must lie between 0 and 1.
            draw = torch.rand if name in names.LABELS or "mask" in name else torch.randn
            return draw(shape, dtype=dtype, device=device)
        # Whole numbers are made on the host, as a loader's are, so that an emulated GPU knows their values.
        if "padding_mask" in name:  # In PyTorch's own layers, true marks what is hidden.
            values = torch.zeros(shape, dtype=dtype)
        elif "mask" in name or dtype is torch.bool:
            values = torch.ones(shape, dtype=dtype)
        else:
            values = torch.randint(min(self._value_count(described), torch.iinfo(dtype).max), shape, dtype=dtype)
        return values.to(device)

    def _value_count(self, described: Input) -> int:
        """Whole numbers stay below this, so that they are valid tokens, classes or indices."""
        table_sizes = [layer.num_embeddings for layer in self.module.modules() if isinstance(layer, nn.Embedding)]
        config = getattr(self.module, "config", None)
        if self._name(described) in names.LABELS:
            return min([2, getattr(config, "num_labels", None) or 2])
        if described is self.first:
            return getattr(config, "vocab_size", None) or min(table_sizes, default=2)
        return min(table_sizes, default=2)
