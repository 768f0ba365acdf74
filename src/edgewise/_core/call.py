"""The call that a diagnostic was asked about, and the framework that it belongs to."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

from edgewise._core.state import Snapshot, captured, is_random_generator, reachable

# The name of each framework's array type.
_FRAMEWORKS = {"jax": "Array", "torch": "Tensor"}


class Reached(NamedTuple):
    item: Any
    argnum: int | None
    path: str
    # Reached through a variable that fn reads, and not through fn itself or an argument.
    is_captured: bool


@dataclass(frozen=True)
class Call:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # None selects everything, also what is no positional argument.
    argnums: tuple[int, ...] | None

    @cached_property
    def reached(self) -> list[Reached]:
        """Every object that the call can be seen to reach, under the best name that it has."""
        roots = [Reached(value, i, "", False) for i, value in enumerate(self.args)]
        roots += [Reached(value, None, name, False) for name, value in self.kwargs.items()]
        roots += [Reached(self.fn, None, "", False)]
        roots += [Reached(value, None, name, True) for name, value in captured(self.fn)]
        # A parameter is named after its model, which is callable, and not after its optimizer.
        roots.sort(key=lambda r: (not self.selects(r.argnum), r.is_captured, not callable(r.item)))
        seen: set[int] = set()
        return [
            Reached(item, root.argnum, path, root.is_captured)
            for root in roots
            for path, item in reachable(root.item, root.path, seen)
        ]

    def again(self) -> "Call":
        """The same call, to see what it reaches now."""
        return replace(self)

    def selects(self, argnum: int | None) -> bool:
        return self.argnums is None or argnum in self.argnums

    def snapshot(self, is_model: Callable[[Any], bool]) -> Snapshot:
        """The Python state of the arguments, and of captured models and random generators."""
        seen: set[int] = set()

        def owned() -> Iterator[Any]:
            for item, _, _, is_captured in self.reached:
                if not is_captured:
                    yield item
                elif is_model(item) or is_random_generator(item):
                    yield from (part for _, part in reachable(item, seen=seen))

        return Snapshot(owned())

    @property
    def _came(self) -> str:
        return ", ".join(map(_summary, self.args)) or "no arguments"

    def require_inputs(self, argnums_found: Sequence[int | None], expected: str) -> None:
        """Refuse a call with nothing to differentiate."""
        for argnum in self.argnums or ():
            if argnum not in argnums_found:
                raise ValueError(
                    f"argnums names argument {argnum}, which has nothing to differentiate: "
                    f"expected {expected}, got {_summary(self.args[argnum])}"
                )
        if not argnums_found:
            raise ValueError(f"nothing to differentiate: expected {expected}, got {self._came}")

    def backend(self, framework: str | None) -> ModuleType:
        if framework is None:
            framework = self._framework()
        elif framework not in _FRAMEWORKS:
            raise ValueError(f"framework must be 'jax', 'torch' or None, got {framework!r}")
        elif find_spec(framework) is None:
            raise ModuleNotFoundError(
                f"framework={framework!r} needs {framework}: install edgewise[{framework}]"
            )
        return import_module(f"edgewise._backends.{framework}")

    def _framework(self) -> str:
        # A framework that was never imported can have made no array.
        types = {
            n: getattr(sys.modules[n], t) for n, t in _FRAMEWORKS.items() if sys.modules.get(n)
        }
        for is_captured in (False, True):
            found = {
                name: place_name(place.argnum, place.path)
                for place in reversed(self.reached)
                for name, array in types.items()
                if place.is_captured == is_captured and isinstance(place.item, array)
            }
            if len(found) > 1:
                raise TypeError(
                    f"expected arrays of one framework, got a JAX array in {found['jax']} and a "
                    f"tensor in {found['torch']}; if fn converts between them, pass framework="
                )
            if found:
                return next(iter(found))
        if not any(map(find_spec, _FRAMEWORKS)):
            raise TypeError(
                "expected a JAX array or a PyTorch tensor, but neither framework is installed: "
                "install edgewise[jax] or edgewise[torch]"
            )
        raise TypeError(
            f"expected a JAX array or a PyTorch tensor among the arguments, got {self._came}; "
            "convert them, or pass framework='jax' or framework='torch'"
        )


def describe_call(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    argnums: int | Sequence[int] | None,
) -> Call:
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {_summary(fn)}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a mapping or None, got {_summary(kwargs)}")
    if argnums is None:
        return Call(fn, args, dict(kwargs or {}), None)
    positions = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not positions or not all(type(i) is int and -len(args) <= i < len(args) for i in positions):
        raise ValueError(
            f"argnums must be positions among the {len(args)} arguments, got {argnums!r}"
        )
    return Call(fn, args, dict(kwargs or {}), tuple(sorted({i % len(args) for i in positions})))


def place_name(argnum: int | None, path: str) -> str:
    """How a message names an array: ``argument 0 ['w']``, or a path alone."""
    return path or "fn" if argnum is None else f"argument {argnum} {path}".strip()


def result_name(path: str) -> str:
    return f"result {path}" if path else "the result"


def _summary(value: Any) -> str:
    kind = type(value).__name__.replace("ArrayImpl", "Array")
    return f"{kind} of {value.dtype}" if hasattr(value, "dtype") else kind
