"""Runs a call as often as a check needs, and undoes each run.

    with journal.undoing():
        returned = journal.execute(journal.invoke, observer)
        ...  # What the run changed is still there to be read.

`SavedState` has the Python objects, and `Files` the files. This adds iterators and open files, and
each backend adds the memory of its own arrays.
"""

import contextvars
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from edgewise._core import guards
from edgewise._core.call import Call, Stopped, stopping_the_run
from edgewise._core.gpu import GpuEffects
from edgewise._core.guards import Result
from edgewise._core.objects import traits
from edgewise._core.ops import Observer
from edgewise._core.places import Place, roots
from edgewise._core.progress import Progress
from edgewise._core.report import Unchecked, count, listed
from edgewise._core.undo.following import FollowedState
from edgewise._core.undo.iterators import END, Drawn, Recording
from edgewise._core.undo.outside import OutsideState

# How many seconds a thread that the run started may take to end, as one that saves a checkpoint.
_THREAD_PATIENCE = 5.0


class WouldCommunicate(RuntimeError):
    """A run that is made `Journal.alone` has come to a collective."""

    @property
    def unchecked(self) -> tuple[Unchecked]:
        reason = (
            f"{self}, but this check would run fn a different number of times on each rank. Check "
            "only the code before that collective"
        )
        return (Unchecked("fn", reason),)


def is_diagnosing() -> bool:
    """Whether this thread is within a run that a journal will undo."""
    return isinstance(getattr(sys.getprofile(), "__self__", None), Journal)


