"""The Python half of the emulated GPU.

The emulator's library gives tensors addresses but no values. A script that reads values back needs some, so this
package works them out on the CPU where it can, and makes them up where it cannot.
"""

from __future__ import annotations

from typing import Any

from ..patching import on_import
from . import ranks


def install() -> None:
    ranks.install()
    on_import("torch", _attach)


def _attach(torch: Any) -> None:
    if not hasattr(torch, "optim"):  # It is the user's own module of that name.
        return
    from . import requirements

    requirements.check(torch)

    from . import reads, tracker, weights

    reads.install()
    tracker.install()
    weights.install()
    ranks.attach(torch)
