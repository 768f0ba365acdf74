"""Runs a call as often as a check needs, and undoes each run.

    with journal.undoing():
        returned = journal.execute(journal.invoke, observer)
        ...  # What the run changed is still there to be read.

`Reach` saves the Python objects. This adds NumPy's arrays, random generators and iterators, and
each backend adds the memory of its own arrays.
"""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from edgewise._core import guards
from edgewise._core.call import Call
from edgewise._core.gpu import GpuEffects
from edgewise._core.guards import Result
from edgewise._core.iterators import END, Drawn, Replay
from edgewise._core.objects import Snapshot
from edgewise._core.ops import Observer
from edgewise._core.places import Place, roots, walk
from edgewise._core.progress import Progress
from edgewise._core.reach import Reach
from edgewise._core.report import Unchecked, count

# How to read the state of a random generator, and how to set it.
Generator = tuple[Callable[[], Any], Callable[[Any], object]]


class WouldCommunicate(RuntimeError):
    """A run that is made `Journal.alone` has come to a collective."""

    @property
    def unchecked(self) -> tuple[Unchecked]:
        reason = f"{self}, and ranks need different numbers of runs. Check the part before that"
        return (Unchecked("fn", reason),)


def _numpys_state() -> dict[str, Any]:
    state = np.random.get_state(legacy=False)
    if "key" in state["state"]:
        # It is set after each run, which is ten times faster from a list.
        state["state"]["key"] = state["state"]["key"].tolist()
    return dict(state)


GLOBAL_GENERATORS: list[Generator] = [
    (random.getstate, random.setstate),
    (_numpys_state, np.random.set_state),
]


def generator_of(item: Any) -> Generator | None:
    """For a random generator of Python's or NumPy's that holds its own state."""
    kind = type(item)
    if issubclass(kind, np.random.BitGenerator):
        return partial(getattr, item, "state"), partial(setattr, item, "state")
    if issubclass(kind, np.random.RandomState):
        return partial(item.get_state, legacy=False), item.set_state
    if issubclass(kind, random.Random) and kind is not random.SystemRandom:
        return item.getstate, item.setstate
    return None


def is_diagnosing() -> bool:
    """Whether this thread is within a run that a journal will undo."""
    return isinstance(getattr(sys.getprofile(), "__self__", None), Journal)


