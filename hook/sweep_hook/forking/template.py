"""The template's loop: it repeats the script's imports as trials report them, and forks when a trial asks."""

from __future__ import annotations

import contextlib
import gc
import importlib.machinery
import importlib.util
import os
import select
import signal
import socket
import sys
from typing import Any, Iterator, NoReturn

from .. import link
from . import fork, hazards, launch, linux, origins, preparations, request, script_imports
from .batch_reads import BatchReads
from .leftovers import Leftovers
from .preparations import Preparations
from .script_imports import Import

_POLL_SECONDS = 0.05
_OBJECTS_IN_A_LARGE_IMPORT = 20_000


class Template:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.requests = socket.socket(fileno=settings["socket"])
        self.requests.set_inheritable(False)
        self.worker_pid: int = settings["worker"]
        self.imports = script_imports.Reader(settings["imports"])
        self.done: set[tuple[str, ...]] = set()  # Each is a module and the names that were imported from it.
        self.preparations: dict[str, Preparations] = {}  # Those that each package was imported under.
        self.unsafe_modules: set[str] = set(settings["unsafe_packages"])
        # An import may depend on those before it. So after one is left out, the later ones of that trial are too.
        self.trials_left: set[str] = set()
        self.trials_past_leading_imports: set[str] = set()

        self.words_before_arguments = launch.words_before_arguments()
        self.first_folders = launch.first_import_folders()
        _check_start(self.first_folders)
        sys.path[:0] = self.first_folders
        self.leftovers = Leftovers()
        self.hazards = hazards.Hazards()
        self.batch_reads = BatchReads(lambda: _abandon("it read the script's arguments or the batch"))
        self.listener = origins.ImportListener(_abandon_if_users_module)
        sys.meta_path.insert(0, self.listener)

    def serve(self) -> None:
        """Returns only in a fork that has taken a trial's place."""
        while True:
            has_request, _, _ = select.select([self.requests], [], [], _POLL_SECONDS)
            for entry in iter(self.imports.next, None):
                self._consider(entry)
            if has_request and self._answer(request.receive(self.requests)):
                return

    def _consider(self, entry: Import) -> None:
        if entry.trial in self.trials_left or (entry.module, *entry.names) in self.done or _is_imported(entry):
            return
        if entry.module in self.unsafe_modules:
            self.trials_left.add(entry.trial)
        elif entry.surroundings is not None:
            needed = preparations.leading_to(entry.surroundings)
            if needed is None:
                self.trials_left.add(entry.trial)
            else:
                self._repeat(entry, needed)
        elif entry.trial not in self.trials_past_leading_imports:
            origin = _origin_of(entry.module)
            if origin == origins.USERS:
                self.trials_past_leading_imports.add(entry.trial)
            elif origin == origins.INSTALLED:
                self._repeat(entry, preparations.NONE)

    def _repeat(self, entry: Import, needed: Preparations) -> None:
        """An import cannot be undone. So a copy of this process stands by, and takes over if this one exits."""
        exit_signal, held_until_exit = os.pipe()
        standby_pid = os.fork()
        if standby_pid == 0:
            os.close(held_until_exit)
            self._stand_by(exit_signal, entry)
            return
        os.close(exit_signal)
        try:
            self._import(entry, needed, standby_pid)
        except BaseException as error:
            _abandon(repr(error))
        os.kill(standby_pid, signal.SIGKILL)
        os.waitpid(standby_pid, 0)
        os.close(held_until_exit)
        self.done.add((entry.module, *entry.names))
        if entry.surroundings is not None and "." not in entry.module:
            self.preparations[entry.module] = needed

    def _stand_by(self, exit_signal: int, entry: Import) -> None:
        """Returns as the template, once the process that made the import has exited."""
        importer_pid = os.getppid()
        # A program that the import has started may hold the pipe open.
        while not select.select([exit_signal], [], [], _POLL_SECONDS)[0] and os.getppid() == importer_pid:
            pass
        os.close(exit_signal)
        linux.die_with_worker(self.worker_pid)
        self.leftovers.discard()
        self.unsafe_modules.add(entry.module)
        self.trials_left.add(entry.trial)

    def _import(self, entry: Import, needed: Preparations, standby_pid: int) -> None:
        path = entry.surroundings["path"] if entry.surroundings else list(sys.path)
        self.hazards.before_import()
        with preparations.made(needed, path), _collecting_once():
            __import__(entry.module, fromlist=entry.names)
        hazard = self.hazards.after_import()
        if hazard is not None:
            _abandon(f"it {hazard}")
        if os.getcwd() != link.START_FOLDER or not self.batch_reads.are_arguments_unchanged():
            _abandon("it changed the working folder or the script's arguments")
        if linux.children() - {standby_pid}:
            _abandon("it left a process running")
        self.leftovers.collect()
        linux.name_libraries_by_path()

    def _answer(self, trial: request.Request) -> bool:
        """Returns True in the fork. If there is none, closing the trial's socket tells it to run the script itself."""
        if self.done and fork.can_stand_in_for(trial, self.words_before_arguments):
            self.leftovers.restore_files()
            template_pid, resident_bytes = os.getpid(), linux.resident_bytes()
            if _fork_for_worker():
                self._leave(trial)
                fork.take_place_of(trial, self.worker_pid)
                hazards.reseed()
                fork.report_ready(trial, template_pid, max(0, resident_bytes - linux.resident_bytes()))
                self.leftovers.hand_to_trial()
                preparations.expect(self.preparations, self.first_folders)
                return True
        for descriptor in trial.descriptors.values():
            os.close(descriptor)
        return False

    def _leave(self, trial: request.Request) -> None:
        """Takes back what only a template needs."""
        self.requests.close()
        self.hazards.is_watching = False
        self.batch_reads.stop(trial.command_line[len(self.words_before_arguments) :])
        sys.meta_path.remove(self.listener)
        del sys.path[: len(self.first_folders)]  # Python adds them again.