class Journal(FollowedState):
    framework: str
    # How the steps to the attributes that the compiler sets on arrays begin.
    compiler_attributes: tuple[str, ...] = ()

    def __init__(self, call: Call) -> None:
        with guards.TURN:
            super().__init__(call.fn)
        self.call = call
        # Of all runs so far. In JAX only a run op by op shows them.
        self.gpu = GpuEffects(self.framework)
        self.runs = self._raised = 0
        self.has_finished_a_run = False
        self._thread_patience = _THREAD_PATIENCE
        self.progress = Progress()
        # Of the last run: what it differentiated, and whether compiled code ran.
        self.losses: list[Any] = []
        self.is_compiled = False
        # Whether any run has called a custom kernel, or was stopped before a graph's replay.
        self.has_run_kernel = self.has_met_graph = False
        # Whether a loss scaler skipped a step, and whether later runs do without the scaler.
        self.has_skipped_step = self.ignores_scaler = False
        # Whether any run has returned an array of the other framework.
        self.mixes_frameworks = False
        # Whether integers, strings and other Python values count as outputs, beside floats.
        self.keeps_all_values = False
        # The names of outputs that a check has found to be no results, such as timers.
        self.ignored: set[str] = set()
        # By id: the objects and arrays that any run has changed.
        self.ever_changed: dict[int, Any] = {}
        self._notes: dict[str, None] = {}
        self._substitutes: dict[int, Any] = {}
        self.outside_state = OutsideState(self)
        with guards.TURN:
            self.roots = roots(call)
            self.add([call.args, call.kwargs, call.fn])
        self._recordings = {
            key: Recording(iterator, self._fetch_item, self._save_item)
            for key, iterator in self.iterators.items()
            if self.is_in_arguments(iterator)
        }
        self._stand_ins = {key: own.stand_in() for key, own in self._recordings.items()}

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
        """The arrays that existed before the run, and hold other values now."""
        changed = (saved.item for saved in self.changed_numpy_arrays())
        return [array for array in changed if not self.threads.own_contents_of(array, self)]

    def gradients(self) -> Iterable[tuple[Any, Any]]:
        """Each array for which the run left a gradient behind, with that gradient."""
        return ()

    def has_cleared_gradients(self) -> bool:
        """Whether the run removed a gradient that was there before it."""
        return False

    def unseen(self) -> list[Unchecked]:
        """The parts of the call that no run can follow."""
        return []

    def leaves(self, value: Any, with_static: bool = False) -> Iterable[tuple[str, Any]]:
        """Takes apart what only the framework can, with the path to each part."""
        return [("", value)]

    def on_any_rank(self, condition: bool) -> bool:
        """Whether `condition` holds here, or on a rank that the last run communicated with."""
        return condition

    @property
    def communicates(self) -> bool:
        """Whether the last run exchanged values with other ranks."""
        return False

    def alone(self) -> AbstractContextManager[object]:
        """For runs that other ranks do not make, and which therefore must not communicate."""
        return nullcontext()

    def save_memory(self, found: list[Any]) -> Iterable[Any]:
        for item in found:
            self.outside_state.save(item)
        return super().save_memory(found)

    def meet_close(self, item: Any) -> None:
        self.outside_state.refuse_to_close(item)

    # Running

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Restores what the runs in the block change, however it ends."""
        with guards.TURN, self.interrupts.held():
            try:
                self.losses = []
                for recording in self._recordings.values():
                    recording.position = 0
                self.substitute(self._stand_ins)
                yield
            finally:
                # A file that an object no longer holds is flushed as it is closed, so the files
                # come after the objects.
                guards.call_each(
                    self._substitutes.clear,
                    self._restore_objects,
                    self.restore_memory,
                    self.outside_state.restore,
                    self.files.restore,
                    self.restore_generators,
                )

    def _restore_objects(self) -> None:
        while self.edits:
            self.edits.pop().undo()
        if not (changed := self.changed()):
            return
        self.ever_changed |= {id(snapshot.item): snapshot.item for snapshot in changed}
        self.restore_objects(changed)
        sets = [x.item for x in changed if issubclass(x.kind, set) and not x.has_its_contents()]
        for name in self.names_of(x for x in sets if id(x) not in self.threads.kept):
            self.note(
                f"The set `{name}` has its original items again, but now iterates in a different "
                "order."
            )

    def execute(self, function: Callable[[], Result], observer: Observer | None = None) -> Result:
        """Calls `function`, and saves what it touches. Only within `undoing`."""
        interruptible = partial(self.interrupts.call_allowing, function)
        self.progress.start_run()
        try:
            with self.files.recording(), self._joining_threads(), self.streaming(observer):
                # In a copy of the context, so that what fn sets in a ContextVar ends with the run.
                return contextvars.copy_context().run(guards.profiled, self.hook, interruptible)
        except Stopped as stopped:
            raise stopped.args[0] from None
        except Exception as error:
            self._raised = id(error)
            raise

    @contextmanager
    def _joining_threads(self) -> Iterator[None]:
        """A thread that the run starts is a part of it, and must not write after the undoing."""
        before = set(threading.enumerate())
        yield
        for thread in set(threading.enumerate()) - before:
            # The threads of a pool, of a loader and of a logger wait for more work.
            task = vars(thread).get("_target") or thread.run
            is_service = traits(type(thread)).is_left_alone and thread.daemon
            if not is_service and not str(task.__module__).startswith("concurrent"):
                thread.join(self._thread_patience)
                if thread.is_alive():
                    # It may never end, and each further run would wait for one like it.
                    self._thread_patience = 0.0
                    self.note(
                        "fn started a thread that is still running. edgewise cannot undo what that "
                        "thread does."
                    )

    def came_from_run(self, error: Exception) -> bool:
        """Whether the run raised `error`. A failure of the journal is never blamed on fn."""
        return id(error) == self._raised

    def invoke(self, call: Call | None = None) -> Any:
        """Calls fn, or a stand-in for the call. Only within `execute`."""
        call = call or self.call
        self.runs += 1
        returned = self.current(call.fn)(*self.current(call.args), **call.kwargs)
        self.has_finished_a_run = True
        return returned

    def substitute(self, by_id: dict[int, Any]) -> None:
        """Until the undoing, puts other objects in every place where the call finds these."""
        if not by_id:
            return
        # What another thread writes to a stand-in would be lost with it.
        self._substitutes |= {k: x for k, x in by_id.items() if k not in self.threads.edited}
        # A tuple is rebuilt, so it goes before whatever holds it, and inner ones go first.
        with guards.Unprofiled():
            snapshots, replaced = [*self.snapshots.values()][::-1], self._substitutes.keys()
            tuples = [snapshot for snapshot in snapshots if issubclass(snapshot.kind, tuple)]
            for snapshot in (*tuples, *snapshots):
                if not replaced.isdisjoint(snapshot.held):
                    self.stored.update(snapshot.substitute(self._substitutes))

    def is_replaceable(self, item: Any) -> bool:
        return any(id(item) in snapshot.held for snapshot in self.snapshots.values())

    @property
    def stand_in_ids(self) -> set[int]:
        return set(map(id, self._substitutes.values()))

    def current(self, item: Any) -> Any:
        return self._substitutes.get(id(item), item)

    def _fetch_item(self, iterator: Any) -> Drawn:
        """What an iterator does to yield an item is not part of the run. The item is older."""
        with guards.Unprofiled(), self.outside(), self.keeping_changes():
            item = next(iterator, END)
        return item, self.generators_now()

    def _save_item(self, item: Any) -> None:
        with guards.Unprofiled(), stopping_the_run():
            self.add([item])

    def share_iterators_with(self, other: "Journal") -> None:
        """Two calls that have an iterator among their arguments then get the same items."""
        for key in self._recordings.keys() & other._recordings.keys():
            self._recordings[key].drawn = other._recordings[key].drawn

    # What a run did

    def order_of_roots(self, root: tuple[Place, Any]) -> tuple[bool, ...]:
        return not self.call.selects(root[0].argnum), *super().order_of_roots(root)

    def is_in_arguments(self, item: Any) -> bool:
        place = self.place_of(item)
        if place is None or place.is_captured:
            return False
        return place.argnum is not None or place.root.step in self.call.kwargs

    @property
    def captured_iterators(self) -> list[str]:
        """The names of the iterators that are not replayed, and so advance in every run."""
        free = [item for key, item in self.iterators.items() if key not in self._recordings]
        return [str(place) for place in map(self.place_of, free) if place]

    def note(self, text: str) -> None:
        self._notes[text] = None

    @property
    def notes(self) -> tuple[str, ...]:
        """What could not be undone, and what was left out by design."""
        return (*self._not_undone(), *self._notes)

    @property
    def leaves_changes(self) -> bool:
        """Whether a run may have changed something for good."""
        return any(self._not_undone())

    def _not_undone(self) -> Iterator[str]:
        ran = f"fn ran {count(self.runs, 'time')}"
        for recording in self._recordings.values():
            if recording.drawn:
                yield (
                    f"The iterator in {self.place_of(recording.source)} has advanced as far as one "
                    "normal call would advance it. Every run got the same items."
                )
        for name in self.captured_iterators:
            yield (
                f"{ran}, and the iterator `{name}` was not rewound, so any items that those runs "
                "took from it are gone. To avoid that, fetch the items outside of fn."
            )
        if names := self.outside_state.not_restored():
            yield (
                f"{ran}, and edgewise cannot restore the state of {listed(names)}. If fn changes "
                "that state, each of those runs has changed it."
            )
        yield from self.notes_on_threads()
        yield from self.files.notes()
