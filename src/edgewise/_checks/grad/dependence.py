"""Follows which inputs each array of a run was computed from."""

from collections.abc import Callable, Hashable, Iterable, Set
from typing import Any

import numpy as np

from edgewise._checks.grad.vectors import Leaf
from edgewise._core.ops import Op, Tags

Sources = frozenset[Hashable]


class Dependence:
    """An observer. A source is the `Leaf` of an input, or any other mark that an array is given."""

    def __init__(self, tags: Tags, carries_gradient: Callable[[Any], bool]) -> None:
        self._tags, self._carries_gradient = tags, carries_gradient
        # A tag is a number, which stands for one of these sets.
        self._sets: list[Sources] = [frozenset()]
        self._numbers: dict[Sources, int] = {frozenset(): 0}
        self._first_reads: dict[Hashable, int] = {}

    def __call__(self, op: Op) -> Any:
        by_operand = [self.of([operand]) for operand in op.read]
        for sources in by_operand:
            if len(sources) == 1:
                self._first_reads.setdefault(next(iter(sources)), len(self._first_reads))
        result = op.run()
        if not op.is_view:
            self.add(op.outputs(result), frozenset().union(*by_operand))
        return result

    def of(self, arrays: Iterable[Any]) -> Sources:
        numbers: set[int] = set()
        for array in filter(self._carries_gradient, arrays):
            # An array that was written in parts has a tag for each element.
            if (tag := self._tags.get(array, lambda _: 0)) is not None:
                numbers.update([tag] if isinstance(tag, int) else np.unique(tag).tolist())
        return frozenset().union(*(self._sets[number] for number in numbers))

    def add(self, arrays: Iterable[Any], sources: Set[Hashable]) -> None:
        for array in filter(self._carries_gradient, arrays):
            combined = self.of([array]).union(sources)
            if combined not in self._numbers:
                self._numbers[combined] = len(self._sets)
                self._sets.append(combined)
            self._tags.set(array, self._numbers[combined])

    def inputs_behind(self, array: Any) -> list[Leaf]:
        """Nearest first: the weights of a later layer are first read later."""
        leaves = [source for source in self.of([array]) if isinstance(source, Leaf)]
        unread = len(self._first_reads)
        return sorted(leaves, key=lambda leaf: (-self._first_reads.get(leaf, unread), leaf.start))