@contextlib.contextmanager
def _collecting_once() -> Iterator[None]:
    """The garbage collector takes a tenth of the time of a large import, and finds next to nothing."""
    usual = gc.get_threshold()
    postponed = (_OBJECTS_IN_A_LARGE_IMPORT * 1000, *usual[1:])
    gc.set_threshold(*postponed)
    yield
    if gc.get_threshold() == postponed:  # Otherwise the import has set its own.
        gc.set_threshold(*usual)
    if gc.get_count()[0] > _OBJECTS_IN_A_LARGE_IMPORT:  # Each fork would have to look at them.
        gc.collect()


def _is_imported(entry: Import) -> bool:
    """A lazy module would load a name that it is asked for, so this looks into its dictionary."""
    names = getattr(sys.modules.get(entry.module), "__dict__", ())
    return entry.module in sys.modules and all(
        name in names or f"{entry.module}.{name}" in sys.modules for name in entry.names
    )


def _check_start(first_folders: list[str]) -> None:
    """The modules that are loaded by now must be those that a fresh script would get."""
    if hazards.has_users_module(set(sys.modules)) or importlib.util.find_spec("usercustomize"):
        raise ImportError("the user's own code runs as Python starts")
    for name in [name for name in sys.modules if "." not in name and name != "__main__"]:
        spec = importlib.machinery.PathFinder.find_spec(name, first_folders)
        if spec is not None and spec.has_location:
            raise ImportError(f"the script has its own module {name}")


def _origin_of(module: str) -> str:
    """A module that cannot be found counts as the user's."""
    try:
        spec = importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):
        spec = None
    return origins.USERS if spec is None else origins.of_spec(spec)


def _abandon_if_users_module(spec: importlib.machinery.ModuleSpec) -> None:
    # A folder without `__init__.py` runs no code.
    if spec.has_location and origins.of_spec(spec) == origins.USERS:
        _abandon(f"it imported the user's {spec.name}")


def _abandon(what_it_did: str) -> NoReturn:
    """Ends the process that made an import. It must not raise, since the package could catch that."""
    with open(os.path.join(link.TRIAL_FOLDER, "abandoned"), "a") as notes:  # For someone who debugs sweep.
        notes.write(f"an import was left to the trials: {what_it_did}\n")
    os._exit(1)


def _fork_for_worker() -> bool:
    """Forks twice, so that the worker adopts the second fork and can wait for it. Returns True in that one."""
    middle_pid = os.fork()
    if middle_pid != 0:
        os.waitpid(middle_pid, 0)
        return False
    if os.fork() != 0:
        os._exit(0)
    return True
