"""Runs one trial, or tells sweep why the module cannot be trained."""

from __future__ import annotations

import sys

from .. import link
from .refusal import Refusal, refusing


def main() -> None:
    try:
        with refusing(f"{sys.executable} cannot import PyTorch; name the Python of your environment with --python"):
            import torch  # noqa: F401
        from . import job, trial

        trial.run(job.read())
    except Refusal as refusal:
        print(refusal, file=sys.stderr)
        link.end_trial("refused", reason=str(refusal))


main()
