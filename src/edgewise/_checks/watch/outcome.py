"""The numbers that a step returned, stored or wrote, and what each of them is to the run.

Every step only lists them, to test them all at once. Names, old values and roles are worked out
only for those that turn out not to be finite.
"""

import re
import weakref
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from edgewise._checks.watch.state import StepState
from edgewise._core import objects
from edgewise._core.arrays import Arrays
from edgewise._core.objects import ATOMS, traits
from edgewise._core.places import result_name
from edgewise._core.undo.snapshot import PLAIN, Snapshot

_NUMPY = (np.ndarray, np.generic)
# Shape alone cannot tell a running accuracy for each class from a running mean for each channel.
_NAMED_AS_METRIC = re.compile(r"metric|meter(?<!parameter)|histor|(?<![a-z])(logs?|best)(?![a-z])")


class Role(Enum):
    # A weight, a buffer or optimizer state. Or it goes into the next step, and has the shape of
    # another input, as moments, statistics and averages do.
    STATE = auto()
    # It goes into the next step, but may be only a running total of some metric.
    CARRIED = auto()
    # The next step does not get it: the loss, a metric or a prediction.
    RESULT = auto()


class Value(NamedTuple):
    name: str
    new: Any
    # What stood in its place before the step. None if nothing did, or if that is not known.
    old: Any
    role: Role
    # Whether the caller has to hand it to the next step.
    is_returned: bool = False


class Written(NamedTuple):
    """An array that was there before the step, and that the step may have written to."""

    array: Any
    old: Any
    is_state: bool


class History:
    """What is remembered of one step's outcome for the next."""

    def __init__(self) -> None:
        # To see which arguments are fed back.
        self.returned: list[weakref.ref[Any]] = []
        # By id. Finding a name takes a walk, and a metric may be NaN at every step.
        self.names: dict[int, str] = {}


