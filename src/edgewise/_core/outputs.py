"""Names every number in what a run returned or changed, whatever holds it."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from edgewise._core import objects
from edgewise._core.objects import ATOMS, traits
from edgewise._core.places import result_name
from edgewise._core.report import Unchecked
from edgewise._core.undo.iterators import StandIn
from edgewise._core.undo.journal import Journal
from edgewise._core.undo.snapshot import Snapshot

# Packages whose objects promise a value that is not there yet.
_FUTURES = ("asyncio", "_asyncio", "concurrent", "multiprocessing", "queue")


class Output(NamedTuple):
    # An array of the framework or of NumPy, or a number.
    item: Any
    role: Literal["result", "state", "gradient"]
    # Of the original, where `item` is a copy on the host.
    dtype: str = ""


@dataclass
class Outputs:
    # By the name that a report gives it.
    named: dict[str, Output] = field(default_factory=dict)
    unchecked: list[Unchecked] = field(default_factory=list)

    def add(self, name: str, output: Output) -> None:
        # Keys that are no strings or numbers all look alike.
        while name in self.named:
            name += "'"
        self.named[name] = output

    def on_host(self, arrays: Any) -> "Outputs":
        """A copy that outlasts the undoing."""
        named = {
            name: Output(np.array(arrays.host(item)), role, arrays.dtype_of(item))
            for name, (item, role, _) in self.named.items()
        }
        return Outputs(named, self.unchecked)


def collect(journal: Journal, returned: Any) -> Outputs:
    """Of the run that has just ended, before it is undone."""
    outputs = Outputs()
    for path, item in results_in(journal, returned, outputs.unchecked):
        outputs.add(result_name(path), Output(item, "result"))

    gradients = list(journal.gradients())
    is_gradient = {id(gradient) for _, gradient in gradients}.__contains__
    changed = [(journal.place_of(x), x) for x in journal.changed_arrays() if not is_gradient(id(x))]
    journal.ever_changed |= {id(array): array for _, array in changed if journal.is_old(array)}
    for place, array in sorted(((p, x) for p, x in changed if p), key=lambda pair: pair[0].rank):
        # A NumPy array may hold records or objects, of which the older ones have not changed.
        for path, item in _numbers(journal, array, partial(_is_other_old, journal, array), []):
            outputs.add(str(place.then(path)), Output(item, "state"))
    for place, value in journal.new_values():
        for path, item in _numbers(journal, value, journal.is_old, []):
            outputs.add(str(place.then(path)), Output(item, "state"))
    for array, gradient in gradients:
        name = journal.place_of(array) or "a captured tensor"
        outputs.add(f"the gradient of {name}", Output(gradient, "gradient"))
    # The base of a view that the run wrote through has no place, and is no output of its own.
    for array in (x for place, x in changed if not place and id(x) not in journal.unnamed):
        for _, item in _numbers(journal, array, partial(_is_other_old, journal, array), []):
            outputs.add("a captured array", Output(item, "state"))
    outputs.named = {name: x for name, x in outputs.named.items() if name not in journal.ignored}
    return outputs


def _is_other_old(journal: Journal, array: Any, item: Any) -> bool:
    return item is not array and journal.is_old(item)


def results_in(journal: Journal, value: Any, unchecked: list[Unchecked]) -> list[tuple[str, Any]]:
    """The arrays and floats in a value, each with its path. Adds what it cannot open."""
    closed: list[tuple[str, Any]] = []
    found = [(path.lstrip("."), x) for path, x in _numbers(journal, value, lambda _: False, closed)]
    for path, item in closed:
        reason = f"a {type(item).__name__} does not hold its values yet. Return those instead"
        unchecked.append(Unchecked(result_name(path.lstrip(".")), reason))
    return found


def _numbers(
    journal: Journal, value: Any, is_skipped: Callable[[Any], bool], closed: list[tuple[str, Any]]
) -> Iterator[tuple[str, Any]]:
    # By id, and kept alive, so that no id is used twice.
    seen: dict[int, Any] = {}
    stack = list(journal.leaves(value))[::-1]
    while stack:
        path, item = stack.pop()
        kind: type = type(item)
        if is_skipped(item):
            continue
        if journal.is_array(item) or _is_number(item):
            yield path, item
        elif kind not in ATOMS and id(item) not in seen and not objects.is_code(item):
            seen[id(item)] = item
            is_lazy = traits(kind).is_iterator or kind.__module__.startswith(_FUTURES)
            if is_lazy and id(item) not in journal.iterators and not issubclass(kind, StandIn):
                closed.append((path, item))
            elif not is_lazy and not traits(kind).is_left_alone:
                stack += [(path + step, part) for step, part in _parts(item)][::-1]


def _is_number(item: Any) -> bool:
    if issubclass(type(item), np.ndarray | np.generic):
        return item.dtype.kind in "biufcV" and not item.dtype.names
    return issubclass(type(item), float | complex)


def _parts(item: Any) -> list[tuple[str, Any]]:
    if issubclass(type(item), np.ndarray):
        if item.dtype.names:
            return [(f"[{name!r}]", item[name]) for name in item.dtype.names]
        return [("", item.tolist())] if item.dtype.hasobject else []
    # An extension type, such as a block of a DataFrame, shows its parts only to the collector.
    return list(Snapshot(item).parts()) or [("", part) for part in gc.get_referents(item)]
