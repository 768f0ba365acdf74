"""The Python state of a training step, saved before each step of a long run.

The journal follows a run with a profile hook, which is too slow to leave on. This walks from the
step and its arguments instead, and makes a shallow copy of each object on the way. It walks afresh
each time, so that nothing is kept alive from one step to the next.
"""

import random
from collections import OrderedDict
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import lru_cache, partial
from operator import is_
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from edgewise._core import objects
from edgewise._core.bytecode import mentions
from edgewise._core.iterators import Replay
from edgewise._core.journal import GLOBAL_GENERATORS, Generator, generator_of
from edgewise._core.location import is_library, is_own
from edgewise._core.objects import ATOMS, Snapshot, traits
from edgewise._core.places import Place, walk

# A container with this many items and this many objects in all is data. Its items are not opened.
_MANY_ITEMS, _MANY_OBJECTS = 100, 1000
# Of a longer one only the length is kept, which is enough to take back an `append`.
_TOO_MANY_TO_COPY = 20_000
# For all NumPy arrays together. Copying them takes about a millisecond.
_NUMPY_BYTES = 2**22


class _Way(Enum):
    """How the objects of one class are opened."""

    # The backend saves it, or it is a generator or an array of NumPy's.
    LEAF = auto()
    # All of its state is in its `__dict__`.
    PLAIN = auto()
    WHOLE = auto()
    # Of the user's own class: only the attributes that the step's code names.
    NAMED = auto()
    # Only what it wraps.
    WRAPPER = auto()
    CODE = auto()
    ITERATOR = auto()


class Walker:
    """What is learned once about classes and code. A backend says which classes are its own."""

    def __init__(self) -> None:
        self.ways: dict[type, _Way] = {}
        self.names = {"__wrapped__"}
        self.stored: set[str] = set()
        self.computes_names = False
        self._entered: dict[int, CodeType] = {}

    def is_leaf(self, kind: type) -> bool:
        raise NotImplementedError

    def is_read_whole(self, kind: type) -> bool:
        """Whether the framework works on the attributes of such objects."""
        raise NotImplementedError

    def holds_weights(self, container: Any, first: Any) -> bool:
        """Whether a long container is part of a model, given its first item."""
        raise NotImplementedError

    def learn(self, kind: type) -> _Way:
        own = traits(kind)
        is_private = is_library(kind.__module__) and "._" in str(kind.__module__)
        if self.is_leaf(kind) or issubclass(kind, _NUMPY_AND_RANDOM):
            way = _Way.LEAF
        elif issubclass(kind, type | ModuleType | FunctionType):
            way = _Way.CODE
        elif own.is_iterator and kind is not Replay:
            way = _Way.ITERATOR
        elif self.is_read_whole(kind) or own.container:
            way = _Way.WHOLE
        elif own.is_left_alone or is_private or not (own.has_dict or own.slots):
            way = _Way.WRAPPER
        else:
            way = _Way.NAMED if _is_all_own(kind) else _Way.WHOLE
        is_plain = own.has_dict and not (own.slots or own.container or kind.__module__ in _WRAPS)
        self.ways[kind] = _Way.PLAIN if way is _Way.WHOLE and is_plain else way
        return self.ways[kind]

    def enter(self, code: CodeType) -> None:
        if id(code) not in self._entered:
            self._entered[id(code)], mentioned = code, mentions(code)
            self.names |= mentioned.names
            self.stored |= mentioned.stored
            self.computes_names |= bool(mentioned.computed)

    def is_named(self, name: str) -> bool:
        return self.computes_names or name in self.names


_NUMPY_AND_RANDOM = (
    *(np.ndarray, np.generic, np.random.Generator, np.random.BitGenerator),
    *(np.random.RandomState, random.Random),
)
# Their objects hold more than their attributes show.
_WRAPS = ("functools", "builtins")


