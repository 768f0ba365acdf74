"""The calls of custom rules in one run, kept so that each can be made again by itself."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from edgewise._checks.grad.vectors import Leaf
from edgewise._core.dtypes import narrowest
from edgewise._core.location import Location

# So many calls of one kind keep their operands. After those, fewer and fewer do.
_ALL_KEPT = 16

# What is done to a varied array before the rule gets it.
Preparation = Callable[[Any], Any]


@dataclass(frozen=True)
class Operand:
    """An input of a rule that depends on what check_grad varies."""

    name: str
    # The arrays whose gradients pass through it, nearest first.
    behind: list[Leaf]


@dataclass(eq=False)
class RuleCall:
    rule: Location
    called_from: Location
    # Calls of one kind run the same code on operands of the same shapes and dtypes.
    kind: Hashable
    operands: list[Operand]
    # From the arrays of `operands` to all the results.
    function: Callable[..., Sequence[Any]] | None
    arrays: list[Any]
    # The rules whose derivative goes through this call.
    within: frozenset[Location]
    # The positions of the results that get a gradient. A rule need not be right for the others.
    used: set[int] = field(default_factory=set)

    def used_results(self, *arrays: Any) -> Any:
        assert self.function is not None
        results = self.function(*arrays)
        return results[0] if len(results) == 1 else {i: results[i] for i in sorted(self.used)}


class CallLog:
    """Frees the operands of most calls in a long loop, but never those of the last."""

    def __init__(self) -> None:
        self.calls: list[RuleCall] = []
        self._counts: Counter[Hashable] = Counter()
        self._latest: dict[Hashable, RuleCall] = {}

    def add(self, call: RuleCall) -> None:
        earlier = self._counts[call.kind]
        is_power_of_two = earlier.bit_count() == 1
        if earlier > _ALL_KEPT and not is_power_of_two:
            previous = self._latest[call.kind]
            previous.function, previous.arrays = None, []
        self._counts[call.kind] += 1
        self._latest[call.kind] = call
        self.calls.append(call)


def substituted(
    args: Sequence[Any], prepare: dict[int, Preparation], arrays: Sequence[Any]
) -> list[Any]:
    """The arguments of a call, with `arrays` at the positions that `prepare` has."""
    given = dict(zip(prepare, arrays, strict=True))
    return [prepare[i](given[i]) if i in given else arg for i, arg in enumerate(args)]


def structure_of(array: Any, xp: Any) -> Preparation:
    """A function that keeps a symmetric or triangular matrix so, and changes no other array.

    A rule for a covariance or a Cholesky factor need only be right for changes of that form. That
    does not hold for an input of the function itself, which is moved in every direction.
    """
    if array.ndim < 2 or not 1 < array.shape[-1] == array.shape[-2] or 0 in array.shape:
        return unchanged
    has_lower, has_upper = bool(xp.tril(array, -1).any()), bool(xp.triu(array, 1).any())
    if has_lower != has_upper:
        return xp.tril if has_lower else xp.triu  # type: ignore[no-any-return]
    eps = narrowest([str(array.dtype).removeprefix("torch.")]).eps
    is_symmetric = abs(array - array.mT.conj()).max() <= 4 * eps * abs(array).max()
    return _symmetrized if has_lower and is_symmetric else unchanged


def unchanged(array: Any) -> Any:
    return array


def _symmetrized(array: Any) -> Any:
    return (array + array.mT.conj()) / 2
