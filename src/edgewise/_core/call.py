"""The call that a diagnostic was asked about, and the errors for one that makes no sense."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


class Misuse(ValueError):
    """The diagnostic was called wrongly, which shows only once `fn` has run."""


class CannotUndo(RuntimeError):
    """`fn` was stopped before it did something that could not have been undone."""


class TooLargeToSave(CannotUndo, MemoryError):
    """`fn` names more data than can be saved."""


class Stopped(BaseException):
    """Carries a `CannotUndo` past any ``except Exception`` of fn's."""


@contextmanager
def stopping_the_run() -> Iterator[None]:
    try:
        yield
    except CannotUndo as error:
        raise Stopped(error) from None


@dataclass(frozen=True)
class Call:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # None selects everything, also what is no positional argument.
    argnums: tuple[int, ...] | None

    def selects(self, argnum: int | None) -> bool:
        return self.argnums is None or argnum in self.argnums

    @property
    def summary(self) -> str:
        return ", ".join(map(_summary, self.args)) or "no arguments"

    def require_inputs(self, argnums_found: Sequence[int | None], expected: str) -> None:
        """Refuse a call with nothing to differentiate."""
        for argnum in self.argnums or ():
            if argnum not in argnums_found:
                raise Misuse(
                    f"argnums names argument {argnum}, which has nothing to differentiate: "
                    f"expected {expected}, got {_summary(self.args[argnum])}"
                )
        if not argnums_found:
            raise Misuse(f"nothing to differentiate: expected {expected}, got {self.summary}")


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


def _summary(value: Any) -> str:
    kind = type(value).__name__.replace("ArrayImpl", "Array")
    return f"{kind} of {value.dtype}" if hasattr(value, "dtype") else kind
