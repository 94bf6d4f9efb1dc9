"""Lets every solver of `torch.linalg` succeed, as it does in a healthy run."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

from ...torch.ops import Op, tensors_in
from .. import tracker, values
from ..values import Certainty
from . import inner_ops

# All the others have "linalg" in their names.
_OLDER_SOLVERS = {"cholesky", "cholesky_inverse", "cholesky_solve", "geqrf", "ormqr", "triangular_solve"}
_kernels = torch.library.Library("aten", "IMPL")  # The kernel stays registered for as long as this lives.


def install() -> None:
    """The check is reached from inside the solvers too."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns that its own kernel is replaced.
        _kernels.impl("_linalg_check_errors", lambda *args, **kwargs: None, "CUDA")


@functools.lru_cache(maxsize=None)
def is_solver(op: Op) -> bool:
    return "linalg" in op.name or op.name in _OLDER_SOLVERS


def run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with inner_ops.answering(op, 0):  # A solver reads its `info` back, in which 0 means success.
        result = op.function(*args, **kwargs)
    tracker.record(op, args, kwargs, result)
    for returned, tensor in zip(op.function._schema.returns, tensors_in(result)):
        if returned.name == "info" and values.is_followed(tensor):
            contents = values.contents_of(tensor)
            if contents is None or not contents.certainty.is_true_of_real_run():
                values.set_contents(tensor, values.uniform(0, Certainty.IF_FINITE))
    return result
