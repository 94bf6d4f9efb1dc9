"""Replays a run's timeline into a ledger, and attributes each allocation to a kind, a module and a line."""

from __future__ import annotations

from ..observer import Event
from .ledger import Block, Ledger
from .sites import NO_SITE, Line, Site
from .timeline import (
    SHARED_OWNER,
    Entry,
    LineMark,
    MemoryChange,
    ModuleMark,
    NodeCreated,
    NodeKey,
    ObjectKey,
    Op,
    Origin,
    OutOfMemory,
    PhaseEvent,
    RolesMark,
    TensorInfo,
    TensorRole,
)

# Once this many forward ops are remembered, they are set aside, and those that were set aside before are forgotten.
_MAX_FORWARD_OPS = 20_000


class Replay:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.forward_ops: dict[NodeKey, Op] = {}  # The op that created each autograd node.
        self.earlier_forward_ops: dict[NodeKey, Op] = {}
        self.site = NO_SITE  # Where the script is. It is followed on the CPU only.
        self.backward_site: Site | None = None  # During a backward pass, where it was called.
        self.module: ObjectKey | None = None
        self.has_run_out = False
        self.failed_block: Block | None = None

    def apply(self, entry: Entry) -> None:
        record = entry.record
        if isinstance(record, TensorInfo):
            self._learn_argument(record, entry)
        elif isinstance(record, RolesMark):
            for role in record.roles:
                self._learn_role(role)
        elif self.has_run_out:
            # Nothing more is added, but the shapes and roles above still hold for the blocks that have lasted.
            if isinstance(record, MemoryChange):
                self.ledger.alive.pop(record.address, None)
        elif isinstance(record, MemoryChange):
            self._apply_change(record, entry)
        elif isinstance(record, LineMark):
            self.site = record.site
        elif isinstance(record, ModuleMark):
            self.module = record.module
        elif isinstance(record, NodeCreated) and entry.op is not None:
            self._remember_forward_op(record.key, entry.op, entry)
        elif isinstance(record, PhaseEvent):
            self._begin_span(record)

    def run_out(self, out_of_memory: OutOfMemory, entry: Entry) -> None:
        """Ends the history at this entry, for which there was no memory."""
        self.has_run_out = True
        if out_of_memory.requested_bytes is not None:
            request = MemoryChange(0, out_of_memory.requested_bytes, "", None, None, line=out_of_memory.line)
            self.failed_block = self._new_block(request, entry)

    def run_out_at_peak(self) -> None:
        """Resident memory passed its cap at the tensors' peak or before it, so the history ends at that peak."""
        self.has_run_out = True
        self.ledger.rewind_to_peak()

    def _begin_span(self, event: PhaseEvent) -> None:
        self.ledger.begin_span(event)
        self.backward_site = event.site if event.event is Event.BACKWARD_START else None
        if self.backward_site is None and len(self.forward_ops) > _MAX_FORWARD_OPS:
            self.earlier_forward_ops, self.forward_ops = self.forward_ops, {}

    def _learn_argument(self, tensor: TensorInfo, entry: Entry) -> None:
        block, op = self.ledger.alive.get(tensor.address), entry.op
        if block is None:
            return
        if block.requested_bytes == tensor.bytes and not block.is_shape_final:
            block.tensor = tensor
            block.is_shape_final = op is None or op is not block.op
        is_outside_modules = self.module is None and entry.node is None
        has_origin = block.module is not None or block.parameter is not None
        if op is not None and op is not block.op and is_outside_modules and has_origin:
            if op.origins is None:
                op.origins = []
            op.origins.append(Origin(tensor.bytes, block.module, block.parameter))
            op.module = op.module or block.module

    def _learn_role(self, role: TensorRole) -> None:
        block = self.ledger.alive.get(role.tensor.address)
        if block is None:
            return
        block.kind, block.has_role = role.kind, True
        if block.requested_bytes == role.tensor.bytes:
            block.parameter = role.owner
            block.tensor, block.is_shape_final = role.tensor, True
        else:  # The tensor is a part of a bucket.
            block.parameter = SHARED_OWNER

    def _remember_forward_op(self, key: NodeKey, op: Op, entry: Entry) -> None:
        self.forward_ops[key] = op
        site, module = self._attribute(None, entry)
        op.module = module or op.module
        if op.site == NO_SITE and self.site != NO_SITE:  # On a GPU the op gets its line from its allocations instead.
            op.site = site

    def _apply_change(self, change: MemoryChange, entry: Entry) -> None:
        ledger = self.ledger
        known = ledger.alive.pop(change.address, None)
        if change.bytes > 0:
            self._allocate(change, entry, previous=known)
        elif known is not None:
            self._free(change, entry, known)
        elif change.total_allocated:  # Another thread allocated it, unseen.
            ledger.reconcile(change.total_allocated)
        else:  # It is mapped memory, which is not counted.
            return
        ledger.reserved_bytes = change.total_reserved or ledger.reserved_bytes
        ledger.set_allocated(ledger.block_bytes if change.total_allocated is None else change.total_allocated)

    def _allocate(self, change: MemoryChange, entry: Entry, previous: Block | None) -> None:
        ledger = self.ledger
        if previous is not None:  # Another thread must have freed the block that had this address.
            ledger.free(previous)
        if change.total_allocated is not None:
            ledger.reconcile(change.total_allocated - change.bytes)
        block = self._new_block(change, entry)
        ledger.alive[change.address] = block
        ledger.allocate(block)
        if change.total_allocated is None:
            ledger.unsure_blocks.append(block)

    def _free(self, change: MemoryChange, entry: Entry, block: Block) -> None:
        if change.total_allocated is not None:
            self.ledger.reconcile(change.total_allocated - change.bytes)
        lived_in_one_op = block.op is not None and block.op is entry.op
        if lived_in_one_op and not block.has_role:
            block.kind = "scratch"
        site, _ = self._attribute(change.line, entry)
        self.ledger.free(block, site)

    def _new_block(self, change: MemoryChange, entry: Entry) -> Block:
        requested_bytes = change.requested_bytes or change.bytes
        is_from_another_thread = change.address != 0 and change.total_allocated is None
        if is_from_another_thread:
            site = change.line.site if change.line else NO_SITE
            return Block(change.bytes, requested_bytes, self.ledger.span, "other", site)

        site, module = self._attribute(change.line, entry)
        block = Block(change.bytes, requested_bytes, self.ledger.span, self._kind_of_new_block(entry), site, module)
        op = block.op = entry.op
        if op is not None:
            block.is_first_of_its_op = not op.has_allocated
            op.has_allocated = True
            for each in (op, op.enclosing):
                if each is not None and each.site == NO_SITE:
                    each.site = site
            if op.origins:
                _, block.module, block.parameter = _take_origin(op.origins, requested_bytes)
        return block

    def _kind_of_new_block(self, entry: Entry) -> str | None:
        if entry.node is None and self.backward_site is None:
            return None
        # Autograd records an op inside a backward pass when a checkpoint recomputes its activations.
        return "activation" if entry.op is not None and entry.op.is_tracked else "gradient"

    def _attribute(self, recorded_line: LineMark | None, entry: Entry) -> tuple[Site, ObjectKey | None]:
        """The site and the module that an entry is attributed to.

        A backward node that runs no Python code of its own gets those of the forward op that created it. If that op is
        not known, it gets the site that called `backward()`.
        """
        site = recorded_line.site if recorded_line else self.site
        caller = self.backward_site or NO_SITE
        key = entry.node.key if entry.node else None
        forward_op = None if key is None else self.forward_ops.get(key) or self.earlier_forward_ops.get(key)
        if forward_op is None:
            return (caller if site == NO_SITE else site), self.module
        forward = caller if forward_op.site == NO_SITE else forward_op.site
        site = Site(
            _own_line(site.user, caller.user) or forward.user,
            _own_line(site.library, caller.library) or forward.library,
        )
        is_recomputed = entry.op is not None and entry.op.is_tracked and self.module is not None
        return site, self.module if is_recomputed else forward_op.module


def _own_line(line: Line | None, backward_caller: Line | None) -> Line | None:
    """The line that called `backward()` is on the stack throughout the pass, and so says nothing about a node."""
    return None if line == backward_caller else line


def _take_origin(origins: list[Origin], requested_bytes: int) -> Origin:
    """A block that is made outside any module, by a loss or an optimizer, goes with an argument of its op.

    That is the first argument of the same size that no other block has taken, since an optimizer's op may work on a
    list of all parameters. If there is none, it is the largest argument.
    """
    for index, origin in enumerate(origins):
        if origin.bytes == requested_bytes:
            return origins.pop(index) if len(origins) > 1 else origin
    return max(origins, key=lambda origin: origin.bytes)
