"""Names every value in what a run returned or changed, whatever holds it."""

import gc
import hashlib
from collections import Counter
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

Role = Literal["result", "state", "gradient"]

GRADIENT_OF = "the gradient of "
# Packages whose objects promise a value that is not there yet.
_FUTURES = ("asyncio", "_asyncio", "concurrent", "multiprocessing", "queue")
# The flag of a class that was written in Python, whose objects have only their attributes.
_HEAP_TYPE = 1 << 9


class Output(NamedTuple):
    # An array of the framework or of NumPy, or a float.
    item: Any
    role: Role
    # Of the original, where `item` is a copy.
    dtype: str = ""
    # The array whose gradient it is, or what was in its place before the run. Read it only after
    # the undoing, since the run may have written to it.
    source: Any = None
    # The `repr` of a value that is no array. Unless that is a number, `item` is a digest of it.
    text: str = ""
    # Whether it was the framework's, and had not left for NumPy or Python.
    is_array: bool = True

    @property
    def is_stored_python_value(self) -> bool:
        return self.role == "state" and bool(self.text)


def output_of(journal: Journal, value: Any, role: Role, source: Any = None) -> Output:
    """Makes every value a number, so that there is one way to compare them."""
    output = Output(value, role, source=source, is_array=journal.is_array(value))
    if output.is_array or _is_numpy_number(value):
        return output
    output = output._replace(text=repr(value))
    if isinstance(value, float | complex):
        return output
    if isinstance(value, int) and abs(value) < 2**63:
        return output._replace(item=np.array(value, np.int64), dtype="int")
    digest = hashlib.blake2b(output.text.encode(errors="replace"), digest_size=6).digest()
    return output._replace(item=np.array(int.from_bytes(digest), np.int64), dtype="text")


@dataclass
class Outputs:
    # By the name that a report gives it.
    named: dict[str, Output] = field(default_factory=dict)
    unchecked: list[Unchecked] = field(default_factory=list)
    _uses: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, output: Output) -> None:
        # Keys that are no strings or numbers all look alike, as an optimizer's do.
        self._uses[name] += 1
        self.named[f"{name} #{self._uses[name]}" if name in self.named else name] = output

    def on_host(self, arrays: Any) -> "Outputs":
        """A copy that outlasts the undoing."""
        named = {
            name: output._replace(
                item=np.array(arrays.dense(output.item)),
                dtype=output.dtype or arrays.dtype_of(output.item),
            )
            for name, output in self.named.items()
        }
        return Outputs(named, self.unchecked)


def collect(journal: Journal, returned: Any) -> Outputs:
    """Of the run that has just ended, before it is undone."""
    outputs, is_all = Outputs(), journal.keeps_all_values

    def add_state(
        name: Callable[[str], str], value: Any, source: Any, is_skipped: Callable[[Any], bool]
    ) -> None:
        for path, item in _values(journal, value, is_skipped, [], is_all):
            outputs.add(name(path), output_of(journal, item, "state", None if path else source))

    for path, item in results_in(journal, returned, outputs.unchecked, is_all):
        outputs.add(result_name(path), output_of(journal, item, "result"))

    gradients = list(journal.gradients())
    is_gradient = {id(gradient) for _, gradient in gradients}.__contains__
    changed = [(journal.place_of(x), x) for x in journal.changed_arrays() if not is_gradient(id(x))]
    journal.ever_changed |= {id(array): array for _, array in changed if journal.is_old(array)}
    for place, array in sorted(((p, x) for p, x in changed if p), key=lambda pair: pair[0].rank):
        # A NumPy array may hold records or objects, of which the older ones have not changed.
        add_state(place.name_with, array, array, partial(_is_other_old, journal, array))
    for place, value, before in journal.new_values():
        # An older array in a new place is a change, though it is none inside a new container.
        moved = value if is_all and journal.is_array(value) else None
        add_state(place.name_with, value, before, partial(_is_other_old, journal, moved))
    for array, gradient in gradients:
        name = journal.place_of(array) or "a captured tensor"
        outputs.add(f"{GRADIENT_OF}{name}", Output(gradient, "gradient", source=array))
    # The base of a view that the run wrote through has no place, and is no output of its own.
    for array in (x for place, x in changed if not place and id(x) not in journal.unnamed):
        add_state(
            lambda _: "a captured array", array, array, partial(_is_other_old, journal, array)
        )
    outputs.named = {name: x for name, x in outputs.named.items() if name not in journal.ignored}
    return outputs


