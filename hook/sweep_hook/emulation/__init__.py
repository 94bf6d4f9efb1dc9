"""The Python half of the emulated GPU.

The emulator's library gives tensors addresses but no values. A script that reads values back needs some, so this
package works them out on the CPU where it can, and makes them up where it cannot.
"""

from __future__ import annotations

from typing import Any

from .. import host_memory, link
from ..patching import on_import
from . import ranks, sealing, seeds


def install() -> None:
    host_memory.write_stacks_on_request()
    link.on_new_trial.append(host_memory.write_stacks_on_request)
    ranks.install()
    seeds.install()
    on_import("torch", _attach)
    # These are watched from the start, because either may be the module that imports PyTorch.
    on_import("safetensors.torch", _attach_to_safetensors)
    on_import("transformers.modeling_utils", _attach_to_transformers)


def _attach(torch: Any) -> None:
    if not hasattr(torch, "optim"):  # It is the user's own module of that name.
        return
    from . import requirements

    requirements.check(torch)

    from . import kernels, reads, tracker, weights

    reads.install()
    tracker.install()
    kernels.install()
    weights.install()
    ranks.attach(torch)


def _attach_to_safetensors(module: Any) -> None:
    from . import weights

    weights.saving.attach_to_safetensors(module)


def _attach_to_transformers(module: Any) -> None:
    """`from_pretrained` compares the two copies of a tied weight on the GPU, only to decide whether to keep both."""
    sealing.hide_reads(getattr(module, "PreTrainedModel", None), "tie_weights")
