"""Follows a JAX script. It has no optimizer object, so a step is an outermost call that computes a gradient."""

from __future__ import annotations

import functools
import os
import threading
import types
from typing import Any, Callable

from . import errors, link
from .patching import wrap
from .steps import StepCounter


def attach(jax: Any) -> None:
    if hasattr(jax, "jit"):  # Otherwise it is the user's own module of that name.
        _JaxScript(jax)


class _CallState(threading.local):
    depth = 0  # How many transformed functions are running, one inside another.
    gradients = 0  # How many gradients have been computed or traced so far.


class _JaxScript:
    def __init__(self, jax: Any) -> None:
        self.jax = jax
        self.steps = StepCounter("jax", jax.__version__, self.read_memory)
        self.calls = _CallState()
        errors.watch_error_type(getattr(jax.errors, "JaxRuntimeError", None))
        for name in ("jit", "pmap"):
            wrap(jax, name, functools.partial(self.transform, False))
        for name in ("grad", "value_and_grad"):
            wrap(jax, name, functools.partial(self.transform, True))
        wrap(jax, "vjp", self.vjp)
        if link.ON_GPU:
            wrap(jax._src.xla_bridge, "backends", _start_without_old_cap_variable)

    def transform(self, differentiates: bool, transform: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not args and "fun" not in kwargs:  # The function comes in a second call, as in @jax.jit(static_argnums=0).
            return functools.partial(self.transform, differentiates, transform, **kwargs)
        return _TransformedFunction(self, transform(*args, **kwargs), differentiates)

    def vjp(self, vjp: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.calls.gradients += 1
        return vjp(*args, **kwargs)

    def count_update(self, function: Any, result: Any) -> None:
        is_only_traced = any(isinstance(leaf, self.jax.core.Tracer) for leaf in self.jax.tree_util.tree_leaves(result))
        if is_only_traced:
            return
        self.jax.block_until_ready(result)
        self.steps.backward_passes += 1
        # The key is the name, because `jax.grad(loss)` in a loop is a new object each time.
        self.steps.count_update(getattr(function, "__qualname__", None))

    def read_memory(self) -> dict[str, Any]:
        all_stats = [device.memory_stats() for device in self.jax.local_devices()]
        gpu_stats = [stats for stats in all_stats if stats]  # The CPU has none.
        if not gpu_stats:
            # The heap would not do: XLA's threads free a step's temporary buffers some time after its result is ready.
            return {"live_bytes": sum(array.nbytes for array in self.jax.live_arrays())}
        return {
            "allocated_bytes": max(stats["peak_bytes_in_use"] for stats in gpu_stats),
            "live_bytes": max(stats["bytes_in_use"] for stats in gpu_stats),
        }


class _TransformedFunction:
    """Wraps a function that JAX returned. A jitted one computes a gradient if tracing it called one that does.

    Its own attributes have a prefix, since all others are those of the wrapped function.
    """

    def __init__(self, script: _JaxScript, function: Any, differentiates: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._sweep_script = script
        self._sweep_function = function
        self._sweep_differentiates = differentiates

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        calls = self._sweep_script.calls
        gradients_before = calls.gradients
        calls.depth += 1
        try:
            result = self._sweep_function(*args, **kwargs)
        finally:
            calls.depth -= 1
        if self._sweep_differentiates or calls.gradients > gradients_before:
            self._sweep_differentiates = True  # It must be remembered, because later calls are not traced again.
            calls.gradients += 1
            if calls.depth == 0:
                self._sweep_script.count_update(self._sweep_function, result)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sweep_function"), name)


def _start_without_old_cap_variable(backends: Callable[[], Any]) -> Any:
    """JAX does not start if the script has set the older name of the variable with which sweep caps it."""
    os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
    return backends()