def _is_other_old(journal: Journal, array: Any, item: Any) -> bool:
    return item is not array and journal.is_old(item)


def results_in(
    journal: Journal, value: Any, unchecked: list[Unchecked], is_all: bool = False
) -> list[tuple[str, Any]]:
    """The arrays and floats in a value, or all its values, by path. Adds what it cannot open."""
    closed: list[tuple[str, str]] = []
    found = _values(journal, value, lambda _: False, closed, is_all)
    results = [(path.lstrip("."), item) for path, item in found]
    unchecked += [Unchecked(result_name(path.lstrip(".")), reason) for path, reason in closed]
    return results


def _values(
    journal: Journal,
    value: Any,
    is_skipped: Callable[[Any], bool],
    closed: list[tuple[str, str]],
    is_all: bool,
) -> Iterator[tuple[str, Any]]:
    # By id, with the last path to each. They are kept alive, so that no id is used twice.
    seen: dict[int, tuple[Any, str]] = {}

    def is_new(item: Any, path: str) -> bool:
        """A list may stand in several places of a result, and counts in each."""
        if id(item) not in seen:
            return True
        return is_all and type(item) in (list, tuple) and not path.startswith(seen[id(item)][1])

    stack = list(journal.leaves(value))[::-1]
    while stack:
        path, item = stack.pop()
        kind: type = type(item)
        if is_skipped(item):
            continue
        if journal.is_array(item) or _is_numpy_number(item) or issubclass(kind, float | complex):
            yield path, item
        elif kind in ATOMS or issubclass(kind, int | str):
            if is_all and item is not None and kind is not object:
                yield path, item
        elif is_new(item, path) and not objects.is_code(item):
            seen[id(item)] = item, path
            if traits(kind).is_iterator or kind.__module__.startswith(_FUTURES):
                if id(item) not in journal.iterators and not issubclass(kind, StandIn):
                    reason = f"a {kind.__name__} does not hold its values yet. Return those instead"
                    closed.append((path, reason))
            elif traits(kind).is_left_alone:
                continue
            elif is_all and _hides_its_contents(item):
                if " at 0x" in repr(item):
                    closed.append((path, f"edgewise cannot look into a {kind.__name__}"))
                else:
                    yield path, item
            else:
                stack += [(path + step, part) for step, part in _parts(item)][::-1]


def _is_numpy_number(item: Any) -> bool:
    is_numpy = issubclass(type(item), np.ndarray | np.generic)
    return is_numpy and item.dtype.kind in "biufcV" and not item.dtype.names


def _hides_its_contents(item: Any) -> bool:
    """True for a `Decimal`, a dtype or a `bytearray`, whose contents only C can read."""
    kind: type = type(item)
    if traits(kind).container or issubclass(kind, np.ndarray) or callable(item):
        return False
    is_python = bool(kind.__flags__ & _HEAP_TYPE) and kind.__new__ is object.__new__
    return not is_python and all(objects.is_code(part) for _, part in _parts(item))


def _parts(item: Any) -> list[tuple[str, Any]]:
    if issubclass(type(item), np.ndarray):
        if item.dtype.names:
            return [(f"[{name!r}]", item[name]) for name in item.dtype.names]
        return [("", item.tolist())]
    if issubclass(type(item), set | frozenset) and all(type(x) in ATOMS for x in item):
        return [(f"[{i}]", part) for i, part in enumerate(sorted(item, key=repr))]
    # An extension type, such as a block of a DataFrame, shows its parts only to the collector.
    return list(Snapshot(item).parts()) or [("", part) for part in gc.get_referents(item)]
