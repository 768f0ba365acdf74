"""The Python state of one step, saved with the diagnostics' own walk, but on a small budget.

A diagnostic refuses data that it cannot save. A watched run must go on and stay fast, so what is
too large is passed over here, and the error names it. The walk starts afresh at each step, so that
nothing is kept alive from one step to the next.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from edgewise._core.objects import traits
from edgewise._core.undo import sizes
from edgewise._core.undo.buffers import SavedArray, SavedMap
from edgewise._core.undo.snapshot import Snapshot
from edgewise._core.undo.state import SavedState

# Saving this many objects of one container takes about a millisecond. So does copying this many
# bytes, which is the budget for all arrays and long lists together.
_MOST_OBJECTS, _MOST_BYTES = 1000, 2**22
_MOST_ITEMS = 20_000


class StepState(SavedState):
    """A subclass for each framework says which classes are that framework's own."""

    spare_bytes = 100 * sizes.OBJECT_BYTES

    def __init__(self, fn: Any, left_out: Iterable[Any]) -> None:
        super().__init__(fn, left_out)
        # The framework's arrays, and the other objects by their class.
        self.leaves: list[Any] = []
        self.instances: dict[type, list[Any]] = {}
        # What was passed over, with the length that it had, which is enough to undo an `append`.
        self.too_large: list[tuple[Any, int]] = []
        self._bytes_left = _MOST_BYTES

    @classmethod
    def holds_weights(cls, container: Any, first: Any) -> bool:
        """Whether a long container is part of a model, given its first item."""
        raise NotImplementedError

    def admits(self, item: Any) -> bool:
        if any(self.holds_weights(item, first) for first in sizes.first_items(item, 1)):
            return True
        size, length = sizes.size_of(item), sizes.length_of(item)
        is_long = size.objects > _MOST_OBJECTS or length > _MOST_ITEMS
        if is_long or size.nbytes > self._bytes_left:
            self.too_large.append((item, length))
            if 0 < length <= _MOST_ITEMS:
                # Which items it has is cheap to save, unlike what is in them.
                self.snapshots[id(item)] = Snapshot(item)
            return False
        # An array that is read-only takes nothing, and short lists must not be starved.
        self._bytes_left = max(self._bytes_left - sizes.own_bytes(item), _MOST_BYTES // 64)
        return True

    def save_memory(self, found: list[Any]) -> Iterable[Any]:
        for item in found:
            kind = type(item)
            if kind not in self.instances:
                self.instances[kind] = self.leaves if self.is_leaf(kind) else []
            self.instances[kind].append(item)
        return super().save_memory(found)

    def instances_of(self, base: type) -> list[Any]:
        """Only those that the step's code names."""
        found = [x for kind, own in self.instances.items() if issubclass(kind, base) for x in own]
        return list({id(x): x for x in found if id(x) not in self.unnamed}.values())

    def appended(self) -> list[tuple[Any, Any]]:
        """Each item that the step added to a list that was too long to copy, after that list."""
        lists = [
            (x, length) for x, length in self.too_large if type(x) is list and length > _MOST_ITEMS
        ]
        return [(item, value) for item, length in lists for value in item[length:]]

    def restore(self) -> None:
        self.restore_objects(self.changed())
        self.restore_memory()
        self.restore_generators()
        for item, length in self.too_large:
            container = traits(type(item)).container
            has_grown = container not in (None, set) and sizes.length_of(item) > length
            if has_grown and not self.threads.own_contents_of(item, self):
                while container.__len__(item) > length:
                    getattr(container, "popitem", container.pop)(item)

    def prepare_redo(self, redo: ExitStack) -> None:
        """Adds to `redo` what brings back the state of this moment, after `restore`."""
        grown = [item for item, length in self.too_large if sizes.length_of(item) > length]
        touched = [*(snapshot.item for snapshot in self.changed()), *grown]
        redo.callback(self.restore_objects, list(map(Snapshot, touched)))
        redo.callback(self.generators_now())
        for saved in self.changed_numpy_arrays():
            redo.callback(SavedArray(saved.item).restore)
        for mapped in (saved.item for saved in self.maps.values() if not saved.item.closed):
            redo.callback(SavedMap(mapped).restore)