class Checkpoint:
    """Saves all that is reached from some roots, but for `left_out` and what only they lead to."""

    def __init__(self, walker: Walker, left_out: Iterable[Any] = ()) -> None:
        self._walker, self._left_out = walker, {id(item): item for item in left_out}
        self.seen: dict[int, Any] = dict(self._left_out)
        # What the backend must save, and the objects that it may want to know of, by class.
        self.leaves: list[Any] = []
        self.instances: dict[type, list[Any]] = {}
        self.has_iterator = False
        self._roots: list[tuple[Place, Any]] = []
        self._variables: list[tuple[str, Any]] = []
        self._empty: list[Any] = []
        self._dicts: list[tuple[Any, dict[Any, Any]]] = []
        self._undo: list[Callable[[], object]] = []
        self._room = _NUMPY_BYTES
        self.generators: list[Generator] = []
        for generator in GLOBAL_GENERATORS:
            self.add_generator(generator)

    def add_generator(self, generator: Generator) -> None:
        get_state, set_state = generator
        self.generators.append(generator)
        self._undo.append(partial(set_state, get_state()))

    def add(self, roots: list[tuple[Place, Any]], nameless: Iterable[Any] = ()) -> None:
        self._roots += roots
        walker, stack = self._walker, [*nameless, *(item for _, item in roots)]
        # Attributes that no code has named so far, though code that is met later may.
        waiting: list[tuple[str, Any]] = []
        while stack:
            self._walk(stack, waiting)
            stack = [item for name, item in waiting if walker.is_named(name)]
            waiting = [pair for pair in waiting if not walker.is_named(pair[0])]

    def _walk(self, stack: list[Any], waiting: list[tuple[str, Any]]) -> None:
        # This runs for every object of a model at every step, so the common cases come first.
        seen, ways, empty, dicts = self.seen, self._walker.ways, self._empty, self._dicts
        plain, leaf = _Way.PLAIN, _Way.LEAF
        while stack:
            item = stack.pop()
            kind = type(item)
            if kind in ATOMS:
                continue
            is_dict = kind is OrderedDict or kind is dict
            if (is_dict or kind is set or kind is list) and not item:
                empty.append(item)
                continue
            if id(item) in seen:
                continue
            seen[id(item)] = item
            if is_dict and len(item) < _MANY_ITEMS:
                dicts.append((item, item.copy()))
                stack += item.values()
            elif (way := ways.get(kind) or self._walker.learn(kind)) is leaf:
                if issubclass(kind, _NUMPY_AND_RANDOM):
                    self._save_numpy_or_random(item)
                else:
                    self.leaves.append(item)
            elif way is plain:
                names = object.__getattribute__(item, "__dict__")
                dicts.append((names, names.copy()))
                stack += names.values()
                stack.append(kind)
                self.instances.setdefault(kind, []).append(item)
            else:
                stack += self._open(item, way, waiting)

    def _open(self, item: Any, way: _Way, waiting: list[tuple[str, Any]]) -> list[Any]:
        kind: type = type(item)
        if way is _Way.CODE:
            return self._open_code(item, waiting)
        if way is _Way.ITERATOR:
            self.has_iterator = True
            return []
        if way is _Way.WRAPPER:
            return [*objects.wrapped(item), objects.attributes(item).get("__wrapped__")]
        container = traits(kind).container
        if container and (length := container.__len__(item)) > _TOO_MANY_TO_COPY:
            self._undo.append(partial(_shorten, item, container, length))
            return []
        snapshot = Snapshot(item)
        is_named = self._walker.is_named if way is _Way.NAMED else _always
        self._undo.append(partial(snapshot.restore, is_named))
        if way is _Way.NAMED:
            waiting += snapshot.attributes.items()
            return [kind]
        self.instances.setdefault(kind, []).append(item)
        values = [] if self._is_data(item, snapshot.values) else snapshot.values
        return [*values, *snapshot.attributes.values(), *objects.wrapped(item), kind]

    def _is_data(self, container: Any, values: list[Any]) -> bool:
        if len(values) < _MANY_ITEMS or self._walker.holds_weights(container, values[0]):
            return False
        fields = objects.contents(values[0])[1] or objects.attributes(values[0])
        return len(values) * (1 + len(fields)) > _MANY_OBJECTS

    def _open_code(self, item: Any, waiting: list[tuple[str, Any]]) -> list[Any]:
        if type(item) is FunctionType:
            return self._open_function(item)
        if not _is_own(item):
            return []
        if isinstance(item, ModuleType):
            self._save_globals(vars(item), self._walker.stored)
            waiting += vars(item).items()
            return []
        snapshot = Snapshot(item)
        self._undo.append(partial(snapshot.restore, self._walker.stored.__contains__))
        # Python calls a special method by itself, and a base class of a package may call any.
        is_extension = not _is_all_own(item)
        found = list(item.__bases__)
        for name, value in snapshot.attributes.items():
            if name != "__init__" and callable(value) and (is_extension or name.endswith("__")):
                found.append(value)
            else:
                waiting.append((name, value))
        return found

    def _open_function(self, function: FunctionType) -> list[Any]:
        is_users = is_own(function.__code__.co_filename)
        found = []
        for name, held in objects.variables(function):
            value = (
                objects.attributes(held).get("cell_contents") if type(held) is CellType else held
            )
            # What a package's wrapper closes over is what it wraps, or else a cache.
            if is_users or type(value) not in (dict, list, set):
                found.append((name, value))
            if is_users and type(held) is CellType:
                self._undo.append(partial(Snapshot(held).restore, _always))
        if is_users:
            self._walker.enter(function.__code__)
            mentioned, names = mentions(function.__code__), function.__globals__
            self._save_globals(names, mentioned.stored)
            found += [(name, names[name]) for name in sorted(mentioned.names) if name in names]
        self._variables += found
        return [*(value for _, value in found), vars(function)]

    def _save_globals(self, names: dict[str, Any], stored: Iterable[str]) -> None:
        self._undo.append(partial(names.update, {n: names[n] for n in stored if n in names}))

    def _save_numpy_or_random(self, item: Any) -> None:
        if generator := generator_of(getattr(item, "bit_generator", item)):
            self.add_generator(generator)
        elif type(item) is np.ndarray and item.flags.writeable and item.nbytes <= self._room:
            self._room -= item.nbytes
            self._undo.append(partial(np.copyto, item, item.copy()))

    def instances_of(self, base: type) -> list[Any]:
        return [
            x for kind, found in self.instances.items() if issubclass(kind, base) for x in found
        ]

    def restore(self) -> None:
        # Last to first: of two copies of one thing, the earlier counts.
        for undo in reversed(self._undo):
            undo()
        for item, copy in reversed(self._dicts):
            if list(map(id, item)) != list(map(id, copy)):
                item.clear()
            if not item or not all(map(is_, item.values(), copy.values())):
                item.update(copy)
        for item in self._empty:
            item.clear()
        for kind, found in self.instances.items():
            # A lazy module changes its class in its first call.
            for item in (item for item in found if type(item) is not kind):
                object.__setattr__(item, "__class__", kind)

    def names_of(self, items: Iterable[Any]) -> list[str]:
        """For a message, in the order of ``named_parameters``. Only after `restore`."""

        def parts(item: Any) -> list[tuple[str, Any]]:
            if id(item) in self._left_out or objects.is_code(item):
                return []
            return [(step, x) for step, x in Snapshot(item).parts() if id(x) in self.seen]

        variables = [(Place(None, name), value) for name, value in self._variables]
        starts = sorted(self._roots + variables, key=lambda root: not callable(root[1]))
        places = {id(item): place for place, item in walk(starts, parts)}
        unknown = Place(None, "a captured array", rank=len(places))
        found = [places.get(id(item), unknown) for item in items]
        return [str(place) for place in sorted(found, key=lambda place: place.rank)]


def _always(name: str) -> bool:
    return True


def _shorten(item: Any, container: Any, length: int) -> None:
    remove = getattr(container, "popitem", getattr(container, "pop", None))
    while remove and container is not set and container.__len__(item) > length:
        remove(item)


@lru_cache(4096)
def _is_own(class_or_module: Any) -> bool:
    return not objects.is_library_code(class_or_module)


def _is_all_own(kind: type) -> bool:
    return all(map(_is_own, kind.__mro__[:-1]))
