"""Tells what another thread changed during a run from what the run changed.

Python cannot say which thread wrote to an object. So this reads the code of the other threads, to
learn what they write to. Those objects are not restored from their snapshots, which would erase
that thread's work. What the run itself added to them or took from them is undone item by item.
"""

import dis
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from types import CellType, CodeType, FrameType
from typing import Any, NamedTuple

from edgewise._core import bytecode
from edgewise._core.location import is_users
from edgewise._core.objects import ATOMS, Namespace, attributes, contents, traits
from edgewise._core.undo.snapshot import Snapshot
from edgewise._core.undo.walk import Walk, is_users_module

_EDITING_OPCODES = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
# These edit the object that they are looked up on, and the next ones edit an argument.
EDITING_METHODS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "fill", "insert"),
    *("pop", "popitem", "popleft", "put", "remove", "setdefault", "update"),
}
_EDITING_CALLS = {"at", "copyto", "heappop", "heappush", "insort", "out", "shuffle"}


class _Thread(NamedTuple):
    frame: FrameType
    # What it was told to run, which it may not have begun, and forgets when it ends.
    task: list[Any]
    native_id: int | None
    processor_time: int | None


class OtherThreads:
    """The threads that were there before the run. One that the run starts is a part of the run."""

    def __init__(self, fn: Any) -> None:
        self._fn, self._threads = fn, []
        self.before = set(threading.enumerate())
        frames = sys._current_frames() if len(self.before) > 1 else {}
        # This frame would hold itself, and with that the callers' arrays, until a collection.
        frames.pop(threading.get_ident(), None)
        for thread in self.before:
            if frame := frames.get(thread.ident or 0):
                task = [vars(thread).get(name) for name in ("_target", "_args", "function", "args")]
                now = _processor_time(thread.native_id)
                self._threads.append(_Thread(frame, [*task, thread.run], thread.native_id, now))
        # By id: the objects in which a change was left, since another thread may have made it.
        self.kept: dict[int, Any] = {}
        self._have_run = False

    @cached_property
    def _writes(self) -> list[tuple[_Thread, "_Writes"]]:
        writes = [(thread, _Writes(thread, self._fn)) for thread in self._threads]
        return [(thread, found) for thread, found in writes if found.codes]

    def _active(self) -> Iterator["_Writes"]:
        """A thread that has slept all along has changed nothing, whatever its code says."""
        for thread, writes in self._writes:
            now = _processor_time(thread.native_id)
            if now is None or now != thread.processor_time:
                yield writes

    @cached_property
    def edited(self) -> set[int]:
        """The ids of the containers and arrays that any of them may write to."""
        return {key for _, writes in self._writes for key in writes.edited}

    def own_contents_of(self, item: Any, ours: Walk) -> bool:
        if not self._writes:
            return False
        return any(
            id(item) in writes.edited or (writes.is_named(item) and not ours.is_named(item))
            for writes in self._active()
        )

    def own_attribute(self, holder: Any, name: str, ours: Walk) -> bool:
        is_theirs = any(writes.assigns(holder, name) for writes in self._active())
        if is_theirs and ours.cell_names.get(id(holder), name) in ours.stored:
            self.kept[id(holder)] = holder
        return is_theirs

    def restore_our_keys(self, snapshot: Snapshot, ours: Walk) -> None:
        """In a dict that both write to, the run owns the keys that only its code spells out."""
        if snapshot.keys is not None:
            own = ours.names.difference(*(writes.names for writes in self._active()))
            before, item = dict(zip(snapshot.keys, snapshot.values, strict=False)), snapshot.item
            container = traits(snapshot.kind).container
            for key in own.intersection([*before, *container.keys(item)]):
                if key in before:
                    container.__setitem__(item, key, before[key])
                else:
                    container.pop(item, key, None)

    def shared_with(self, ours: Walk) -> list[Any]:
        """What the run names too, and so may have changed in a way that was not undone."""
        edited = {key for writes in self._active() for key in writes.edited}
        shared = [ours.found[key] for key in edited & ours.found.keys() - ours.unnamed]
        return [*shared, *self.kept.values()]


def _processor_time(native_id: int | None) -> int | None:
    """None if the thread has ended, and on any system but Linux."""
    if sys.platform == "linux" and native_id:
        # This is the clock of `pthread_getcpuclockid`, which crashes on a thread that has ended.
        with suppress(OSError):
            return time.clock_gettime_ns(~native_id << 3 | 6)
    return None


