"""Lists of ops, which src/timing/record.rs puts a price on."""

from __future__ import annotations

import collections
from typing import Any

_descriptions: list[dict[str, Any]] = []  # Each op that differs from the others.
_indices: dict[str, int] = {}


class Record:
    """Stretches of ops, each with how often it runs."""

    def __init__(self) -> None:
        self._repeats: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._stretch: list[int] = []

    def add(self, description: dict[str, Any]) -> None:
        index = _indices.setdefault(repr(description), len(_descriptions))
        if index == len(_descriptions):
            _descriptions.append(description)
        self._stretch.append(index)

    def drop_last(self) -> None:
        del self._stretch[-1:]

    def end_stretch(self, repeats: int = 1) -> None:
        if self._stretch:
            self._repeats[tuple(self._stretch)] += repeats
            self._stretch = []

    def extend(self, other: Record, repeats: int = 1) -> None:
        self.end_stretch()
        other.end_stretch()
        for stretch, count in other._repeats.items():
            self._repeats[stretch] += count * repeats

    def count_ops(self) -> int:
        return len(self._stretch) + sum(len(stretch) * count for stretch, count in self._repeats.items())

    def as_json(self) -> dict[str, Any]:
        self.end_stretch()
        own: dict[int, int] = {}
        stretches = [
            {"ops": [own.setdefault(index, len(own)) for index in stretch], "repeats": repeats}
            for stretch, repeats in self._repeats.items()
        ]
        return {"ops": [_descriptions[index] for index in own], "stretches": stretches}
