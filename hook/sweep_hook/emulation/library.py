"""The hook's calls of the emulator's library. `hook.rs` in emulator/src/ is the other half."""

from __future__ import annotations

import ctypes
import sys
from typing import Callable

_PAGE_BYTES = 2 << 20

_process = ctypes.PyDLL(None)
_callbacks: list[object] = []  # A callback must outlive the library's use of it.
_taken: dict[int, int] = {}  # The sizes that `take_memory` holds, by their addresses.


def is_loaded() -> bool:
    return hasattr(_process, "sweep_foreign_launches")


def foreign_launches() -> int:
    """How many kernels of Triton or of an extension have been launched."""
    return int(_process.sweep_foreign_launches())


def unmeasured_workspaces() -> int:
    """How many recurrent layers have been sized by a rule that no measurement backs."""
    return int(_process.sweep_unmeasured_workspaces())


def set_kernel_architecture(architecture: int) -> None:
    """Says which of the architectures that PyTorch was compiled for serves the GPU."""
    _process.sweep_set_kernel_architecture(architecture)


def set_sparse_products(count: int) -> None:
    """Says how many pairs of entries the next product of two sparse matrices multiplies."""
    _process.sweep_set_sparse_products(ctypes.c_size_t(count))


def synchronize() -> None:
    """Waits for the GPU, as an op does that reads a value back."""
    _process.cudaDeviceSynchronize()


def take_memory(size: int) -> int:
    """Takes this many bytes of the current GPU outside PyTorch's allocator, and returns their address."""
    address = ctypes.c_size_t()
    if _process.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(size)) != 0:
        raise sys.modules["torch"].cuda.OutOfMemoryError(f"CUDA out of memory: {size} bytes beside the allocator")
    _taken[address.value] = size + -size % _PAGE_BYTES
    return address.value


def give_back_memory(address: int) -> None:
    _process.cudaFree(ctypes.c_size_t(address))
    del _taken[address]


def taken_bytes() -> int:
    return sum(_taken.values())


def on_read_back(answer: Callable[[], int]) -> None:
    """Calls `answer` for each copy from the GPU to the host. A copy of one integer gets its result."""
    _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int64)(answer))
    _process.sweep_on_read_back(_callbacks[-1])
