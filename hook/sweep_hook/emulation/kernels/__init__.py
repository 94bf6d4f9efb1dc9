"""Answers for PyTorch's kernels that read from the GPU on their own, to check a solver or to size a result."""

from __future__ import annotations

from typing import Any

from ...torch.ops import Op, tensors_in
from .. import library, tracker
from . import inner_ops, solvers, sparse

# These read with ordinary ops: the lengths of their sequences, or the norms that decide how long a series is.
_READING_WITH_OPS = {"_ctc_loss", "_ctc_loss_backward", "_cudnn_ctc_loss", "_use_cudnn_ctc_loss", "linalg_matrix_exp"}
# `reads.py` replaces the kernels of these, or answers without running them. The real ones wait for the GPU.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose"}


def install() -> None:
    solvers.install()
    tracker.handlers["aten"] = _run


def _run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op.name in _WAITING and args[0].is_cuda:
        library.synchronize()
    if sparse.is_involved(op, args, kwargs):
        return sparse.run(op, args, kwargs)
    if op.name in _READING_WITH_OPS and args[0].is_cuda:
        result = inner_ops.run(op, args, kwargs)
        tracker.record(op, args, kwargs, result)
        return result
    if solvers.is_solver(op) and any(tensor.is_cuda for tensor in tensors_in(args)):
        return solvers.run(op, args, kwargs)
    return tracker.run_and_record(op, args, kwargs)
