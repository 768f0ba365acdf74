"""The saved state of a call: Python objects, NumPy arrays and random generators.

A diagnostic's `Journal` and each step under `watch` are built on this one class. They differ only
in how much they are willing to copy, and in how they treat the framework's own arrays.
"""

import mmap
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from edgewise._core.objects import Namespace, is_code
from edgewise._core.places import Place, walk
from edgewise._core.report import listed
from edgewise._core.undo import caches
from edgewise._core.undo.buffers import SavedArray, SavedMap
from edgewise._core.undo.generators import (
    GENERATOR_TYPES,
    GLOBAL_GENERATORS,
    Generator,
    generators_in,
)
from edgewise._core.undo.snapshot import Snapshot
from edgewise._core.undo.threads import OtherThreads
from edgewise._core.undo.walk import Walk

_BEYOND_A_SNAPSHOT = (np.ndarray, mmap.mmap, caches.CACHE, *GENERATOR_TYPES)
_MANY_RECORDS = 1000


class SavedState(Walk):
    def __init__(self, fn: Any, left_out: Iterable[Any] = ()) -> None:
        super().__init__(left_out)
        self.threads = OtherThreads(fn)
        # Where the paths in messages start, apart from variables.
        self.roots: list[tuple[Place, Any]] = []
        self.arrays: dict[int, SavedArray] = {}
        self.maps: dict[int, SavedMap] = {}
        self._generators: list[Generator] = []
        self._first_states: list[Any] = []
        self._generator_holders: set[int] = set()
        # The places that have been worked out, and how many objects had been found then.
        self._places: dict[bool, dict[int, Place]] = {}
        self._placed = (0, 0)
        for generator in GLOBAL_GENERATORS:
            self.add_generator(*generator)

    # Saving

    def add_roots(self, roots: list[tuple[Place, Any]]) -> None:
        self.roots += roots
        self.add(item for _, item in roots)

    def save_memory(self, found: list[Any]) -> Iterable[Any]:
        further = []
        for item in found:
            if not issubclass(type(item), _BEYOND_A_SNAPSHOT):
                continue
            if isinstance(item, np.ndarray):
                further += self._save_array(item)
            elif isinstance(item, mmap.mmap):
                if id(item) not in self.maps and not item.closed:
                    self.maps[id(item)] = SavedMap(item)
            elif id(item) not in self._generator_holders:
                self._generator_holders.add(id(item))
                for generator in generators_in(item):
                    self.add_generator(*generator)
                if caches.is_own_cache(item):
                    # Like a generator, it is set back after each run with no test for a change.
                    restore = partial(caches.remove_new_entries, item)
                    self.add_generator(partial(caches.held_by, item), restore)
        return further

    def _save_array(self, array: Any) -> list[Any]:
        """Saves a NumPy array, and returns the Python objects in it."""
        # A write may go through `view.base`. The base of a batch can be a whole dataset, though.
        if isinstance(array.base, np.ndarray):
            self._spare.append(array.base)
        if not array.flags.writeable:
            return SavedArray(array).objects() if array.dtype.hasobject else []
        if id(array) not in self.arrays:
            self.arrays[id(array)] = SavedArray(array)
        return self.arrays[id(array)].objects()

    def add_generator(self, get_state: Callable[[], Any], set_state: Callable[[Any], Any]) -> None:
        self._first_states.append(get_state())
        self._generators.append((get_state, set_state))

    def generators_now(self) -> Callable[[], None]:
        """A function that sets the random generators to where they are now."""
        return partial(self._set_generators, [get_state() for get_state, _ in self._generators])

    def _set_generators(self, states: list[Any]) -> None:
        # Last to first: of two states of one generator, the earlier counts.
        for (_, set_state), state in reversed([*zip(self._generators, states, strict=False)]):
            set_state(state)

    # Restoring

    def restore_generators(self) -> None:
        self._set_generators(self._first_states)

    def restore_objects(self, snapshots: list[Snapshot]) -> None:
        for snapshot in snapshots:
            snapshot.restore_attributes(partial(self.is_our_attribute, snapshot))
            if snapshot.has_its_contents():
                continue
            if self.threads.own_contents_of(snapshot.item, self):
                self.threads.restore_our_keys(snapshot, self)
            else:
                snapshot.restore_contents()

    def restore_memory(self) -> None:
        # Last to first, since a view may have been saved after a write to its base.
        buffers: list[SavedMap | SavedArray] = [*self.maps.values(), *self.arrays.values()]
        for saved in reversed(buffers):
            may_be_theirs = self.threads.used and not saved.is_current()
            if not (may_be_theirs and self.threads.own_contents_of(saved.item, self)):
                saved.restore()

    def changed_numpy_arrays(self) -> list[SavedArray]:
        return [saved for saved in self.arrays.values() if not saved.is_current()]

    def is_our_attribute(self, snapshot: Snapshot, name: str) -> bool:
        """Whether it was the run that changed an attribute, and not a compiler or a thread."""
        if self.threads.own_attribute(snapshot.item, name, self):
            return False
        if snapshot.kind is not Namespace:
            return True
        if name in snapshot.attributes:
            return name in self.stored or self.computes_names
        # torch.compile adds globals that its code needs for good, and so does an import.
        is_module = isinstance(vars(snapshot.item).get(name), ModuleType)
        return name in self.stored and not name.startswith("__") and not is_module

    def notes_on_threads(self) -> Iterator[str]:
        threads = self.threads
        if names := self.names_of(threads.kept.values()):
            yield (
                f"Another thread uses {listed(names)}, so changes to that data were attributed to "
                "the thread and kept. If your function assigns to the same data, those changes "
                "were kept too."
            )
        if names := self.names_of(threads.overruled.values()):
            yield (
                f"Another thread uses {listed(names)}, but does not appear to write there, so that "
                "data was restored. If that thread does change it, a change may have been lost."
            )
        if threads.mention("random", "rand", "randn", "randint", "sample"):
            yield (
                "The RNG state was restored while another thread was using it, so that thread may "
                "have generated the same random numbers twice."
            )

    # Naming

    def place_of(self, item: Any) -> Place | None:
        """The best path to an object, as things were when it was saved."""
        if self._placed != (len(self.found), len(self.unnamed)):
            self._placed, self._places = (len(self.found), len(self.unnamed)), {}
        if id(item) not in self.found:
            return None
        # A path that the code spells out is best. One through a dataset is slow to find.
        for goes_everywhere in (False, True):
            if goes_everywhere not in self._places:
                self._places[goes_everywhere] = self._all_places(goes_everywhere)
            if place := self._places[goes_everywhere].get(id(item)):
                return place
        return None

    def _all_places(self, goes_everywhere: bool) -> dict[int, Place]:
        def parts(item: Any) -> Iterable[tuple[str, Any]]:
            snapshot = self.snapshots.get(id(item))
            if not snapshot or (len(snapshot.values) > _MANY_RECORDS and not goes_everywhere):
                return ()
            held = [*snapshot.parts(), ("", snapshot.kind)]
            if goes_everywhere and id(item) in self.arrays:
                held += [("[…]", part) for part in self.arrays[id(item)].objects()]
            return [
                (step, part)
                for step, part in held
                if (id(part) in self.found if goes_everywhere else self.is_named(part))
            ]

        variables = [(Place(None, name, is_captured=True), x) for name, x in self.variables]
        starts = sorted([*self.roots, *variables], key=self.order_of_roots)
        return {id(item): place for place, item in walk(starts, parts)}

    def order_of_roots(self, root: tuple[Place, Any]) -> tuple[bool, ...]:
        """A weight is named after its model, which is callable, before any other holder."""
        place, item = root
        return place.is_captured, not callable(item)

    def names_of(self, items: Iterable[Any]) -> list[str]:
        """For a message, in the order of ``named_parameters``."""
        places = [self.place_of(item) or self._unplaced(item) for item in items]
        return list(dict.fromkeys(map(str, sorted(places, key=lambda place: place.rank))))

    def _unplaced(self, item: Any) -> Place:
        if id(item) in self.cell_names:
            name = self.cell_names[id(item)]
        elif isinstance(item, Namespace):
            name = f"the globals of {vars(item).get('__name__')}"
        else:
            name = item.__qualname__ if is_code(item) else f"a captured {type(item).__name__}"
        return Place(None, name, is_captured=True, rank=len(self.found))
