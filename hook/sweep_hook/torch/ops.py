"""What the hook needs to know of each of PyTorch's ops, from its schema and its tags."""

from __future__ import annotations

import functools
from typing import Any, Iterator

import torch

# The key of the kernels that are only made of other ops.
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# These change no values, although their schemas do not show them to be views.
_KEEPING = {"_unsafe_view", "record_stream", "set_", "resize_", "resize_as_", "is_pinned"}
_UNINITIALIZED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_FILLING = {"zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_FILLING |= {"zero_", "fill_"}
# These use only the shape of their first argument.
_IGNORING_FIRST = _FILLING | {"copy_", "random_", "uniform_", "normal_", "bernoulli_", "rand_like", "randn_like"}
_IGNORING_FIRST |= {"randint_like"}
_SELECTING = {"index", "masked_select", "nonzero"}
# These read the size of their result back from the GPU.
_COUNTING = {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive", "bincount"}
_COUNTING |= {"repeat_interleave"}
# In the sets below, a name stands for the op's in-place form too.
_COMPARING = {"eq", "ne", "lt", "le", "gt", "ge"}
# These give indices. Those of the second set do so only when they are given a dimension.
_CHOOSING = {"argmax", "argmin", "multinomial"}
_CHOOSING_ALONG = {"topk", "sort", "max", "min", "kthvalue", "median", "mode"}
# These put values at the places that a mask or indices name.
_PLACING = {"where", "masked_fill", "masked_scatter", "index_put", "_index_put_impl", "index_fill", "index_copy"}
_PLACING |= {"index_add", "scatter", "scatter_add"}
# Like the pointwise ops, these go through their operands once.
_ONE_PASS = {"_to_copy", "clone", "copy", "cat", "stack", "repeat", "flip", "roll", "constant_pad_nd", "tril", "triu"}
_ONE_PASS |= {"sum", "mean", "amax", "amin", "any", "all", "cumsum", "count_nonzero", "gather", "index_select"}
_ONE_PASS |= _FILLING | _SELECTING | _COMPARING | _CHOOSING | _CHOOSING_ALONG | _PLACING
# These pointwise ops turn a NaN into a number.
_DROPPING_NAN = {"nan_to_num", "sign", "sgn", "fmax", "fmin", "heaviside"}


class Op:
    def __init__(self, function: Any) -> None:
        schema = function._schema
        self.function = function
        self.name: str = schema.name[len("aten::") :] if schema.name.startswith("aten::") else schema.name
        self.argument_names = [argument.name for argument in schema.arguments]
        self.written = [argument.name for argument in schema.arguments if _is_written(argument)]
        if self.name == "_amp_foreach_non_finite_check_and_unscale_":  # It finds nothing, and leaves its flag alone.
            self.written.remove("found_inf")
        # These are the arguments whose earlier values do not matter.
        self.ignored = [argument.name for argument in schema.arguments if argument.is_out]
        if self.name in _IGNORING_FIRST:
            self.ignored.append(self.argument_names[0])
        self.has_new_results = any(result.alias_info is None for result in schema.returns)

        is_view = function.is_view or torch.Tag.inplace_view in function.tags or self.name in _KEEPING
        self.is_uninitialized = self.name in _UNINITIALIZED
        self.sets_no_values = is_view or self.is_uninitialized
        # Autograd takes such an op apart before the tracker sees it, but inference mode leaves autograd out.
        self.is_composite = function.namespace == "aten" and _is_composite(function)
        self.is_filling = self.name in _FILLING
        self.is_selecting = self.name in _SELECTING
        self.is_counting = self.name in _COUNTING
        family = self.name.rstrip("_")
        self.is_comparing = family in _COMPARING
        self.is_choosing = family in _CHOOSING or (family in _CHOOSING_ALONG and "dim" in self.argument_names)
        self.is_placing = family in _PLACING
        self.is_product = family == "mul"
        self.is_one_pass = torch.Tag.pointwise in function.tags or family in _ONE_PASS or self.is_filling
        self.keeps_nan = self.is_one_pass and family not in _DROPPING_NAN
        self.is_random = torch.Tag.nondeterministic_seeded in function.tags
        self.keeps_uniform = not self.is_random and (
            torch.Tag.pointwise in function.tags or self.name in ("any", "all")
        )

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.argument_names, args), **kwargs)

    def run_kernel(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A mode gets a number in place of the tensor that PyTorch has wrapped it in, and few ops take it back so."""

        def wrapped(value: Any, argument: Any) -> Any:
            is_wrapped = isinstance(value, (int, float, complex)) and isinstance(argument.type, torch.TensorType)
            return torch.tensor(value, device="cpu") if is_wrapped else value

        return self.function._op_dk(key, *map(wrapped, args, self.function._schema.arguments), **kwargs)


@functools.lru_cache(maxsize=None)
def describe(function: Any) -> Op:
    return Op(function)


def tensors_in(value: Any) -> Iterator[Any]:
    """The tensors of an argument or a result, which may be lists of them."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def _is_composite(function: Any) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, function.name())
    is_dispatched = torch._C._dispatch_has_kernel(function.name())
    return is_dispatched and has_kernel(COMPOSITE) and not (has_kernel("CUDA") or has_kernel("CPU"))


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)
