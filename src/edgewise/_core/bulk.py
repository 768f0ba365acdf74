"""Datasets and other bulk data, which a step reads a little of and seldom edits.

Saving all of it would cost more than the step. So a record is saved when it is passed to a function
or returned from one, and the whole only for code that edits it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgewise._core.objects import ATOMS, attributes, contents

# Saving this many objects, or this many bytes of a NumPy array, takes some tens of milliseconds.
_MANY_OBJECTS, _MANY_BYTES = 20_000, 2**23
# A shorter container is no dataset: its first item says little about the others.
_MANY_RECORDS = 100


def is_bulky(item: Any, values: list[Any]) -> bool:
    if isinstance(item, np.ndarray):
        return item.nbytes > _MANY_BYTES
    if len(values) < _MANY_RECORDS:
        return False
    # The first record stands for all of them.
    fields = contents(values[0])[1] or attributes(values[0])
    return len(values) * (1 + len(fields)) > _MANY_OBJECTS


@dataclass
class Bulk:
    # Of the attribute or variable that holds it.
    name: str
    item: Any
    # Its records. A NumPy array has none.
    values: list[Any]

    def is_among(self, items: list[Any]) -> bool:
        """Itself, or a view of it."""
        bases = (item.base for item in items if type(item) is np.ndarray)
        return any(item is self.item for item in (*items, *bases))

    def records_in(self, items: list[Any]) -> Iterator[Any]:
        """Its records among `items`, and in the batches among them."""
        batches = [item for item in items if type(item) in (list, tuple) and item is not self.item]
        for item in (*items, *(record for batch in batches for record in batch[:_MANY_OBJECTS])):
            if self.values and type(item) not in ATOMS:
                position = self._ids.searchsorted(id(item))
                if position < len(self._ids) and self._ids[position] == id(item):
                    yield item

    @cached_property
    def _ids(self) -> NDArray[np.int64]:
        # A tenth of the size of a set.
        return np.sort(np.fromiter(map(id, self.values), np.int64, len(self.values)))
