"""Follows where the entries of sparse tensors lie, since that decides how many a sum or a product of them has.

A sparse tensor is made of dense ones, and most of its ops are too, so the tracker follows its indices through those.
The kernels here find a result's indices in code of their own. For them, the indices are worked out on the CPU.
"""

from __future__ import annotations

from typing import Any

import torch

from ...torch import ops
from ...torch.ops import Op, tensors_in
from .. import library, reads, reporting, tracker, values
from ..values import Certainty
from . import inner_ops
from .inner_ops import is_sparse

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_BY_COLUMN = (torch.sparse_csc, torch.sparse_bsc)
_SOFTMAXES = {f"_sparse_{log}softmax{direction}" for log in ("", "log_") for direction in ("", "_backward_data")}
# The CPU takes about a second for a product of two sparse matrices that multiplies this many pairs of entries.
_MAX_PRODUCTS = 1 << 26


def is_involved(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the op takes or makes a sparse tensor, and takes or makes one that is on the GPU."""
    if not (any(map(is_sparse, args[0] if op.name == "cat" else args)) or op.name.startswith("_to_sparse")):
        return False
    return any(tensor.is_cuda for tensor in tensors_in(args)) or getattr(kwargs.get("device"), "type", None) == "cuda"


def run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op.name == "_coalesce":
        return _coalesce(op, args, kwargs)
    if op.name in ("add", "add_") and args[0].layout is torch.sparse_csr and is_sparse(args[1]):
        return _add(op, args, kwargs)
    if op.name in ("_sparse_sparse_matmul", "addmm", "addmm_") and is_sparse(args[-2]) and is_sparse(args[-1]):
        return _multiply(op, args, kwargs)
    if op.name == "index_select":
        return inner_ops.run(op, args, kwargs, _count_selected(*args))
    if op.name in _SOFTMAXES:  # Its kernel reads how many rows have entries, to keep a few numbers for each.
        rows = args[0].numel() // max(args[0].shape[op.by_name(args, kwargs)["dim"]], 1)
        return inner_ops.run(op, args, kwargs, min(args[0]._nnz(), rows))
    # A batched product reads where each matrix ends, which decides no size.
    return inner_ops.run(op, args, kwargs, 0 if op.name == "bmm" else None)


def _coalesce(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    pattern = _pattern_of(args[0])
    if pattern is None:
        reporting.guess("a sparse tensor's indices are not known, and were taken to be all different")
    return _run_with_pattern(op, args, kwargs, pattern, args[0]._nnz())


def _add(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first, second = _pattern_of(args[0]), _pattern_of(args[1])
    pattern = None if first is None or second is None else (first + second).coalesce()
    if pattern is None:
        reporting.guess("the indices of two sparse tensors are not known, and were taken to be all different")
    return _run_with_pattern(op, args, kwargs, pattern, min(args[0]._nnz() + args[1]._nnz(), args[0].numel()))


def _multiply(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    (rows, inner), (_, columns) = args[-2].shape[-2:], args[-1].shape[-2:]
    left, right, pattern = _pattern_of(args[-2]), _pattern_of(args[-1]), None
    if left is None or right is None:
        products = args[-2]._nnz() * args[-1]._nnz() // max(inner, 1)
        reporting.guess("the indices of two sparse matrices are not known, and were taken to be evenly spread")
    else:
        products = int(torch.bincount(right.indices()[0], minlength=inner)[left.indices()[1]].sum())
        if products <= _MAX_PRODUCTS:
            pattern = torch.sparse.mm(left, right).coalesce()
        else:
            reporting.guess("a product of sparse matrices is too large to work out, and was taken to be its largest")
    library.set_sparse_products(products)
    return _run_with_pattern(op, args, kwargs, pattern, min(products, rows * columns))


def _count_selected(tensor: Any, dimension: int, index: Any) -> int | None:
    if not tensor.is_sparse or not tensor.numel() or dimension % tensor.dim() >= tensor.sparse_dim():
        return None
    indices, chosen = _read(tensor._indices()), _read(index) if index.is_cuda else index
    if indices is None or chosen is None:
        reporting.guess("a sparse tensor's indices are not known, and were taken to be evenly spread")
        return int(tensor._nnz() * index.numel() // tensor.shape[dimension])
    return int(torch.bincount(indices[dimension % tensor.dim()], minlength=tensor.shape[dimension])[chosen].sum())


def _run_with_pattern(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], pattern: Any, most_entries: int) -> Any:
    """Gives the kernel the number of its result's entries as it reads that back, and the result their indices."""
    known = [values.contents_of(part) for argument in args if is_sparse(argument) for part in _index_parts(argument)]
    certainty = max((contents.certainty for contents in known if contents is not None), default=Certainty.EXACT)
    result = inner_ops.run(op, args, kwargs, most_entries if pattern is None else pattern._nnz())
    parts = _index_parts(result)
    for part in parts:
        inner_ops.forget(part)
    if pattern is not None and result._nnz() == pattern._nnz():
        for part, on_cpu in zip(parts, _index_parts(pattern.to_sparse(layout=result.layout))):
            tracker.record(ops.describe(torch.ops.aten.copy_.default), (part, on_cpu), {}, part)
            values.limit_certainty(part, certainty)
    return result


def _index_parts(tensor: Any) -> list[Any]:
    if tensor.layout in _BY_ROW:
        return [tensor.crow_indices(), tensor.col_indices()]
    return [tensor.ccol_indices(), tensor.row_indices()] if tensor.layout in _BY_COLUMN else [tensor._indices()]


def _pattern_of(tensor: Any) -> Any:
    """A coalesced tensor on the CPU that has its entries in the same places. None if those are not known."""
    parts = [_read(part) for part in _index_parts(tensor)]
    if any(part is None for part in parts):
        return None
    ones = torch.ones(tensor._nnz(), device="cpu")
    if tensor.is_sparse:
        return torch.sparse_coo_tensor(parts[0], ones, tensor.shape[: tensor.sparse_dim()], device="cpu").coalesce()
    if tensor.dim() > 2 or tensor.layout not in (torch.sparse_csr, torch.sparse_csc):
        return None
    starts, indices = parts
    compressed = torch.sparse_compressed_tensor(starts, indices, ones, tensor.shape, layout=tensor.layout, device="cpu")
    return compressed.to_sparse_coo().coalesce()


def _read(indices: Any) -> Any:
    if not inner_ops.is_known(indices):
        return None
    on_cpu = torch.empty(indices.shape, dtype=indices.dtype, device="cpu")
    with inner_ops.answering(ops.describe(torch.ops.aten.copy_.default), None):
        return reads.copy_to_host(indices, lambda: on_cpu)