class Outcome:
    def __init__(
        self, state: StepState, arrays: Arrays, history: History, written: list[Written]
    ) -> None:
        self._state, self._arrays, self._history = state, arrays, history
        numpy = [Written(x.item, x.before, False) for x in state.changed_numpy_arrays()]
        self._written = [x for x in (*written, *numpy) if arrays.is_floating(x.array)]
        # Each with its holder, and with the value that it replaced or None.
        self._stored = [
            (snapshot.item, new, old)
            for snapshot in state.changed()
            if not state.threads.own_contents_of(snapshot.item, state)
            for new, old in snapshot.replacements()
        ]
        self._stored += [(holder, new, None) for holder, new in state.appended()]
        self._result: Any = None
        self._earlier_results, self._earlier_names = history.returned, history.names
        # The ids of arrays that the framework knows to be state, such as a module's buffers.
        self.known_state: set[int] = set()

    def carried_numbers(self) -> list[Any]:
        """What the step wrote in place, or stored in the place of something older."""
        replacing = [new for _, new, old in self._stored if old is not None]
        return [*(x.array for x in self._written), *self._numbers_in(replacing, self._state.found)]

    def all_numbers(self, result: Any) -> list[Any]:
        self._result = result
        # A result may be an argument that was passed on as it is.
        returned = self._numbers_in([result], {})
        self._history.returned = [weakref.ref(x) for x in returned if self._arrays.is_array(x)]
        stored = self._numbers_in([new for _, new, _ in self._stored], self._state.found)
        return [*returned, *(x.array for x in self._written), *stored]

    def _numbers_in(self, values: list[Any], skipped: dict[int, Any]) -> list[Any]:
        numbers, stack, seen = [], list(values), set()
        is_array, is_floating = self._arrays.is_array, self._arrays.is_floating
        while stack:
            item = stack.pop()
            kind = type(item)
            if kind is float or kind is complex:
                numbers.append(item)
            elif kind in ATOMS or (key := id(item)) in seen or key in skipped:
                continue
            elif is_array(item) or issubclass(kind, _NUMPY):
                numbers += [item] if is_floating(item) else []
            # What is old and gets new numbers is among the changed objects.
            elif key not in self._state.found and _can_be_opened(item):
                seen.add(key)
                stack += objects.contents(item)[1]
                if kind not in PLAIN:
                    stack += [*objects.attributes(item).values(), *objects.wrapped(item)]
        return numbers

    # Only if a number is not finite

    def described(self) -> Iterator[Value]:
        self._history.names = {}
        for array, old, is_state in self._written:
            yield self._carried(self._name_of(array), array, old, is_state)
        for holder, new, old in self._stored:
            before = self._by_path(old, is_old=True)
            for path, number in self._by_path(new).items():
                if not self._state.is_old(number) or type(number) in ATOMS:
                    name = self._name_of(holder) + _step_to(new, holder, old is None) + path
                    if path in before:
                        yield self._carried(name.lstrip("."), number, before[path])
                    else:
                        yield Value(name.lstrip("."), number, None, Role.RESULT)
        yield from self._results()

    def _results(self) -> Iterator[Value]:
        returned, matches = self._by_path(self._result), self._arguments_replaced()
        for path, number in returned.items():
            name = result_name(path.lstrip("."))
            if path in matches:
                yield self._carried(name, number, matches[path])._replace(is_returned=True)
            else:
                yield Value(name, number, None, Role.RESULT, is_returned=True)

    def _carried(self, name: str, new: Any, old: Any, is_state: bool = False) -> Value:
        shape = tuple(np.shape(new))
        others = self._inputs_by_shape.get(shape, set()) - {id(old), id(new)}
        looks_like_state = shape and others and not _NAMED_AS_METRIC.search(name.lower())
        is_state = is_state or id(old) in self.known_state or bool(looks_like_state)
        return Value(name, new, old, Role.STATE if is_state else Role.CARRIED)

    @cached_property
    def _inputs_by_shape(self) -> dict[tuple[int, ...], set[int]]:
        found: dict[tuple[int, ...], set[int]] = {}
        numpy = [saved.item for saved in self._state.arrays.values()]
        for array in (*filter(self._arrays.is_array, self._state.leaves), *numpy):
            if self._arrays.is_floating(array) and not getattr(array, "is_nested", False):
                found.setdefault(tuple(array.shape), set()).add(id(array))
        return found

    def has_input_shaped_like(self, values: Any) -> bool:
        return values.shape in self._inputs_by_shape

    def _arguments_replaced(self) -> dict[str, Any]:
        """By the path of a returned number, the argument's number whose place it will take.

        A part of the result takes the place of an argument if it has all its paths and shapes.
        """
        fed_back = {id(array) for ref in self._earlier_results if (array := ref()) is not None}
        arguments = [self._by_path(item, is_old=True) for _, item in self._state.roots]
        arguments += [group for x in arguments for group in _groups(x).values() if group != {}]
        is_known = [not fed_back.isdisjoint(map(id, x.values())) for x in arguments]
        if any(is_known):
            arguments = [x for x, known in zip(arguments, is_known, strict=True) if known]
        elif any(np.ndim(number) for x in arguments for number in x.values()):
            # One scalar is like any other: a loss must not be taken for the next learning rate.
            arguments = [x for x in arguments if len(x) > 1 or any(map(np.ndim, x.values()))]

        layouts = [(self._layout(x), x) for x in arguments if x]
        matches: dict[str, Any] = {}
        taken: set[int] = set()
        parts = [("", self._by_path(self._result))]
        for prefix, part in parts:
            layout = self._layout(part)
            # Positions in a tuple say too little for anything but an exact match.
            has_names = not any(re.match(r"\[\d", path) for path in layout)
            fitting = (
                x
                for own, x in layouts
                if own == layout or (has_names and own.items() <= layout.items())
            )
            if match := next((x for x in fitting if taken.isdisjoint(_array_ids(x))), None):
                matches |= {prefix + path: old for path, old in match.items()}
                taken.update(_array_ids(match))
            rest = {path: number for path, number in part.items() if prefix + path not in matches}
            parts += [(prefix + step, group) for step, group in _groups(rest).items()]
        return matches

    def _layout(self, numbers: dict[str, Any]) -> dict[str, object]:
        return {path: tuple(np.shape(number)) for path, number in numbers.items()}

    def _by_path(self, value: Any, is_old: bool = False) -> dict[str, Any]:
        """The numbers in a value. With `is_old`, as they were before the step."""
        found: dict[str, Any] = {}
        stack, seen = [("", value)], set()
        while stack:
            path, item = stack.pop()
            is_number = isinstance(item, (float, complex, *_NUMPY)) or self._arrays.is_array(item)
            if is_number:
                found |= {path: item} if self._arrays.is_floating(item) else {}
            elif id(item) not in seen and (snapshot := self._opened(item, is_old)):
                seen.add(id(item))
                stack += [(path + step, part) for step, part in snapshot.parts()][::-1]
        return found

    def _opened(self, item: Any, is_old: bool) -> Snapshot | None:
        if type(item) in ATOMS or not _can_be_opened(item):
            return None
        if is_old:
            return self._state.snapshots.get(id(item))
        return None if id(item) in self._state.found else Snapshot(item)

    def _name_of(self, item: Any) -> str:
        name = self._history.names.get(id(item)) or self._earlier_names.get(id(item))
        self._history.names[id(item)] = name or self._state.names_of([item])[0]
        return self._history.names[id(item)]


def _can_be_opened(item: Any) -> bool:
    kind: type = type(item)
    return not (traits(kind).is_left_alone or traits(kind).is_iterator or objects.is_code(item))


def _step_to(value: Any, holder: Any, is_added: bool) -> str:
    """All that is appended to one list has one name."""
    if (
        is_added
        and traits(type(holder)).container not in (None, dict)
        and not hasattr(holder, "keys")
    ):
        return "[-1]"
    steps = (step for step, part in Snapshot(holder).parts() if part is value)
    return next(steps, "").removesuffix(".cell_contents")


def _groups(numbers: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Splits paths by their first step."""
    groups: dict[str, dict[str, Any]] = {}
    for path, number in numbers.items():
        if first := re.match(r"\[.*?\]|\.\w+", path):
            groups.setdefault(first[0], {})[path[first.end() :]] = number
    return groups


def _array_ids(numbers: dict[str, Any]) -> Iterable[int]:
    return (id(number) for number in numbers.values() if type(number) not in ATOMS)
