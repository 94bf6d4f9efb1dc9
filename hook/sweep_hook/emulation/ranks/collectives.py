"""Gives the result of each collective the values that it would have if every rank held this one's."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch._compile import _disable_dynamo
from torch.distributed import ProcessGroup, ReduceOp

from ...patching import wrap
from ...torch import ops
from ...torch.ops import Op, tensors_in
from .. import reporting, sealing, tracker, values
from . import communicators

_aten = torch.ops.aten
_POINT_TO_POINT = {"send": "send", "recv_": "recv", "recv_any_source_": "recv"}


class _Running(threading.local):
    # PyTorch 2.4 does not let Python read an op's reduction, so it is noted where it is asked for. DDP's compiled code
    # asks for none there, and always sums.
    reduction = "sum"


_running = _Running()


def install() -> None:
    tracker.handlers["c10d"] = _run_collective
    tracker.handlers["_c10d_functional"] = tracker.handlers["_dtensor"] = _run_functional_collective
    for name in dir(ProcessGroup):
        if "reduce" in name and not name.startswith("__"):
            wrap(ProcessGroup, name, _disable_dynamo(_note_reduction))
    wrap(torch.nn.modules._functions.SyncBatchNorm, "forward", _normalize_across_ranks)
    sealing.hide_reads(torch.nn.modules._functions.SyncBatchNorm, "forward")
    # DDP gathers the number of each rank's parameters, only to check that they are equal.
    sealing.hide_reads(torch.distributed, "_verify_params_across_processes")


def _normalize_across_ranks(forward: Callable[..., Any], *args: Any) -> Any:
    """It selects the ranks whose batch is not empty. That is all of them, so the guess is right."""
    with reporting.silenced():
        return forward(*args)


def _note_reduction(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    reductions = (getattr(argument, "reduceOp", argument) for argument in (*args, *kwargs.values()))
    kinds = (each.op if isinstance(each, ReduceOp) else each for each in reductions)  # type: ignore[attr-defined]
    with _reducing_by(next((kind.name for kind in kinds if isinstance(kind, ReduceOp.RedOpType)), "sum")):
        return method(*args, **kwargs)


@contextlib.contextmanager
def _reducing_by(reduction: str) -> Iterator[None]:
    before, _running.reduction = _running.reduction, reduction.lower()
    try:
        yield
    finally:
        _running.reduction = before


def _run_functional_collective(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """DTensor and compiled code use these. Each calls an ordinary collective, which the tracker is made to see."""
    kernel = torch._C.DispatchKey.CompositeExplicitAutograd
    if not op.function.has_kernel_for_dispatch_key(kernel):  # It only wraps a tensor, and communicates nothing.
        return op.function(*args, **kwargs)
    reduction = op.by_name(args, kwargs).get("reduce_op", "sum")
    with _reducing_by(reduction if isinstance(reduction, str) else "unknown"), tracker.seeing_inner_ops():
        return op.function._op_dk(kernel, *args, **kwargs)


class _Collective(NamedTuple):
    name: str
    arguments: dict[str, Any]
    ranks: int
    # The first argument, and the second if that holds tensors too. Each is flattened into one list.
    outputs: list[Any]
    inputs: list[Any]


def _run_collective(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, arguments = op.name[len("c10d::") :], op.by_name(args, kwargs)
    if "process_group" not in arguments:
        return op.function(*args, **kwargs)
    if name in _POINT_TO_POINT:
        reporting.refuse(
            f"it calls torch.distributed.{_POINT_TO_POINT[name]}, as pipeline parallelism does, and one rank cannot "
            "stand for others that do different work"
        )
    if name == "monitored_barrier_":  # Only Gloo has it, and it has no result.
        return None
    if name not in _RESULTS:
        reporting.refuse(f"it calls {op.name}, which is not emulated")

    group = ProcessGroup.unbox(arguments["process_group"])
    collective = _Collective(name, arguments, group.size(), list(tensors_in(args[0])), list(tensors_in(args[1])))
    is_on_gpu = any(tensor.is_cuda for tensor in collective.outputs + collective.inputs)
    communicators.note_collective(name, group, is_on_gpu, arguments.get("root_rank", 0))
    result = op.function(*args, **kwargs)
    _RESULTS[name](collective)
    if _receives_from_other_ranks(collective):
        for output in collective.outputs:
            if values.is_followed(output):
                values.limit_certainty(output, values.Certainty.IF_RANKS_ALIKE)
            elif output.is_cpu:
                sealing.before_made_up_value()
    return result


def _receives_from_other_ranks(collective: _Collective) -> bool:
    if collective.ranks == 1 or collective.name == "barrier":
        return False
    is_root = bool(collective.arguments.get("root_rank", 0) == 0)
    return not is_root if collective.name in ("broadcast_", "scatter_") else is_root


def _reduce(collective: _Collective) -> None:
    for tensor in collective.outputs:
        _reduce_in_place(tensor, collective.ranks)


def _broadcast(collective: _Collective) -> None:
    if collective.arguments["root_rank"] != 0:
        reporting.guess("another rank broadcasts a tensor, and was taken to hold the same as rank 0")


def _gather_into_lists(collective: _Collective) -> None:
    """Each list of outputs belongs to one input. There is none if another rank gathers."""
    for outputs, source in zip(collective.arguments["output_tensors"], collective.inputs):
        _forget_if_all_is_overwritten(outputs)
        for output in outputs:
            if output.numel() != source.numel():
                _refuse_unequal_parts(collective)
            _copy(output, source)


def _forget_if_all_is_overwritten(parts: list[Any]) -> None:
    """Objects are gathered into the parts of one uninitialized tensor, which must not make their values uncertain."""
    if not parts or not values.is_followed(parts[0]):
        return
    is_one_tensor = all(torch._C._is_alias_of(part, parts[0]) for part in parts)  # type: ignore[attr-defined]
    if is_one_tensor and sum(part.nbytes for part in parts) == parts[0].untyped_storage().nbytes():
        values.set_contents(parts[0], values.uniform(0, values.Certainty.EXACT))


def _gather_into_list_for_each_rank(collective: _Collective) -> None:
    for output, source in zip(collective.outputs, collective.inputs * collective.ranks):
        _copy(output, source)


def _gather_into_tensors(collective: _Collective) -> None:
    if collective.arguments.get("root_rank", 0) == 0:
        for output, source in zip(collective.outputs, collective.inputs):
            _repeat(output, source, collective.ranks)


def _scatter(collective: _Collective) -> None:
    if collective.arguments["root_rank"] != 0:
        reporting.refuse("it calls torch.distributed.scatter for values that only another rank has")
    _copy(collective.outputs[0], collective.inputs[0])


def _reduce_and_scatter_lists(collective: _Collective) -> None:
    for output, parts in zip(collective.outputs, collective.arguments["input_tensors"]):
        _copy(output, parts[0])
    _reduce(collective)


def _reduce_and_scatter_tensors(collective: _Collective) -> None:
    for output, source in zip(collective.outputs, collective.inputs):
        _copy(output, _first_part(source, collective.ranks))
    _reduce(collective)


def _exchange_lists(collective: _Collective) -> None:
    """Every rank sends its first part to rank 0."""
    if len({tensor.numel() for tensor in collective.outputs + collective.inputs}) > 1:
        _refuse_unequal_parts(collective)
    for output in collective.outputs:
        _copy(output, collective.inputs[0])


def _exchange_tensor(collective: _Collective) -> None:
    if any(len(set(collective.arguments[name])) > 1 for name in ("input_split_sizes", "output_split_sizes")):
        _refuse_unequal_parts(collective)
    _repeat(collective.outputs[0], _first_part(collective.inputs[0], collective.ranks), collective.ranks)


def _refuse_unequal_parts(collective: _Collective) -> None:
    call = "all_to_all" if collective.name.startswith("alltoall") else "all_gather"
    reporting.refuse(f"it calls torch.distributed.{call} with parts of unequal size, so its ranks are not alike")


_RESULTS: dict[str, Callable[[_Collective], None]] = {
    "barrier": lambda collective: None,
    "broadcast_": _broadcast,
    "allreduce_": _reduce,
    "allreduce_coalesced_": _reduce,
    "reduce_": _reduce,
    "allgather_": _gather_into_lists,
    "gather_": _gather_into_lists,
    "allgather_coalesced_": _gather_into_list_for_each_rank,
    "_allgather_base_": _gather_into_tensors,
    "allgather_into_tensor_coalesced_": _gather_into_tensors,
    "gather_into_tensor_": _gather_into_tensors,
    "scatter_": _scatter,
    "reduce_scatter_": _reduce_and_scatter_lists,
    "_reduce_scatter_base_": _reduce_and_scatter_tensors,
    "reduce_scatter_tensor_coalesced_": _reduce_and_scatter_tensors,
    "alltoall_": _exchange_lists,
    "alltoall_base_": _exchange_tensor,
}


def _reduce_in_place(tensor: Any, ranks: int) -> None:
    """The mean, extremes, AND and OR of equal values are those values. So is the sum of flags, which is their OR."""
    reduction = _running.reduction
    if reduction in ("avg", "min", "max", "band", "bor") or (tensor.dtype is torch.bool and reduction != "bxor"):
        return
    if reduction == "sum":
        _write(_aten.mul_.Scalar, tensor, ranks)
    elif reduction == "product":
        _write(_aten.pow_.Scalar, tensor, ranks)
    elif reduction == "bxor":
        _write(_aten.mul_.Scalar, tensor, ranks % 2 == 1)
    elif values.is_followed(tensor):
        values.set_contents(tensor, None)


def _first_part(tensor: Any, parts: int) -> Any:
    return _flat(tensor)[: tensor.numel() // parts]


def _repeat(output: Any, source: Any, times: int) -> None:
    _write(_aten.copy_.default, _flat(output).view(times, source.numel()), _flat(source))


def _copy(output: Any, source: Any) -> None:
    if output.shape != source.shape:
        output, source = _flat(output), _flat(source)
    _write(_aten.copy_.default, output, source)


def _flat(tensor: Any) -> Any:
    """A collective sends a tensor's elements in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,)) if tensor.is_cuda else tensor.reshape(-1)


def _write(function: Any, output: Any, operand: Any) -> None:
    """On the GPU the op is only recorded. On the CPU it reads a copy, since an input may be part of the output."""
    if output.is_cuda:
        tracker.record(ops.describe(function), (output, operand), {}, output)
    else:
        function(output, operand.clone() if isinstance(operand, torch.Tensor) else operand)
