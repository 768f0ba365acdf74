"""Pairs the gradients of the two sides, and the state that they change.

Arrays are paired by their paths or by their weights, and never by the values under test.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgewise._checks.divergence import weights
from edgewise._checks.divergence.pairs import Layout, Pair, as_it_is, with_axes
from edgewise._checks.divergence.sides import Side, Sides
from edgewise._checks.divergence.weights import Signature
from edgewise._core.dtypes import PRECISIONS, narrowest
from edgewise._core.layouts import axes_between
from edgewise._core.outputs import GRADIENT_OF, Output, Role, output_of
from edgewise._core.report import Unchecked, listed


def _without_variable(name: str) -> str:
    """Two copies of a model have the same paths, but for the variable that those start from."""
    return name.partition(".")[2]


class _Unpaired:
    """The outputs of one side and one role that have yet to be paired."""

    def __init__(self, side: Side, role: Role, dtype: str) -> None:
        self.side, self._dtype = side, dtype
        self.outputs = {n: x for n, x in side.record.values.items() if x.role == role}
        self.has_any = bool(self.outputs)
        self._sources = {id(output.source) for output in self.outputs.values()}
        self._signatures: dict[str, Signature | None] = {}

    def rounded(self, array: Any) -> NDArray[Any]:
        """As the side with the narrower weights has it."""
        backend = self.side.backend
        if backend.arrays.dtype_of(array) in PRECISIONS and backend.arrays.is_array(array):
            is_real = not backend.arrays.dtype_of(array).startswith("complex")
            array = backend.flow.rounded(array, self._dtype) if is_real else array
        return self.side.on_host(array)

    def weight(self, name: str) -> NDArray[Any] | None:
        """What the output is the gradient of, or what it was before the call."""
        output = self.outputs[name]
        if not self.side.backend.arrays.is_array(output.source):
            is_number = isinstance(output.source, int | float | np.ndarray | np.generic)
            if not is_number or np.asarray(output.source).dtype.kind not in "biufc":
                return None
        weight = self.rounded(output.source)
        return weight if weight.shape == output.item.shape else None

    def signature(self, name: str) -> Signature | None:
        if name not in self._signatures:
            weight = self.weight(name)
            self._signatures[name] = None if weight is None else weights.signature_of(weight)
        return self._signatures[name]

    def grouped(self, key: Callable[[str], Hashable]) -> dict[Hashable, list[str]]:
        """Each group is in the order in which the run first read the weights."""
        groups = defaultdict(list)
        for name in sorted(self.outputs, key=self._first_read):
            if (own := key(name)) is not None and own != "":
                groups[own].append(name)
        return groups

    def _first_read(self, name: str) -> int:
        return self._leaf_numbers.get(id(self.outputs[name].source), 0)

    @cached_property
    def _leaf_numbers(self) -> dict[int, int]:
        return {id(leaf.array): leaf.index for leaf in self.side.record.leaves[::-1] if leaf.name}

    @cached_property
    def only_read(self) -> dict[Hashable, Any]:
        """The arrays that the run read and that have no such output, by id and by signature."""
        found: dict[Hashable, Any] = {}
        for leaf in self.side.record.leaves:
            if leaf.array is not None and id(leaf.array) not in self._sources:
                found[id(leaf.array)] = leaf.array
                if leaf.is_telling:
                    found[weights.signature_of(self.rounded(leaf.array))] = leaf.array
        return found

    @cached_property
    def old_values(self) -> dict[str, list[Any]]:
        """By path, with and without its variable."""
        found, journal = defaultdict(list), self.side.journal
        for place, value in journal.old_values():
            if journal.is_array(value) or isinstance(value, int | float | str | None):
                name = str(place)
                if name not in self.side.record.values:
                    found[name].append(value)
                    found[f".{_without_variable(name)}"].append(value)
        found.pop(".", None)
        return found


class Changes:
    """Of one role. What no rule pairs is unchecked."""

    def __init__(self, sides: Sides, role: Role) -> None:
        dtypes = (x.dtype for own in sides.in_float64 for x in own.values() if x.role == role)
        dtype = narrowest(dtypes).name
        self._role, self._left = role, [_Unpaired(side, role, dtype) for side in sides]
        self._is_port = sides.reference.backend is not sides.candidate.backend
        self.pairs: list[Pair] = []
        self.notes: list[str] = []
        self._pair_by_path(needs_equal_weights=True)
        self._pair_by_weight()
        self._pair_by_path(needs_equal_weights=False)
        self._pair_fused()
        self._pair_with_unchanged()
        self._pair_in_order()

    @property
    def unchecked(self) -> Iterator[Unchecked]:
        verb = "computes" if self._role == "gradient" else "changes"
        for own in self._left:
            if own.outputs:
                reason = (
                    f"only the {own.side.name} {verb} it, and the other side has nothing with that "
                    "path or those weights. Return what should agree from both functions, and "
                    "create anything else inside them"
                )
                if self._role == "gradient":
                    reason = (
                        f"only the {own.side.name} {verb} it. Differentiate the same arrays on "
                        "both sides: set `requires_grad` in PyTorch, and pass them as arguments "
                        "in JAX"
                    )
                yield Unchecked(listed(list(own.outputs)), reason)

    def _add(self, pair: Pair) -> None:
        self.pairs.append(pair)
        for own, names in zip(self._left, pair.names, strict=True):
            for name in names:
                del own.outputs[name]

    def _groups(
        self, key: Callable[[_Unpaired, str], Hashable]
    ) -> list[tuple[list[str], list[str]]]:
        """Those that both sides have."""
        if not all(own.outputs for own in self._left):
            return []
        first, second = (own.grouped(lambda name, own=own: key(own, name)) for own in self._left)  # type: ignore[misc]
        return [(names, second[own]) for own, names in first.items() if own in second]

    def _layout(self, first: str, second: str, needs_equal_weights: bool) -> Layout | None:
        wanted, own = self._left[0].outputs[first], self._left[1].outputs[second]
        axes = axes_between(own.item.shape, wanted.item.shape)
        if needs_equal_weights and wanted.source is not own.source:
            a, b = self._left[0].weight(first), self._left[1].weight(second)
            axes = axes if a is None or b is None else weights.axes_that_fit(b, a)
        return None if axes is None else with_axes(axes, wanted.item.shape)

    def _pair_by_path(self, needs_equal_weights: bool) -> None:
        for key in (str, _without_variable):
            for firsts, seconds in self._groups(lambda _, name, key=key: key(name)):  # type: ignore[misc]
                if len(firsts) > 1 or len(seconds) > 1:
                    continue
                if layout := self._layout(firsts[0], seconds[0], needs_equal_weights):
                    self._add(Pair((firsts, seconds), self._role, (as_it_is, layout)))

    def _pair_by_weight(self) -> None:
        for firsts, seconds in self._groups(_Unpaired.signature):
            if len(firsts) != len(seconds):
                continue
            for first, second in zip(firsts, seconds, strict=True):
                if layout := self._layout(first, second, needs_equal_weights=True):
                    weight = np.asarray(self._left[0].weight(first))
                    # A square matrix of zeros may be stored either way round.
                    may_be_turned = weight.ndim > 1 and weights.is_constant(weight)
                    is_guess = len(firsts) > 1 or (self._is_port and may_be_turned)
                    layouts = as_it_is, layout
                    self._add(Pair(([first], [second]), self._role, layouts, is_guess=is_guess))
                else:
                    self._pair_joined([first], [second])

    def _pair_fused(self) -> None:
        """As where one side has three matrices for queries, keys and values, and the other one."""

        def kind(own: _Unpaired, name: str) -> Hashable:
            if (weight := own.weight(name)) is None or not weight.size:
                return None
            return float(weight.flat[0]) if weights.is_constant(weight) else "varied"

        for firsts, seconds in self._groups(kind):
            if not self._pair_joined(firsts, seconds):
                self._pair_with_parts(0, firsts, seconds)
                self._pair_with_parts(1, seconds, firsts)

    def _pair_with_parts(self, position: int, wholes: list[str], others: list[str]) -> None:
        own, other = self._left[position], self._left[1 - position]
        for name in (name for name in wholes if name in own.outputs):
            whole = np.unique(np.asarray(own.weight(name)))
            parts = [
                part
                for part in others
                if part in other.outputs
                if other.outputs[part].item.size < own.outputs[name].item.size
                if np.isin(np.asarray(other.weight(part)), whole).all()
            ]
            self._pair_joined(*([name], parts)[:: -1 if position else 1])

    def _pair_joined(self, firsts: list[str], seconds: list[str]) -> bool:
        groups = list(zip(self._left, (firsts, seconds), strict=True))
        first, second = (
            weights.joined_signature([own.signature(name) or (0, 0) for name in names])
            for own, names in groups
        )
        if first != second:
            return False
        one, other = (
            weights.by_value([np.asarray(own.weight(name)) for name in names])
            for own, names in groups
        )
        layouts = (one, other) if one and other else (weights.joined, weights.joined)
        self._add(Pair((firsts, seconds), self._role, layouts, has_places=False, is_guess=not one))
        return True

    def _pair_with_unchanged(self) -> None:
        """What one side updates and the other leaves as it is, differs."""
        for position, (own, other) in enumerate([self._left, self._left[::-1]]):
            constants = []
            for name, output in list(own.outputs.items()):
                array = other.only_read.get(id(output.source))
                array = other.only_read.get(own.signature(name)) if array is None else array
                if self._role == "state":
                    unchanged = self._unchanged(other, name, array)
                elif array is not None and self._is_port and own.side.backend.name == "jax":
                    # JAX has no `requires_grad`, so every input gets a gradient.
                    if not getattr(array, "requires_grad", False):
                        constants.append(name.removeprefix(GRADIENT_OF))
                        del own.outputs[name]
                        continue
                    unchanged = output._replace(item=np.zeros_like(output.item))
                else:
                    is_due = other.has_any and getattr(array, "requires_grad", False)
                    unchanged = output._replace(item=np.zeros_like(output.item)) if is_due else None
                if unchanged and unchanged.item.shape == output.item.shape:
                    names = ([name], []) if position == 0 else ([], [name])
                    self._add(Pair(names, self._role, unchanged=unchanged))
            if constants:
                self.notes.append(
                    f"The {other.side.name} asks for no gradient of {listed(constants)}, so none "
                    "is compared."
                )

    def _unchanged(self, other: _Unpaired, name: str, array: Any) -> Output | None:
        """What the other side has in that place, if it is the same array or has the same path."""
        found = [] if array is None else [array]
        for path in (name, f".{_without_variable(name)}"):
            found = found or other.old_values.get(path, [])
        if len(found) != 1:
            return None
        output = output_of(other.side.journal, "None" if found[0] is None else found[0], "state")
        return output._replace(item=other.side.on_host(output.item))

    def _pair_in_order(self) -> None:
        """Such as two caches that have other names, and were empty before."""
        first, second = (own.outputs for own in self._left)
        shapes = [[output.item.shape for output in own.values()] for own in (first, second)]
        if self._role == "state" and shapes[0] == shapes[1]:
            for one, other in list(zip(first, second, strict=True)):
                self._add(Pair(([one], [other]), self._role, is_guess=True))
