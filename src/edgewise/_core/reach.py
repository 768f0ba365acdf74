"""Saves each Python object just before a run can change it.

A profile hook sees every function as it starts, and its bytecode lists the names that it can use.
Starting from the arguments and from those functions' variables, an attribute is followed once any
function has mentioned its name, and the items of a container always. So nothing is guessed about
what `fn` can reach, and data that no code names is never visited.

Only what was found in an earlier snapshot is saved. An object that the run made is therefore never
rolled back, which matters if it outlives the run in a cache or a queue.
"""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from edgewise._core import objects
from edgewise._core.bulk import Bulk, is_bulky
from edgewise._core.bytecode import BY_STRING, Mentions, mentions
from edgewise._core.guards import Interrupts
from edgewise._core.location import is_installed, is_library, is_own, is_users
from edgewise._core.objects import ATOMS, Namespace, Snapshot, is_left_alone, traits

# An object, with the name of the last attribute or variable on the way to it.
Lead = tuple[str, Any]


class Reach:
    """What one call has reached so far. A subclass saves what is no Python object."""

    def __init__(self) -> None:
        self.interrupts = Interrupts()
        self.saved: dict[int, Snapshot] = {}
        # Globals, default arguments and closed-over variables, which start a path of their own.
        self.variables: list[Lead] = []
        self.cell_names: dict[int, str] = {}
        self.iterators: dict[int, Any] = {}
        # A wrapper such as jit calls what it wraps with no Python code.
        self._names = {"__wrapped__"}
        self._stored: set[str] = set()
        self._edited: set[str] = set()
        self._computes_names = False
        # Attributes that no code has mentioned yet, by name.
        self._waiting: dict[str, list[Any]] = defaultdict(list)
        self._unfollowed: set[int] = set()
        self._bulks: dict[int, Bulk] = {}
        self._namespaces: dict[int, Snapshot] = {}
        # By id, since hashing code is slow. The second needs no look at its later calls.
        self._entered: dict[int, CodeType] = {}
        self._settled: dict[int, CodeType] = {}

    def save_memory(self, found: list[Any]) -> Iterable[Any]:
        """Gets each object that is reached, once. Returns others that are reached through them."""
        raise NotImplementedError

    def is_read_whole(self, kind: type) -> bool:
        """Whether the framework reads all attributes of such objects, with no Python code."""
        return False

    def meet_library_code(self, code: CodeType) -> None:
        """Called when a function that is not the user's first runs."""

    def meet_builtin(self, function: Any) -> None:
        """Called before each call of a built-in or extension function."""

    def add(self, leads: Iterable[Lead]) -> None:
        pending = list(leads)[::-1]
        while pending:
            found: list[Any] = []
            while pending:
                name, item = pending.pop()
                if type(item) not in ATOMS and id(item) not in self.saved:
                    pending += [*self._open(name, item, found)][::-1]
            pending = [("", item) for item in self.save_memory(found)] if found else []

    def _open(self, name: str, item: Any, found: list[Any]) -> Iterator[Lead]:
        kind: type = type(item)
        own = traits(kind)
        if own.is_iterator:
            self.iterators[id(item)] = item
        elif issubclass(kind, ModuleType) or (kind is dict and "__spec__" in item):
            names = item if kind is dict else object.__getattribute__(item, "__dict__")
            if _is_users_module(names):
                self.saved[id(item)] = snapshot = self._namespace(names)
                yield from self._attributes(snapshot, frozenset())
        elif issubclass(kind, type):
            if not is_library(item.__module__) and not traits(item).is_left_alone:
                yield from self._open_class(item)
        elif own.is_left_alone:
            yield from ((name, part) for part in objects.wrapped(item))
        elif not (isinstance(item, np.ndarray) and self._defers(name, item, [])):
            self.saved[id(item)] = snapshot = Snapshot(item)
            found.append(item)
            if snapshot.values and not self._defers(name, item, snapshot.values):
                yield from ((name, part) for part in (*(snapshot.keys or ()), *snapshot.values))
            if snapshot.attributes:
                is_whole = kind is CellType or self.is_read_whole(kind)
                yield from self._attributes(snapshot, None if is_whole else own.inherited)
            if kind is FunctionType:
                yield from self._variables(item)
                # Once it is compiled, its code never runs.
                if is_own(item.__code__.co_filename) and _is_users_module(item.__globals__):
                    yield from self._enter(item.__code__, item.__globals__)
            elif kind is not own.container:
                yield from ((name, part) for part in (kind, *objects.wrapped(item)))

    def _open_class(self, kind: type) -> Iterator[Lead]:
        self.saved[id(kind)] = snapshot = Snapshot(kind)
        yield from self._attributes(snapshot, frozenset())
        yield from (("", base) for base in kind.__bases__)
        for method in snapshot.attributes.values():
            # A framework may call a method that no code of the user's names.
            if type(method) is FunctionType and not is_installed(method.__code__.co_filename):
                yield from self._variables(method)

    def _attributes(self, snapshot: Snapshot, inherited: frozenset[str] | None) -> Iterator[Lead]:
        for name, value in snapshot.attributes.items():
            if type(value) in ATOMS:
                continue
            if inherited is None or name in inherited or name in self._names:
                yield name, value
            else:
                self._waiting[name].append(value)
                self._unfollowed.add(id(value))

    def _variables(self, function: FunctionType) -> Iterator[Lead]:
        is_users_function = _is_users_code(function.__code__, function.__globals__)
        for name, held in objects.variables(function):
            is_cell = type(held) is CellType
            value = objects.attributes(held).get("cell_contents") if is_cell else held
            # What a framework's wrapper closes over is what it wraps, or else a cache.
            if is_users_function or type(value) not in (dict, list, set):
                self.variables.append((name, value))
                yield name, value
            if is_users_function and is_cell:
                self.cell_names[id(held)] = name
                yield name, held

    def _namespace(self, names: dict[str, Any]) -> Snapshot:
        if id(names) not in self._namespaces:
            snapshot = self._namespaces[id(names)] = Snapshot(Namespace(names))
            self.saved[id(snapshot.item)] = snapshot
        return self._namespaces[id(names)]

    def _defers(self, name: str, item: Any, values: list[Any]) -> bool:
        """Bulk data is opened only for code that edits it."""
        if name in self._edited or name == _NOW or not is_bulky(item, values):
            return False
        self._bulks.setdefault(id(item), Bulk(name, item, values))
        return True

    def _enter(self, code: CodeType, names: dict[str, Any]) -> Iterator[Lead]:
        """What code can reach with the names that it mentions."""
        if id(code) in self._entered:
            return
        self._entered[id(code)], mentioned = code, mentions(code)
        self._stored |= mentioned.stored
        self._computes_names |= bool(mentioned.computed)
        # A package's `data` is seldom the user's, and its own bulk is found from its `self`.
        self._edited |= mentioned.edited if is_own(code.co_filename) else set()
        yield from self._opened(b for b in self._bulks.values() if b.name in self._edited)

        new = sorted({*mentioned.names, code.co_name} - self._names)
        self._names.update(new)
        yield from ((name, value) for name in new for value in self._waiting.pop(name, ()))
        known = self._namespace(names).attributes
        own = [(name, known[name]) for name in sorted(mentioned.names) if name in known]
        self.variables += own
        yield from own
        for name in mentioned.imported:
            for module in (name, f"{names.get('__package__')}.{name}".rstrip(".")):
                yield module, sys.modules.get(module)

    def _opened(self, bulks: Iterable[Bulk]) -> Iterator[Lead]:
        for bulk in list(bulks):
            del self._bulks[id(bulk.item)]
            yield from ((_NOW, item) for item in bulk.values or [bulk.item])

    def _look_at_locals(self, frame: FrameType) -> Iterator[Lead]:
        """What the names in the code cannot tell: it depends on this call's arguments."""
        mentioned, scope = mentions(frame.f_code), frame.f_locals
        for name in mentioned.computed:
            holder = self.saved.get(id(scope.get(name, frame.f_globals.get(name))))
            held = holder.attributes if holder else {}
            inner = [self.saved.get(id(held[n])) for n in mentioned.computed & held.keys()]
            for snapshot in filter(None, [holder, *inner]):
                yield from self._attributes(snapshot, None)
        if self._bulks and mentioned.edited:
            edited = [scope.get(name, frame.f_globals.get(name)) for name in mentioned.edited]
            for _ in range(_EDIT_DEPTH):
                holders = [self.saved.get(id(x)) for x in edited if id(x) not in self._bulks]
                edited += [x for s in holders if s for x in _edited_parts(s, mentioned)]
                edited = list({id(item): item for item in edited}.values())
            yield from self._opened(b for b in self._bulks.values() if b.is_among(edited))
        if self._bulks:
            yield from self._records_among(scope.values())

    def _records_among(self, items: Iterable[Any]) -> list[Lead]:
        items = list(items)
        return [("", found) for bulk in self._bulks.values() for found in bulk.records_in(items)]

    def hook(self, frame: FrameType, event: str, arg: Any) -> None:
        """For ``sys.setprofile``. It runs for every call, so the common cases come first."""
        if event == "call":
            if self.interrupts.is_pending:
                self.interrupts.deliver(frame)
            if id(frame.f_code) not in self._settled:
                self._on_call(frame)
            elif self._bulks and id(frame.f_code) in self._entered:
                self.add(self._look_at_locals(frame))
        elif event == "c_call":
            self.meet_builtin(arg)
        elif self._bulks and event == "return" and id(frame.f_code) in self._entered:
            self.add(self._records_among([arg]))

    def _on_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_name == "<module>" and frame.f_globals.get("__file__") == code.co_filename:
            self._skip_import(frame)
        elif _is_users_code(code, frame.f_globals):
            self.add(self._enter(code, frame.f_globals))
            self.add(self._look_at_locals(frame))
            if not mentions(code).computed:
                self._settled[id(code)] = code
        else:
            self._settled[id(code)] = code
            self.meet_library_code(code)

    def _skip_import(self, importing: FrameType) -> None:
        """A module stays imported, so what it registers as it loads must stay too."""
        exits = ExitStack()
        exits.enter_context(self.keeping_changes())
        sys.setprofile(partial(self.importing_hook, importing, exits))

    def importing_hook(
        self, importing: FrameType, exits: ExitStack, frame: FrameType, event: str, _: Any
    ) -> None:
        if frame is importing and event == "return":
            exits.close()
            self.add([("", sys.modules.get(frame.f_globals["__name__"]))])
            sys.setprofile(self.hook)

    @contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """What changes within the block is not put back."""
        before = [Snapshot(s.item) if not s.is_current() else s for s in self.saved.values()]
        yield
        for saved, start in zip(self.saved.values(), before, strict=False):
            if not start.is_current():
                saved.adopt_changes_since(start)

    def changed(self) -> list[Snapshot]:
        return list({id(s): s for s in self.saved.values() if not s.is_current()}.values())

    def restore_objects(self) -> None:
        for snapshot in self.changed():
            snapshot.restore(partial(self.is_ours, snapshot))

    def is_ours(self, snapshot: Snapshot, name: str) -> bool:
        """Whether it was the run that changed an attribute, and not a compiler or a thread."""
        if snapshot.kind is Namespace:
            if name not in snapshot.attributes:
                # torch.compile adds globals that its code needs for good, and so does an import.
                is_module = isinstance(vars(snapshot.item).get(name), ModuleType)
                return name in self._stored and not name.startswith("__") and not is_module
            return name in self._stored or self._computes_names
        is_plain = traits(snapshot.kind).inherited == frozenset() and snapshot.kind is not CellType
        if is_plain and not self._computes_names and threading.active_count() > 1:
            return name in self._names or name in self._stored
        return True


# In place of a name, for bulk that is to be opened whatever leads to it.
_NOW = "*"
# How many steps from a variable an edit is looked for: ``self.buffer.data["obs"][i] = x`` has 3.
_EDIT_DEPTH = 4


def _edited_parts(holder: Snapshot, code: Mentions) -> list[Any]:
    """Those that the code names. All of them, if it finds them by a loop or a computed name."""
    is_computed = not code.edited.isdisjoint(BY_STRING)
    parts = [x for name, x in holder.attributes.items() if is_computed or name in code.edited]
    items = zip(holder.keys or (), holder.values, strict=False)
    return parts + (
        [x for key, x in items if type(key) is str and key in code.edited] or holder.values
    )


def _is_users_module(names: dict[str, Any]) -> bool:
    return not is_library(names.get("__name__")) and not is_left_alone(names.get("__name__"))


def _is_users_code(code: CodeType, names: dict[str, Any]) -> bool:
    # The methods that a dataclass generates have no file, so only their globals tell.
    return is_users(code.co_filename) and _is_users_module(names)
