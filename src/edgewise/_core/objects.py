"""Reads what any Python object holds.

It goes through the built-in types alone, and never through an object's own methods. Those may
refuse (transformers' ``ModelOutput``), load something (a lazy module) or forward (a proxy).
"""

import gc
import inspect
import sys
import threading
import weakref
from collections import ChainMap, OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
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
from edgewise._core.location import is_installed, is_library
from edgewise._core.undo import caches

# They hold nothing.
ATOMS = {str, bytes, int, bool, float, complex, type(None), range, slice, object, CodeType}

# What these packages write is a log, and is left as it is.
LOGGERS = {
    *("logging", "loguru", "absl", "rich", "tqdm", "IPython", "ipykernel", "tornado", "zmq"),
    *("aim", "clearml", "comet_ml", "mlflow", "neptune", "tensorboard", "tensorboardX", "wandb"),
    *("_pytest", "coverage", "debugpy", "execnet"),
}
# The objects of these are tied to the operating system, or hold the state of a compiler.
_LEFT_ALONE = LOGGERS | {
    *("_io", "_thread", "asyncio", "concurrent", "multiprocessing", "queue", "socket", "sqlite3"),
    *("subprocess", "tempfile", "threading", "weakref", "_weakrefset"),
    *("filelock", "jinja2", "mpmath", "networkx", "setuptools", "sympy", "triton", "edgewise"),
}
_CONTAINERS = (OrderedDict, dict, list, deque, set, tuple, frozenset, bytearray)
_WRAPPERS = (partial, property, staticmethod, classmethod, MappingProxyType, memoryview)
# Their objects describe code, and lead only to more descriptions.
_DESCRIPTIONS = ("typing", "typing_extensions", "dataclasses", "inspect")
# A DataFrame keeps its columns in these fields of extension types. They can be set like slots.
_PANDAS_FIELDS = (
    *("axes", "blocks", "_blknos", "_blklocs", "_is_consolidated", "_known_consolidated"),
    *("values", "_mgr_locs"),
)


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
    # Whether it has a base in a package's C, C++ or Rust code, whose state Python cannot read.
    is_extension: bool
    # The attributes that code of a framework works on. None stands for all of them.
    inherited: frozenset[str] | None
    # Those that are not saved, such as the attributes of `Thread` in the user's subclass of it.
    hidden: frozenset[str]


def _find_traits(kind: type) -> Traits:
    bases = kind.__mro__[:-1]
    left_alone = [base for base in bases if is_left_alone(base.__module__)]
    is_users = not is_library(kind.__module__) and kind not in left_alone
    methods = [code for base in left_alone if is_users for code in _methods_of(base).values()]
    hidden = {name for code in methods for name in mentions(code).stored}
    # pandas caches facts about objects that never change, such as the NaN that fills a column.
    if str(kind.__module__).startswith("pandas"):
        hidden.add("_cache")
    is_dtype = any(base.__module__ == "pandas.core.dtypes.base" for base in bases)
    is_description = is_dtype or kind.__module__ in _DESCRIPTIONS
    return Traits(
        container=next((container for container in _CONTAINERS if container in bases), None),
        slots={
            name: slot
            for base in bases
            for name, slot in vars(base).items()
            if _is_field(base, name, slot)
        },
        has_dict=any("__dict__" in vars(base) for base in bases),
        is_iterator=_is_iterator(kind),
        is_left_alone=(bool(left_alone) and not is_users) or is_description,
        # ml_dtypes adds scalars and dtypes to NumPy, which hold no state.
        is_extension=not any(base.__module__ == "numpy" for base in bases)
        and any(
            type(vars(base).get("__new__")) is BuiltinMethodType and not is_library(base.__module__)
            for base in bases
        ),
        inherited=_inherited(kind),
        hidden=frozenset(hidden),
    )


traits: Callable[[type], Traits] = lru_cache(4096)(_find_traits)


def _is_field(base: type, name: str, slot: object) -> bool:
    if base.__module__ == "pandas._libs.internals":
        return name in _PANDAS_FIELDS
    return "__slots__" in vars(base) and type(slot) is MemberDescriptorType


def _is_iterator(kind: type) -> bool:
    """A loader whose `__iter__` starts a new epoch is no iterator, though it has `__next__`."""
    # A weak proxy has every special method, whatever it stands for.
    if kind in weakref.ProxyTypes or any(base.__module__ == "_io" for base in kind.__mro__):
        return False
    methods = ChainMap(*(dict(vars(base)) for base in kind.__mro__))
    start = methods.get("__iter__")
    # ``return self`` mentions no name.
    restarts = type(start) is FunctionType and bool(start.__code__.co_names)
    return "__next__" in methods and not restarts


def _inherited(kind: type) -> frozenset[str] | None:
    # A private part of a framework, such as torch._dynamo, keeps no state of the user's.
    public = [
        base
        for base in kind.__mro__[:-1]
        if is_library(base.__module__) and "._" not in ".".join(str(base.__module__).split(".")[:2])
    ]
    if kind in public and kind.__module__.startswith("torch"):
        return None
    return frozenset().union(*map(_worked_on, public))


@lru_cache(1024)
def _worked_on(base: type) -> frozenset[str]:
    """What `__init__` names, and since torch.compile hides that, private names in any method."""
    return frozenset(
        name
        for method_name, code in _methods_of(base).items()
        for name in mentions(code).names
        if method_name == "__init__" or name.startswith("_")
    )


def _methods_of(base: type) -> dict[str, CodeType]:
    methods = {n: inspect.unwrap(x) for n, x in vars(base).items() if type(x) is FunctionType}
    return {name: x.__code__ for name, x in methods.items() if inspect.isfunction(x)}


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
    for name in own.hidden:
        found.pop(name, None)
    return found


def contents(item: Any) -> tuple[list[Any] | None, list[Any]]:
    """The keys of a container, if it has any, and its items."""
    kind: type = type(item)
    container = traits(kind).container
    if container in (dict, OrderedDict):
        return list(container.keys(item)), list(container.values(item))
    return None, list(container.__iter__(item)) if container else []


class Wrapper:
    """The base of a class of edgewise's that stands in for a function of the user's."""

    __wrapped__: Any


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
    if issubclass(kind, Wrapper):
        return [item.__wrapped__]
    if kind is partial:
        return [item.func, item.args, item.keywords]
    if kind is caches.CACHE:
        return caches.held_by(item) if caches.is_own_cache(item) else []
    # A writer of the module `csv` holds the `write` of its file.
    is_wrapper = issubclass(kind, _WRAPPERS) or kind.__module__ == "_csv"
    return gc.get_referents(item) if is_wrapper else []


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


def is_code(item: Any) -> bool:
    return issubclass(type(item), type | ModuleType | FunctionType | Namespace)


def is_library_code(item: Any) -> bool:
    """Whether it is a module or a class of a framework, of an installed package or of Python."""
    if not issubclass(type(item), type | ModuleType):
        return False
    name = vars(item).get("__module__" if isinstance(item, type) else "__name__")
    filename = getattr(sys.modules.get(str(name)), "__file__", None) or ""
    return is_library(name) or is_installed(filename)