class _Writes(Walk):
    """What the code of one thread reaches, and which of that it writes to."""

    def __init__(self, thread: _Thread, fn: Any) -> None:
        # A thread that waits for the diagnostic names its function too.
        super().__init__([fn, getattr(fn, "__func__", None)])
        frame: FrameType | None = thread.frame
        while frame:
            if is_users(frame.f_code.co_filename) and is_users_module(frame.f_globals):
                self.variables += dict(frame.f_locals).items()
                self.add(self.enter(frame.f_code, frame.f_globals))
            frame = frame.f_back
        self.add([*thread.task, *(value for _, value in self.variables)])

    def admits(self, item: Any) -> bool:
        return False

    def assigns(self, holder: Any, name: str) -> bool:
        if isinstance(holder, Namespace):
            return self.has_namespace(vars(holder)) and name in self.stored
        name = self.cell_names.get(id(holder), name) if type(holder) is CellType else name
        return self.is_named(holder) and name in self.stored

    @cached_property
    def edited(self) -> set[int]:
        names = {name for code in self.codes.values() for name in _edited_names(code)}
        held = [pair for item in self.named() for pair in attributes(item).items()]
        stack = [value for name, value in (*self.variables, *held) if name in names]
        edited: set[int] = set()
        while stack:
            item = stack.pop()
            kind: type = type(item)
            has_items = traits(kind).container or hasattr(kind, "__array_interface__")
            if kind not in ATOMS and has_items and id(item) not in edited:
                edited.add(id(item))
                # As in ``self.columns["reward"][row] = reward``.
                stack += contents(item)[1]
        return edited


@lru_cache(1024)
def _edited_names(code: CodeType) -> set[str]:
    """The names that lead to what it edits in place: `self` and `rows` in ``self.rows[i] = 0``."""
    instructions = bytecode.instructions_of(code)
    # Expressions that start at one place are a chain: `self`, `self.rows`, `self.rows[i]`.
    chains: dict[object, set[str]] = defaultdict(set)
    for instruction in instructions:
        chains[_start(instruction)].update(bytecode.names_in(instruction))
    edited = {name for i in instructions if _edits(i) for name in chains[_start(i)]}
    for names in bytecode.names_by_line(instructions).values():
        edited |= names if names & _EDITING_CALLS else set()
    return bytecode.with_sources(edited, instructions)


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset


def _edits(instruction: dis.Instruction) -> bool:
    is_in_place = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
    is_method = instruction.opcode in dis.hasname and instruction.argval in EDITING_METHODS
    return is_in_place or is_method or instruction.opname in _EDITING_OPCODES


class Edit:
    """What one call of a method, such as ``append``, does to a container that a thread shares."""

    def __init__(self, container: Any) -> None:
        self._before = Snapshot(container)
        self.added: list[tuple[Any, Any]] = []
        self._removed: list[tuple[Any, Any]] = []

    def finish(self) -> None:
        """When that call has returned."""
        before, after = self._before, Snapshot(self._before.item)
        self.added, self._removed = _only_in(after, before), _only_in(before, after)
        before.keys, before.values = None, []

    def undo(self) -> None:
        """Each step is one call of a built-in, so the other thread may go on meanwhile."""
        item, container = self._before.item, traits(self._before.kind).container
        for key, value in reversed(self.added):
            if issubclass(container, dict):
                container.pop(item, key, None)
            elif container is set:
                container.discard(item, value)
            elif places := [i for i, x in enumerate(contents(item)[1]) if x is value]:
                container.__delitem__(item, min(places, key=lambda i: abs(i - key)))
        for key, value in self._removed:
            if issubclass(container, dict):
                container.__setitem__(item, key, value)
            elif container is set:
                container.add(item, value)
            elif container.__len__(item) != getattr(item, "maxlen", None):
                container.insert(item, key, value)


def _only_in(first: Snapshot, second: Snapshot) -> list[tuple[Any, Any]]:
    """The items that `second` lacks, each with its key or position."""
    if first.keys is not None and second.keys is not None:
        others = set(zip(map(id, second.keys), map(id, second.values), strict=False))
        pairs = zip(first.keys, first.values, strict=False)
        return [(key, value) for key, value in pairs if (id(key), id(value)) not in others]
    left, found = Counter(map(id, second.values)), []
    for position, value in enumerate(first.values):
        left[id(value)] -= 1
        if left[id(value)] < 0:
            found.append((position, value))
    return found
