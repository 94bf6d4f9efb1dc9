"""What a script's memory is made of, and how it trains. `Makeup` in src/trial/makeup.rs explains the fields."""

from __future__ import annotations

import gc
import sys
import weakref
from types import FrameType
from typing import Any, Iterable

from .accumulation import is_sharded

# Each is known by its packages in the stack, and the first that is found counts.
_FRAMEWORKS = {
    "trainer": {"transformers.trainer"},
    "lightning": {"lightning.pytorch", "pytorch_lightning.trainer"},
    "accelerate": {"accelerate.optimizer"},
}


def framework_of_caller() -> str:
    packages = set()
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        packages.add(".".join(str(frame.f_globals.get("__name__")).split(".")[:2]))
        frame = frame.f_back
    return next((name for name, own in _FRAMEWORKS.items() if own & packages), "pytorch")


class Makeup:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._optimizers: dict[int, dict[str, int]] = {}  # By their ids.
        self._updated: weakref.WeakSet[Any] = weakref.WeakSet()
        self._forward_bytes = 0

    def before_backward(self) -> None:
        parameters = (it for optimizer in self._updated for group in optimizer.param_groups for it in group["params"])
        gradient_bytes = _bytes_of(it.grad for it in parameters if it.grad is not None)
        self._forward_bytes = max(self._forward_bytes, self._torch.cuda.memory_allocated() - gradient_bytes)

    def after_update(self, optimizer: Any) -> None:
        self._updated.add(optimizer)
        groups, tensor_class = optimizer.param_groups, self._torch.Tensor
        parameters = [it for group in groups for it in group["params"]]
        states = [it for state in optimizer.state.values() if isinstance(state, dict) for it in state.values()]
        gradient_bytes = _bytes_of(it.grad for it in parameters if it.grad is not None)
        state_bytes = _bytes_of(it for it in states if isinstance(it, tensor_class))
        is_adam = type(optimizer) in (self._torch.optim.Adam, self._torch.optim.AdamW)
        is_foreach = not any(it.get("fused") or it.get("foreach") is False for it in groups)
        has_copies = is_adam and is_foreach and any("exp_avg" in it for it in optimizer.state.values())
        self._optimizers[id(optimizer)] = {
            "gradient_bytes": gradient_bytes,
            "state_bytes": state_bytes,
            "adam_state_bytes": state_bytes if is_adam else 0,
            "update_bytes": gradient_bytes if has_copies else 0,
        }

    def describe(self) -> dict[str, Any]:
        """For the end of a step."""
        torch = self._torch
        objects = [it for it in gc.get_objects() if issubclass(type(it), (torch.nn.Module, torch.Tensor))]
        parameters = [it for it in objects if isinstance(it, torch.nn.Parameter)]
        sums = {
            name: sum(it[name] for it in self._optimizers.values()) for own in self._optimizers.values() for name in own
        }
        return {
            **sums,
            "framework": framework_of_caller(),
            "resting_bytes": torch.cuda.memory_allocated(),
            "forward_bytes": self._forward_bytes,
            "weight_bytes": _bytes_of(parameters),
            "has_ddp": any(isinstance(it, torch.nn.parallel.DistributedDataParallel) for it in objects),
            "is_sharded": any(is_sharded(it) or hasattr(it, "ds_id") for it in parameters),
        }


def _bytes_of(tensors: Iterable[Any]) -> int:
    """What this rank has of them on the GPU. Views of one storage count once, and the compiler's fake ones never."""
    parts = (getattr(it, "_local_tensor", it) for it in tensors)
    storages = (it.untyped_storage() for it in parts if it.is_cuda and "strided" in str(it.layout) and not it.is_nested)
    return sum({storage._cdata: storage.nbytes() for storage in storages if storage.device.type == "cuda"}.values())
