"""Reads what any Python object holds, and puts that back.

It goes through the built-in types alone, and never through an object's own methods. Those may
refuse (transformers' ``ModelOutput``), load something (a lazy module) or forward (a proxy).
"""

import gc
import inspect
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from operator import is_
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

from edgewise._core.bytecode import mentions
from edgewise._core.location import is_installed, is_library, is_own

# They hold nothing.
ATOMS = {str, bytes, int, bool, float, complex, type(None), range, slice, object, CodeType}

# What these packages keep is tied to a file, a thread or a compiler, so it cannot be put back.
_LEFT_ALONE = {
    *("_io", "_thread", "asyncio", "concurrent", "multiprocessing", "queue", "socket", "sqlite3"),
    *("subprocess", "tempfile", "threading", "weakref", "_weakrefset", "logging", "loguru", "absl"),
    *("aim", "clearml", "comet_ml", "mlflow", "neptune", "tensorboard", "tensorboardX", "wandb"),
    *("IPython", "ipykernel", "rich", "tqdm", "zmq", "_pytest", "coverage", "debugpy"),
    *("filelock", "jinja2", "mpmath", "networkx", "setuptools", "sympy", "triton", "edgewise"),
}
_CONTAINERS = (OrderedDict, dict, list, deque, set, tuple, frozenset, bytearray)
_PLAIN = {OrderedDict, dict, list, set, tuple}
_WRAPPERS = (partial, property, staticmethod, classmethod, MappingProxyType)
_CACHE = type(lru_cache(len))
# Their objects describe code, and lead only to more descriptions.
_DESCRIPTIONS = ("typing", "typing_extensions", "dataclasses", "inspect")


def is_left_alone(module_name: object) -> bool:
    name = str(module_name)
    return name.partition(".")[0] in _LEFT_ALONE or name.startswith("torch.utils.tensorboard")


class Traits(NamedTuple):
    """What all objects of one class have in common."""

    # The built-in container that it is a kind of.
    container: Any
    slots: dict[str, Any]
    has_dict: bool
    is_iterator: bool
    is_left_alone: bool
    # The attributes that code of a framework works on. None stands for all of them.
    inherited: frozenset[str] | None


@lru_cache(4096)
def traits(kind: type) -> Traits:
    bases = kind.__mro__[:-1]
    modules = [str(base.__module__) for base in bases]
    # A private part of a framework, such as torch._dynamo, keeps no state of the user's.
    public = [
        base
        for base, module in zip(bases, modules, strict=True)
        if is_library(module) and "._" not in ".".join(module.split(".")[:2])
    ]
    inherited = map(_worked_on, public)
    return Traits(
        next((container for container in _CONTAINERS if container in bases), None),
        {
            name: slot
            for base in bases
            if "__slots__" in vars(base)
            for name, slot in vars(base).items()
            if type(slot) is MemberDescriptorType
        },
        any("__dict__" in vars(base) for base in bases),
        # A weak proxy has every special method, whatever it stands for.
        any("__next__" in vars(base) for base in bases)
        and "_io" not in modules
        and kind not in weakref.ProxyTypes,
        any(map(is_left_alone, modules)) or kind.__module__ in _DESCRIPTIONS,
        None
        if kind in public and modules[0].startswith("torch")
        else frozenset().union(*inherited),
    )


@lru_cache(1024)
def _worked_on(base: type) -> frozenset[str]:
    """What `__init__` names, and since torch.compile hides that, private names in any method."""
    methods = {n: inspect.unwrap(x) for n, x in vars(base).items() if type(x) is FunctionType}
    return frozenset(
        name
        for method_name, method in methods.items()
        for name in (mentions(method.__code__).names if inspect.isfunction(method) else ())
        if method_name == "__init__" or name.startswith("_")
    )


def attributes(item: Any) -> dict[str, Any]:
    if issubclass(type(item), type):
        return dict(vars(item))
    kind: type = type(item)
    own = traits(kind)
    found = dict(object.__getattribute__(item, "__dict__")) if own.has_dict else {}
    for name, slot in own.slots.items():
        with suppress(AttributeError):
            found[name] = slot.__get__(item)
    if kind is CellType:
        with suppress(ValueError):
            found["cell_contents"] = item.cell_contents
    return found


def contents(item: Any) -> tuple[list[Any] | None, list[Any]]:
    """The keys of a container, if it has any, and its items."""
    kind: type = type(item)
    container = traits(kind).container
    if container in (dict, OrderedDict):
        return list(container.keys(item)), list(container.values(item))
    return None, list(container.__iter__(item)) if container else []


def wrapped(item: Any) -> list[Any]:
    """What a built-in wrapper holds in no attribute, such as the object of a bound method."""
    kind: type = type(item)
    if kind is MethodType:
        return [item.__self__, item.__func__]
    if kind is BuiltinMethodType:
        return [item.__self__]
    if kind is weakref.ref:
        return [item()]
    if kind in weakref.ProxyTypes:
        with suppress(ReferenceError, AttributeError):
            return [item.__repr__.__self__]
    if kind is ContextVar:
        return [item.get(None)]
    if issubclass(kind, threading.local):
        return [vars(item)]
    if kind is partial:
        return [item.func, item.args, item.keywords]
    if kind is _CACHE:
        # It may hand out a model of the user's. A package's cache holds no such state.
        code = getattr(inspect.unwrap(item), "__code__", None)
        return gc.get_referents(item) if code and is_own(code.co_filename) else []
    return gc.get_referents(item) if issubclass(kind, _WRAPPERS) else []


def variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """A function's default arguments, and the cells of the variables that it closes over."""
    code, defaults = function.__code__, function.__defaults__ or ()
    yield from zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    yield from zip(code.co_freevars, function.__closure__ or (), strict=True)


class Namespace:
    """The globals of a module as an object, since a frame or a function has only their dict."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


class Snapshot:
    """The attributes and the items that one object has now. It copies nothing that they hold."""

    __slots__ = ("_held", "attributes", "item", "keys", "kind", "values")

    def __init__(self, item: Any) -> None:
        self.kind: type = type(item)
        self.item, self.attributes = item, attributes(item)
        self.keys, self.values = contents(item)
        self._held: set[int] | None = None

    @property
    def held(self) -> set[int]:
        """The ids of its attributes and items."""
        if self._held is None:
            self._held = {*map(id, self.values), *map(id, self.attributes.values())}
        return self._held

    def parts(self) -> Iterator[tuple[str, Any]]:
        """All that it held, each with the step that leads there: ``.name``, ``[0]``, ``['w']``."""
        fields = getattr(self.kind, "_fields", None) if self.values else None
        keys = range(len(self.values)) if self.keys is None else self.keys
        for key, value in zip(keys, self.values, strict=True):
            if self.keys is None and fields:
                yield f".{fields[key]}", value
            else:
                yield f"[{key!r}]" if type(key) in ATOMS else "[…]", value
        # A ModelOutput has each of its items as an attribute too.
        items = set(map(id, self.values)) if self.attributes else set()
        yield from ((f".{n}", x) for n, x in self.attributes.items() if id(x) not in items)
        yield from (("", value) for value in wrapped(self.item))

    def is_current(self) -> bool:
        item = self.item
        if self.kind in _PLAIN and not self.attributes:
            # This runs for each object after each run, and most are small or empty containers.
            keys, values = self.keys, self.values
            return len(item) == len(values) and (
                all(map(is_, item, values))
                if keys is None
                else all(map(is_, item.values(), values)) and all(map(is_, item, keys))
            )
        now = attributes(item)
        return (
            type(item) is self.kind
            and now.keys() == self.attributes.keys()
            and all(map(is_, map(now.get, self.attributes), self.attributes.values()))
            and self._has_its_contents()
        )

    def _has_its_contents(self) -> bool:
        keys, values = contents(self.item)
        return (
            len(values) == len(self.values)
            and all(map(is_, values, self.values))
            and all(map(is_, keys or (), self.keys or ()))
        )

    def restore(self, is_restored: Callable[[str], bool]) -> None:
        if type(self.item) is not self.kind:
            # A lazy module and a parametrized one change their class.
            object.__setattr__(self.item, "__class__", self.kind)
        now = attributes(self.item)
        for name in filter(is_restored, self.attributes | now):
            if now.get(name, _MISSING) is not (old := self.attributes.get(name, _MISSING)):
                self._set(name, old)
        if not self._has_its_contents():
            self._fill(self.values)

    def adopt_changes_since(self, earlier: "Snapshot") -> None:
        """Takes what has changed since `earlier` to have been so all along."""
        now, self._held = Snapshot(self.item), None
        for name, value in now.attributes.items():
            if earlier.attributes.get(name, _MISSING) is not value:
                self.attributes[name] = value
        if not earlier._has_its_contents():
            self.keys, self.values = now.keys, now.values

    def substitute(self, by_id: dict[int, Any]) -> Iterator[str]:
        """Puts other objects in place of some that it held, and yields the attributes set."""
        for name, value in self.attributes.items():
            if id(value) in by_id:
                self._set(name, by_id[id(value)])
                yield name
        if not by_id.keys().isdisjoint(map(id, self.values)):
            values = [by_id.get(id(value), value) for value in self.values]
            if issubclass(self.kind, tuple):
                by_id[id(self.item)] = tuple.__new__(self.kind, values)
            else:
                self._fill(values)

    def _set(self, name: str, value: Any) -> None:
        item, is_class = self.item, issubclass(self.kind, type)
        if is_class or self.kind is CellType or name in traits(self.kind).slots:
            base: Any = type if is_class else object
            if value is _MISSING:
                base.__delattr__(item, name)
            else:
                base.__setattr__(item, name, value)
        elif value is _MISSING:
            del object.__getattribute__(item, "__dict__")[name]
        else:
            object.__getattribute__(item, "__dict__")[name] = value

    def _fill(self, values: list[Any]) -> None:
        container = traits(self.kind).container
        if container is frozenset:
            return
        container.clear(self.item)
        if self.keys is None:
            (set.update if container is set else container.extend)(self.item, values)
        for key, value in zip(self.keys or (), values, strict=False):
            container.__setitem__(self.item, key, value)


_MISSING = object()


def is_code(item: Any) -> bool:
    return issubclass(type(item), type | ModuleType | FunctionType | Namespace)


def is_library_code(item: Any) -> bool:
    """Whether it is a module or a class of a framework, of an installed package or of Python."""
    if not issubclass(type(item), type | ModuleType):
        return False
    name = vars(item).get("__module__" if isinstance(item, type) else "__name__")
    filename = getattr(sys.modules.get(str(name)), "__file__", None) or ""
    return is_library(name) or is_installed(filename)
