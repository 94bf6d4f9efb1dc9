"""Counts the autograd graphs that outlive their step, as `total += loss` makes them do, and finds the line.

A backward pass frees a graph's tensors but not its nodes. Those take a few hundred bytes of host memory each, which no
allocator of tensors sees. So each graph gets a tag, which is freed with it, and the live tags are counted.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import gc
import weakref
from typing import Any

from . import autograd_graph
from .line_tracer import LineTracer
from .sites import Line, Site

_TAG_KEY = "sweep"
# The line is looked for at this step, and again each time that the number of steps has doubled.
_FIRST_SEARCH_STEP = 4
_REMEMBERED_STEPS = 4


class _Tag:
    def __init__(self, step: int) -> None:
        self.step = step


class KeptGraphs:
    def __init__(self, torch: Any, lines: LineTracer) -> None:
        self.torch = torch
        self.lines = lines
        self.step = 1
        self.tags: weakref.WeakSet[_Tag] = weakref.WeakSet()
        self.count = 0  # The graphs of earlier steps that were alive after the last step.
        self.next_search_step = _FIRST_SEARCH_STEP
        self.line: Line | None = None  # The line that made the tensor through which most of them are kept.
        # For each of the last steps: the lines that ran, by the number of the first autograd node that each could make.
        self.node_lines: collections.deque[dict[int, Line | None]] = collections.deque(maxlen=_REMEMBERED_STEPS)

    def tag(self, nodes: list[Any]) -> None:
        """Tags the nodes whose only inputs are parameters. Any part of the graph that is kept leads to one of them."""
        tag = _Tag(self.step)
        self.tags.add(tag)
        for node in filter(_has_only_parameters, nodes):
            node.metadata.setdefault(_TAG_KEY, tag)

    def end_step(self) -> None:
        """Call it after a garbage collection."""
        count = sum(tag.step < self.step for tag in self.tags)
        if count > self.count:
            if not self.node_lines:
                self._follow_lines()
            elif self.step >= self.next_search_step:
                self.next_search_step = 2 * self.step
                self.line = self._find_line() or self.line
        if self.node_lines:
            self.node_lines.append({})
            self._note_line(self.lines.site)
        self.count = count
        self.step += 1

    def _follow_lines(self) -> None:
        """This begins only once a graph has been kept, since it slows the script down."""
        self.node_lines.append({})
        self.lines.site_listeners.append(self._note_line)
        if not self.lines.is_running:
            self.lines.start()

    def _note_line(self, site: Site) -> None:
        self.node_lines[-1][self.torch._C._autograd._get_sequence_nr()] = site.user

    def _find_line(self) -> Line | None:
        line_of_number = {number: line for step in self.node_lines for number, line in step.items()}
        numbers = sorted(line_of_number)
        nodes_by_line = collections.defaultdict(list)
        for node in self._nodes_of_live_tensors():
            index = bisect.bisect_right(numbers, node._sequence_nr()) - 1
            line = line_of_number[numbers[index]] if index >= 0 else None
            if line is not None:
                nodes_by_line[line].append(node)
        kept_counts = {line: self._count_earlier_graphs(nodes) for line, nodes in nodes_by_line.items()}
        return max((line for line, count in kept_counts.items() if count), key=kept_counts.__getitem__, default=None)

    def _nodes_of_live_tensors(self) -> list[Any]:
        gc.unfreeze()  # Frozen objects are not listed, and a running total is older than the first step.
        nodes = []
        for value in gc.get_objects():
            if issubclass(type(value), self.torch.Tensor):
                with contextlib.suppress(RuntimeError):  # A view whose base was changed in place may raise.
                    nodes.append(value.grad_fn)
        return [node for node in nodes if node is not None]

    def _count_earlier_graphs(self, roots: list[Any]) -> int:
        # Asking a node for its metadata creates it, so only those that may have a tag are asked.
        tags = {node.metadata.get(_TAG_KEY) for node in autograd_graph.nodes(roots) if _has_only_parameters(node)}
        return sum(tag is not None and tag.step < self.step for tag in tags)


def _has_only_parameters(node: Any) -> bool:
    inputs = autograd_graph.inputs_of(node)
    return bool(inputs) and not any(autograd_graph.inputs_of(source) for source in inputs)
