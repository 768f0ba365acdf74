"""Takes a value apart into the arrays, numbers and text in it, whatever holds them."""

import gc
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from edgewise._core import objects
from edgewise._core.objects import ATOMS, traits
from edgewise._core.undo.iterators import StandIn
from edgewise._core.undo.journal import Journal
from edgewise._core.undo.snapshot import Snapshot

# Packages whose objects promise a value that is not there yet.
_FUTURES = ("asyncio", "_asyncio", "concurrent", "multiprocessing", "queue")
# The flag of a class that was written in Python, whose objects have only their attributes.
_HEAP_TYPE = 1 << 9
# Objects that refer to each other can be reached by far more paths than there are objects.
_MOST_VISITS = 16
_MOST_SINGLE_ELEMENTS = 1000


def values_in(
    journal: Journal,
    value: Any,
    is_skipped: Callable[[Any], bool],
    closed: list[tuple[str, Any, str]],
    is_all: bool,
) -> Iterator[tuple[str, Any]]:
    """The arrays and floats, or with `is_all` every value, each with its path.

    What cannot be opened is added to `closed`, between its path and the reason.
    """
    visits, stack = _Visits(is_all), list(journal.leaves(value, with_static=is_all))[::-1]
    while stack:
        path, item = stack.pop()
        kind: type = type(item)
        if is_skipped(item):
            continue
        if is_all and issubclass(kind, np.ma.MaskedArray):
            stack += [(f"{path}.mask", np.ma.getmaskarray(item)), (path, item.filled(0))]
        elif journal.is_array(item) or is_numpy_number(item) or issubclass(kind, float | complex):
            yield path, item
        elif _is_long_array_of_text(item):
            if is_all:
                yield path, _checksum_of(item)
        elif kind in ATOMS or issubclass(kind, int | str) or (kind is list and not item):
            if is_all and kind is not object:
                yield path, item
        elif objects.is_code(item) or not visits.admits(item, path):
            continue
        elif reason := _why_closed(journal, item, is_all):
            closed.append((path, item, reason))
        elif traits(kind).is_left_alone or traits(kind).is_iterator or _is_placement(kind):
            continue
        elif is_all and _hides_its_contents(item):
            yield path, item
        else:
            stack += [(path + step, part) for step, part in _parts(item)][::-1]


class _Visits:
    """In a comparison, an object that stands in several places counts in each."""

    def __init__(self, repeats: bool) -> None:
        self._repeats = repeats
        # By id, with the last path to each. They are kept alive, so that no id is used twice.
        self._seen: dict[int, tuple[Any, str]] = {}
        self._counts: Counter[int] = Counter()

    def admits(self, item: Any, path: str) -> bool:
        key = id(item)
        if key in self._seen:
            is_in_itself = path.startswith(self._seen[key][1])
            is_spent = self._counts[key] >= _MOST_VISITS and type(item) not in (list, tuple)
            if not self._repeats or is_in_itself or is_spent:
                return False
        self._seen[key] = item, path
        self._counts[key] += 1
        return True


def is_numpy_number(item: Any) -> bool:
    is_numpy = issubclass(type(item), np.ndarray | np.generic)
    return is_numpy and item.dtype.kind in "biufcV" and not item.dtype.names


def _is_long_array_of_text(item: Any) -> bool:
    """Of strings or dates. Element by element, a million of them would take minutes."""
    is_array = issubclass(type(item), np.ndarray)
    return is_array and item.dtype.kind in "SUMm" and item.size > _MOST_SINGLE_ELEMENTS


def _checksum_of(array: Any) -> str:
    # Not of its bytes, since the same strings may be stored at another width.
    digest = hashlib.blake2b(ascii(array.tolist()).encode(), digest_size=8).hexdigest()
    return f"an array of {array.size:,} elements with the checksum {digest}"


def other_framework_of(journal: Journal, item: Any) -> str:
    """Empty unless it is an array of the framework that the journal does not follow."""
    package = type(item).__module__.partition(".")[0].removesuffix("lib")
    is_other = package in {"jax", "torch"} - {journal.framework}
    return package if is_other and hasattr(type(item), "__dlpack__") else ""


def _why_closed(journal: Journal, item: Any, is_all: bool) -> str:
    kind: type = type(item)
    if traits(kind).is_iterator or kind.__module__.startswith(_FUTURES):
        is_known = id(item) in journal.iterators or issubclass(kind, StandIn)
        lazy = f"a {kind.__name__} does not hold its values yet. Return the values themselves"
        return "" if is_known else lazy
    if package := other_framework_of(journal, item):
        return (
            "it is an array of the other framework. If fn computes in that framework, pass "
            f"framework={package!r}"
        )
    is_opaque = is_all and not traits(kind).is_left_alone and _hides_its_contents(item)
    # An opaque value is compared by its `repr`, unless that is only an address.
    if is_opaque and " at 0x" in repr(item):
        return f"edgewise cannot read the contents of a {kind.__name__}"
    return ""


def _is_placement(kind: type) -> bool:
    """Two programs may be the same in other dtypes and on other devices."""
    return issubclass(kind, np.dtype) or kind.__name__.lower() in ("dtype", "device")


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