class Journal(Reach):
    framework: str

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.call = call
        # Of all runs so far. In JAX only a run op by op shows them.
        self.gpu = GpuEffects(self.framework)
        self.runs = self._raised = 0
        self.progress = Progress()
        # Of the last run: what it differentiated, and whether compiled code ran.
        self.losses: list[Any] = []
        self.is_compiled = False
        # Whether a loss scaler skipped a step, and whether later runs do without the scaler.
        self.has_skipped_step = self.ignores_scaler = False
        # The names of outputs that a check has found to be no results, such as timers.
        self.ignored: set[str] = set()
        self._notes: dict[str, None] = {}
        self._generators: list[Generator] = []
        self._first_states: list[Any] = []
        self._ndarrays: list[tuple[Any, bytes]] = []
        self._substitutes: dict[int, Any] = {}
        self._places: tuple[int, dict[int, Place]] = (0, {})
        with guards.TURN:
            for generator in GLOBAL_GENERATORS:
                self.add_generator(*generator)
            self.add(("", item) for item in (call.args, call.kwargs, call.fn))
        self._replays = {
            key: Replay(iterator, self._draw, self._meet)
            for key, iterator in self.iterators.items()
            if self.is_in_arguments(iterator)
        }

    # What a backend fills in

    def is_array(self, item: Any) -> bool:
        raise NotImplementedError

    def streaming(self, observer: Observer | None) -> AbstractContextManager[object]:
        """Runs the framework op by op for an observer, and as it is for none."""
        raise NotImplementedError

    def outside(self) -> AbstractContextManager[object]:
        """Within a run, lets the framework work as it does outside of one."""
        raise NotImplementedError

    def may_use_accelerator(self) -> bool:
        """False only if the call, which has run, is sure to stay on the host."""
        raise NotImplementedError

    def changed_arrays(self) -> Iterable[Any]:
        """Those that existed before the run, and hold other values now."""
        return [array for array, before in self._ndarrays if array.tobytes() != before]

    def gradients(self) -> Iterable[tuple[Any, Any]]:
        """Each array for which the run left a gradient behind, with that gradient."""
        return ()

    def leaves(self, value: Any) -> Iterable[tuple[str, Any]]:
        """Takes apart what only the framework can, with the path to each part."""
        return [("", value)]

    def on_any_rank(self, condition: bool) -> bool:
        """Whether it holds here, or on a rank that the last run communicated with."""
        return condition

    @property
    def communicates(self) -> bool:
        """Whether the last run exchanged values with other ranks."""
        return False

    def alone(self) -> AbstractContextManager[object]:
        """For runs that other ranks do not make, and which therefore must not communicate."""
        return nullcontext()

    def restore_memory(self) -> None:
        for array, before in self._ndarrays:
            if array.tobytes() != before:
                np.copyto(array, np.frombuffer(before, array.dtype).reshape(array.shape))

    def save_memory(self, found: list[Any]) -> Iterable[Any]:
        for item in found:
            kind = type(item)
            if issubclass(kind, np.ndarray):
                # A memory map is a file.
                if item.flags.writeable and not item.dtype.hasobject and kind is not np.memmap:
                    self._ndarrays.append((item, item.tobytes()))
            elif issubclass(kind, np.random.Generator):
                yield item.bit_generator
            elif generator := generator_of(item):
                self.add_generator(*generator)

    # Running

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Puts back what the runs in the block change, however it ends."""
        with guards.TURN, self.interrupts.held(), ExitStack() as undo:
            # Last to first, and each even if another fails.
            undo.callback(self._set_generators, self._first_states)
            undo.callback(self.restore_memory)
            undo.callback(self.restore_objects)
            undo.callback(self._substitutes.clear)
            self.losses = []
            self.substitute({key: own._rewound() for key, own in self._replays.items()})
            yield

    def execute(self, function: Callable[[], Result], observer: Observer | None = None) -> Result:
        """Calls `function`, and saves what it touches. Only within `undoing`."""

        def interruptible() -> Result:
            with self.interrupts.allowed():
                return function()

        self.progress.tick()
        try:
            with self.streaming(observer):
                return guards.profiled(self.hook, interruptible)
        except Exception as error:
            self._raised = id(error)
            raise

    def came_from_run(self, error: Exception) -> bool:
        """False for a failure of the journal's own, which is never put on fn."""
        return id(error) == self._raised

    def invoke(self, call: Call | None = None) -> Any:
        """Calls fn, or a stand-in for the call. Only within `execute`."""
        call = call or self.call
        self.runs += 1
        return self.current(call.fn)(*self.current(call.args), **call.kwargs)

    def substitute(self, by_id: dict[int, Any]) -> None:
        """Until the undoing, puts other objects in every place where the call finds these."""
        self._substitutes |= by_id
        if not by_id:
            return
        # A tuple is rebuilt, so it goes before whatever holds it.
        with guards.Unprofiled():
            snapshots, replaced = self._holders[::-1], self._substitutes.keys()
            tuples = [snapshot for snapshot in snapshots if issubclass(snapshot.kind, tuple)]
            for snapshot in (*tuples, *snapshots):
                if not replaced.isdisjoint(snapshot.held):
                    self._stored.update(snapshot.substitute(self._substitutes))

    def is_replaceable(self, item: Any) -> bool:
        return any(id(item) in snapshot.held for snapshot in self._holders)

    @property
    def _holders(self) -> list[Snapshot]:
        return [snapshot for key, snapshot in self.saved.items() if key not in self._bulks]

    def current(self, item: Any) -> Any:
        return self._substitutes.get(id(item), item)

    def add_generator(self, get_state: Callable[[], Any], set_state: Callable[[Any], Any]) -> None:
        self._first_states.append(get_state())
        self._generators.append((get_state, set_state))

    def _set_generators(self, states: list[Any]) -> None:
        for (_, set_state), state in zip(self._generators, states, strict=False):
            set_state(state)

    def _draw(self, iterator: Any) -> Drawn:
        """What an iterator does to yield an item is not part of the run. The item is older."""
        with guards.Unprofiled(), self.outside(), self.keeping_changes():
            item = next(iterator, END)
        return item, partial(self._set_generators, [get() for get, _ in self._generators])

    def _meet(self, item: Any) -> None:
        with guards.Unprofiled():
            self.add([("", item)])

    def share_iterators_with(self, other: "Journal") -> None:
        """Two calls that have an iterator among their arguments then get the same items."""
        for key in self._replays.keys() & other._replays.keys():
            self._replays[key]._drawn = other._replays[key]._drawn

    # What a run did

    def place_of(self, item: Any) -> Place | None:
        if self._places[0] != len(self.saved):
            found = walk(roots(self.call, self.variables), self._parts)
            self._places = len(self.saved), {id(item): place for place, item in found}
        return self._places[1].get(id(item))

    def is_in_arguments(self, item: Any) -> bool:
        place = self.place_of(item)
        if place is None or place.is_captured:
            return False
        return place.argnum is not None or place.root.step in self.call.kwargs

    def _parts(self, item: Any) -> Iterable[tuple[str, Any]]:
        snapshot = self.saved.get(id(item))
        if snapshot is None or id(item) in self._bulks:
            return ()
        reached = self.saved.__contains__, self.iterators.__contains__, self._bulks.__contains__
        parts = [(step, x) for step, x in snapshot.parts() if any(has(id(x)) for has in reached)]
        return [*parts, ("", snapshot.kind)]

    def new_values(self) -> Iterator[tuple[Place, Any]]:
        """What the run stored in older objects."""
        stand_ins = set(map(id, self._substitutes.values()))
        for old in self.changed():
            for step, value in Snapshot(old.item).parts():
                is_new = step and id(value) not in old.held and id(value) not in stand_ins
                if is_new and (step[0] != "." or self.is_ours(old, step[1:])):
                    yield self._place_in(old, step), value

    def _place_in(self, holder: Snapshot, step: str) -> Place:
        if place := self.place_of(holder.item):
            return place.then(step, place.rank)
        name = self.cell_names.get(id(holder.item), step)
        return Place(None, name, is_captured=True, rank=len(self.saved))

    def is_old(self, item: Any) -> bool:
        return id(item) in self.saved or id(item) in self._bulks or id(item) in self._unfollowed

    @property
    def captured_iterators(self) -> list[str]:
        """The names of those that go on from run to run."""
        free = [item for key, item in self.iterators.items() if key not in self._replays]
        return [str(place) for place in map(self.place_of, free) if place]

    def note(self, text: str) -> None:
        self._notes[text] = None

    @property
    def notes(self) -> tuple[str, ...]:
        """What could not be undone, and what was left out by design."""
        replayed = [
            f"The iterator in {self.place_of(replay._source)} has advanced as under one plain "
            "call. Every run got the same items."
            for replay in self._replays.values()
            if replay._drawn
        ]
        advanced = [
            f"fn ran {count(self.runs, 'time')}, and `{name}`, an iterator that it can reach, was "
            "not rewound. To keep its items, draw them outside of fn."
            for name in self.captured_iterators
        ]
        return (*replayed, *advanced, *self._notes)
