"""The gradients or the changed state of one side, with what can tell their counterparts."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgewise._checks.divergence import weights
from edgewise._checks.divergence.sides import Side
from edgewise._checks.divergence.weights import Signature
from edgewise._core.dtypes import PRECISIONS
from edgewise._core.outputs import Output, Role, output_of


def without_variable(name: str) -> str:
    """Two copies of a model have the same paths, but for the variable that those start from."""
    return name.partition(".")[2]


class Unpaired:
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
                    found[f".{without_variable(name)}"].append(value)
        found.pop(".", None)
        return found

    def unchanged(self, name: str, array: Any) -> Output | None:
        """What this side has where the other has changed `name`: that array, or that path."""
        found = [] if array is None else [array]
        for path in (name, f".{without_variable(name)}"):
            found = found or self.old_values.get(path, [])
        if len(found) != 1:
            return None
        output = output_of(self.side.journal, "None" if found[0] is None else found[0], "state")
        return output._replace(item=self.side.on_host(output.item))
