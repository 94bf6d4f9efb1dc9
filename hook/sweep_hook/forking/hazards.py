"""Finds what an import has done that a fork would lose, share between trials, or do otherwise than a fresh process."""

from __future__ import annotations

import ctypes
import os
import random
import sys
import time
from typing import Any, Callable, Iterator

from .. import link
from ..patching import on_import, wrap
from . import linux, origins

# The allocator in PyArrow has this thread, and does without it after a fork.
_HARMLESS_THREADS = {"jemalloc_bg_thd"}
_HARMLESS_FILES = {"/dev/null", "/dev/urandom"}
# A Mersenne Twister renews its words each time that it has given them all out.
_TWISTER_WORDS = 624
_MOST_RENEWALS = 16


class Hazards:
    def __init__(self) -> None:
        self.is_watching = True
        self.random_states: dict[str, tuple[int, ...]] = {}
        self.modules: set[str] = set()
        self.files: dict[int, str] = {}
        self.gpu_counts: dict[str | None, int] = {}  # By the value of CUDA_VISIBLE_DEVICES.
        on_import("numpy.random", lambda _: self._note_random_states())
        on_import("torch", self._attach_to_torch)

    def before_import(self) -> None:
        self.random_states = _random_states()
        self.modules = set(sys.modules)
        self.files = linux.open_files()

    def after_import(self) -> str | None:
        """What the import did that rules out a fork, if anything."""
        checks: dict[str, Callable[[], bool]] = {
            "started CUDA": _has_started_cuda,
            "asked about the emulated GPU, which is each trial's own": _has_used_emulated_gpu,
            "left a thread running": _has_threads_after_fork,
            # The CUDA driver keeps its devices open, so this notices it whichever library started it.
            "left a file open": self._has_opened_files,
            "mapped memory that forks would share": _has_shared_memory,
            "loaded the user's own code": lambda: has_users_module(set(sys.modules) - self.modules),
            "seeded a random generator": self._has_seeded,
        }
        return next((what for what, check in checks.items() if check()), None)

    def _has_opened_files(self) -> bool:
        return any(path not in _HARMLESS_FILES for _, path in linux.open_files().items() - self.files.items())

    def _has_seeded(self) -> bool:
        """A fork would lose the seed. Merely drawing does no harm, and transformers does that, by way of rich."""
        now = _random_states()
        return any(now[name] not in _later_states(state) for name, state in self.random_states.items())

    def _note_random_states(self) -> None:
        if self.is_watching:
            self.random_states = {**_random_states(), **self.random_states}

    def _attach_to_torch(self, torch: Any) -> None:
        """Many packages call `torch.cuda.is_available()` as they load. It starts CUDA, unless it asks NVML instead."""
        self._note_random_states()
        cuda = getattr(torch, "cuda", None)
        if self.is_watching:
            wrap(cuda, "_nvml_based_avail", lambda is_asked_for: self.is_watching or is_asked_for())
            wrap(cuda, "_device_count_nvml", self._count_gpus)

    def _count_gpus(self, ask_nvml: Callable[[], int]) -> int:
        """With some drivers NVML starts CUDA too, so a child process asks it. The count is -1 if NVML fails."""
        if not self.is_watching:
            return ask_nvml()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible not in self.gpu_counts:
            self.gpu_counts[visible] = _result_in_child(lambda: ask_nvml() + 1) - 1
        return self.gpu_counts[visible]


def has_users_module(names: set[str]) -> bool:
    modules = (sys.modules[name] for name in names if type(sys.modules[name]) is type(sys))
    files = (vars(module).get("__file__") for module in modules)
    return any(isinstance(file, str) and origins.of_file(file) == origins.USERS for file in files)


def reseed() -> None:
    """A fresh process has seeds of its own. Python itself gives `random` a new one in a fork."""
    if link.EMULATION is not None:
        from ..emulation import seeds

        return seeds.seed_all()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    if generator is not None:
        generator.seed()


def _random_states() -> dict[str, tuple[int, ...]]:
    """The words of each Mersenne Twister, and PyTorch's seed."""
    states = {"random": random.getstate()[1][:_TWISTER_WORDS]}
    numpy_state = getattr(sys.modules.get("numpy.random"), "get_state", None)
    if numpy_state is not None:
        states["numpy"] = tuple(numpy_state()[1].tolist())
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    if generator is not None:
        states["torch"] = (generator.initial_seed(),)
    return states


def _later_states(state: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The states that a generator goes through as up to 10,000 words are drawn from it. PyTorch's seed stays."""
    yield state
    if len(state) == _TWISTER_WORDS:
        twister = random.Random()
        twister.setstate((3, (*state, _TWISTER_WORDS), None))
        for _ in range(_MOST_RENEWALS):
            twister.getrandbits(32 * _TWISTER_WORDS)
            yield twister.getstate()[1][:_TWISTER_WORDS]


def _has_started_cuda() -> bool:
    """PyTorch marks a fork as bad if it had called the driver before, even only to count the GPUs."""
    torch = sys.modules.get("torch")
    is_bad_fork = getattr(getattr(torch, "_C", None), "_cuda_isInBadFork", bool)
    return not _result_in_child(lambda: not is_bad_fork())


def _has_used_emulated_gpu() -> bool:
    return bool(getattr(ctypes.PyDLL(None), "sweep_has_used_gpu", bool)())


def _result_in_child(function: Callable[[], int]) -> int:
    """Calls `function` in a fork. It must return a number below 256, and if it fails the result is 0."""
    pid = os.fork()
    if pid == 0:
        result = 0
        try:
            result = function()
        finally:
            os._exit(result)
    return os.WEXITSTATUS(os.waitpid(pid, 0)[1])


def _has_threads_after_fork() -> bool:
    """The check for CUDA has just forked. A pool that can bear a fork, such as OpenBLAS's, has then shut down."""
    for _ in range(10):
        if set(linux.thread_names()) <= _HARMLESS_THREADS:
            return False
        time.sleep(0.01)  # A thread that has been joined stays in /proc for a moment.
    return True


def _has_shared_memory() -> bool:
    return any(mapping.permissions in ("rw-s", "rwxs") for mapping in linux.mappings())
