"""The records of a run, which are kept as one list of entries in the order of time.

Some come from PyTorch's profiler and its allocator. The others are marks, which the hook adds as the script runs.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Tuple, Union

from ..observer import Event
from .sites import NO_SITE, Site

ObjectKey = Tuple[int, str]  # An object's id and the name of its class, since a later object may get the same id.
NodeKey = Tuple[int, int]  # The thread that created an autograd node, and the node's sequence number there.

# The owner of a block that belongs to no one parameter or module: a bucket of gradients, or a library's workspace.
SHARED_OWNER: ObjectKey = (0, "")


class Origin(NamedTuple):
    """The module that made an argument of an op, or the parameter that the argument belongs to."""

    bytes: int
    module: ObjectKey | None
    parameter: ObjectKey | None


@dataclass(eq=False)
class Op:
    """An op that Python or autograd called. The ops that it calls in turn count as part of it."""

    name: str
    is_tracked: bool = False  # Whether autograd was recording.
    site: Site = NO_SITE
    module: ObjectKey | None = None
    has_allocated: bool = False
    origins: list[Origin] | None = None  # If it runs outside any module: where its arguments come from.
    enclosing: Op | None = None  # The tracked op around it, such as a checkpoint or a custom autograd function.


@dataclass(eq=False)
class BackwardNode:
    """One run of an autograd node in a backward pass."""

    key: NodeKey


class NodeCreated(NamedTuple):
    """The entry's op started under this key. The last op that does so is the one that creates the node."""

    key: NodeKey


class TensorInfo(NamedTuple):
    """A tensor and the address of its storage. As a record, it is an argument of the entry's op."""

    address: int
    bytes: int
    shape: list[int]
    dtype: str


class LineMark(NamedTuple):
    """From here on, this is where the script is."""

    site: Site


class ModuleMark(NamedTuple):
    """From here on, this is the innermost module that is running."""

    module: ObjectKey | None


class TensorRole(NamedTuple):
    """Says that a tensor is a parameter, a gradient or optimizer state."""

    tensor: TensorInfo
    kind: str
    owner: ObjectKey  # The parameter or buffer that it belongs to.


class RolesMark(NamedTuple):
    """Which blocks are parameters, gradients and optimizer state now."""

    roles: list[TensorRole]


@dataclass
class PhaseEvent:
    """A mark: the training loop did something that may begin a phase. `phases.assign` decides whether it does."""

    event: Event
    step: int
    site: Site = NO_SITE  # The line that called `backward()`.
    history_positions: dict[int, int] = field(default_factory=dict)  # How long each GPU's history was then.
    phase: str | None = None


@dataclass
class MemoryChange:
    """An allocation, or a release if `bytes` is negative."""

    address: int
    bytes: int
    device: str
    # The allocator's own totals after the change. They are None if the profiler did not see it.
    total_allocated: int | None
    total_reserved: int | None
    requested_bytes: int | None = None  # The size before the allocator rounded it up.
    line: LineMark | None = None  # The line, if the allocator recorded one.

    def is_mapped(self) -> bool:
        """Whether it is a mapped file or shared memory, such as a loader's batch.

        The CPU's allocator does not count those. It reserves nothing itself, so reserved bytes tell them apart.
        """
        return self.device == "cpu" and bool(self.total_reserved)


@dataclass(eq=False)
class OutOfMemory:
    """The allocator had no room for a request."""

    requested_bytes: int | None = None
    line: LineMark | None = None


Mark = Union[LineMark, ModuleMark, RolesMark, PhaseEvent]
Record = Union[Mark, MemoryChange, OutOfMemory, NodeCreated, TensorInfo]


class Entry(NamedTuple):
    """A record, with the op and the backward node that were running then."""

    record: Record
    op: Op | None = None
    node: BackwardNode | None = None
