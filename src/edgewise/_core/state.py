"""Finds what a call can reach, and puts its Python state back after each run."""

import functools
import inspect
import random
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from edgewise._core.location import is_users

_ATOMS = (str, bytes, int, float, complex, type(None), type, ModuleType)
_PLAIN = {dict, OrderedDict, list, tuple, set}


def reachable(
    root: object, path: str = "", seen: set[int] | None = None
) -> Iterator[tuple[str, Any]]:
    """`root` and everything in its items and attributes, each once, with the path to it."""
    seen = set() if seen is None else seen
    stack = [(path, root)]
    while stack:
        path, item = stack.pop()
        if isinstance(item, _ATOMS) or id(item) in seen:
            continue
        seen.add(id(item))
        yield path, item
        # Most of what a module holds is empty tables of hooks.
        if type(item) not in _PLAIN or item:
            stack += [(path + step, child) for step, child in reversed(_children(item))]


def _children(item: Any) -> list[tuple[str, Any]]:
    kind: type = type(item)
    if _is_array(kind) or inspect.isfunction(item):
        return []
    if inspect.ismethod(item):
        return [("", item.__self__)]
    if isinstance(item, Mapping):
        return [(f"[{key!r}]" if isinstance(key, _ATOMS) else "[…]", item[key]) for key in item]
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return [(f".{name}", child) for name, child in zip(item._fields, item, strict=True)]
    if isinstance(item, list | tuple):
        return [(f"[{i}]", child) for i, child in enumerate(item) if not isinstance(child, _ATOMS)]
    attributes = _slots(item) | getattr(item, "__dict__", {})
    return [(f".{name}", child) for name, child in attributes.items()]


@functools.cache
def _is_array(kind: type) -> bool:
    # A Variable of Flax NNX converts to an array, but is a mutable box around one.
    return hasattr(kind, "__array__") and not any("flax" in c.__module__ for c in kind.__mro__)


def _slots(item: Any) -> dict[str, Any]:
    kind: type = type(item)
    return {name: getattr(item, name) for name in _slot_names(kind) if hasattr(item, name)}


@functools.cache
def _slot_names(kind: type) -> list[str]:
    declared = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [
        n for names in declared for n, slot in names.items() if type(slot) is MemberDescriptorType
    ]


def captured(fn: object, seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """The variables that a function reads from outside, and those of the functions among them."""
    seen = set() if seen is None else seen
    if id(fn) in seen:
        return
    seen.add(id(fn))
    found: dict[str, Any] = {}
    if isinstance(fn, functools.partial):
        found = {"func": fn.func, "args": fn.args, **fn.keywords}
    elif callable(fn) and (wrapped := getattr(fn, "__dict__", {}).get("__wrapped__")) is not None:
        yield from captured(wrapped, seen)
    elif inspect.isfunction(fn):
        found = {n: fn.__globals__[n] for n in _names(fn.__code__) if n in fn.__globals__}
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            try:
                found[name] = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
    yield from found.items()
    for value in found.values():
        if not inspect.isfunction(value) or is_users(value.__code__.co_filename):
            yield from captured(value, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


class Snapshot:
    """The contents of some objects, and the global random state of Python and NumPy."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._undo: list[Callable[[], object]] = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),
        ]
        for item in objects:
            self._add(item)

    def _add(self, item: Any) -> None:
        kind: type = type(item)
        if isinstance(item, np.random.Generator):
            bits = item.bit_generator
            self._undo.append(functools.partial(setattr, bits, "state", bits.state))
        elif isinstance(item, np.random.RandomState):
            self._undo.append(functools.partial(item.set_state, item.get_state()))
        elif type(item) is random.Random:
            self._undo.append(functools.partial(item.setstate, item.getstate()))
        elif isinstance(item, np.ndarray):
            if item.flags.writeable:
                self._undo.append(functools.partial(np.copyto, item, item.copy()))
        elif isinstance(item, dict):
            self._containers.append((item, dict(item)))
        elif isinstance(item, list):
            self._containers.append((item, list(item)))
        elif not _is_array(kind):
            if hasattr(item, "__dict__"):
                self._add(vars(item))
            for name, value in _slots(item).items():
                self._undo.append(functools.partial(object.__setattr__, item, name, value))

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        for container, contents in self._containers:
            if (container or contents) and _identities(container) != _identities(contents):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(contents)


def is_random_generator(item: object) -> bool:
    return isinstance(item, np.random.Generator | np.random.RandomState | random.Random)


def _identities(container: dict[Any, Any] | list[Any]) -> list[int]:
    items = [*container, *container.values()] if isinstance(container, dict) else container
    return list(map(id, items))
