"""Decides which output of one side belongs with which of the other, and measures their gap.

Results are paired by name or else in order. Gradients and changed state have other names in a port,
so what is left of those is paired by its values.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgewise._checks.divergence import thresholds
from edgewise._checks.divergence.record import Node
from edgewise._checks.divergence.sides import Side, Sides, Values
from edgewise._checks.divergence.summary import Floats, as_real, ordinary, summarize
from edgewise._core.call import Misuse
from edgewise._core.dtypes import PRECISIONS
from edgewise._core.report import Unchecked

_GRADIENT = "the gradient of "


@dataclass
class Pair:
    # On each side. Several are joined into one. With none, `unchanged` stands in.
    names: tuple[Sequence[str], Sequence[str]]
    role: str
    # The order of the candidate's axes that fits. None where only sorted values can be compared.
    axes: tuple[int, ...] | None = ()
    unchanged: NDArray[Any] | None = None
    # The size of a typical value.
    scale: float = 1.0
    is_whole: bool = False

    @property
    def name(self) -> str:
        first, second = (", ".join(names) for names in self.names)
        is_one = first == second or not (first and second) or self.role == "result"
        return first or second if is_one else f"{first} against {second}"

    def side(self, position: int, values: Values) -> Floats:
        parts: list[Any] = [values[name].values for name in self.names[position]]
        parts = parts or [self.unchanged]
        arrays = [as_real(np.asarray(part)).astype(np.float64, copy=False) for part in parts]
        if self.axes is None:
            return np.sort(np.concatenate([array.ravel() for array in arrays]))
        return arrays[0].squeeze().transpose(self.axes) if position and self.axes else arrays[0]

    def both(self, values: Sequence[Values]) -> tuple[Floats, Floats]:
        first, second = (self.side(position, own) for position, own in enumerate(values))
        return first, second.reshape(first.shape)

    def gaps(self, first: Floats, second: Floats) -> Floats:
        """Of each element: the difference, over the larger magnitude plus the typical one."""
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = np.abs(first - second) / (np.maximum(np.abs(first), np.abs(second)) + self.scale)
        if not np.isnan(gaps).any():
            return gaps
        is_same = (first == second) | (np.isnan(first) & np.isnan(second))
        return np.where(is_same, 0, np.nan_to_num(gaps, nan=1))

    def gap(self, values: Sequence[Values]) -> float:
        return float(self.gaps(*self.both(values)).max(initial=0))

    def shift(self, position: int, before: Values, after: Values) -> float:
        """How far one side's values have moved from one run to another."""
        if any(
            name not in after or after[name].values.shape != before[name].values.shape
            for name in self.names[position]
        ):
            return 1.0
        first, second = self.side(position, before), self.side(position, after)
        return float(self.gaps(first, second).max(initial=0))


class Pairing:
    def __init__(self, sides: Sides) -> None:
        self.sides, self.values = sides, [side.record.values for side in sides]
        self.pairs: list[Pair] = []
        self.unchecked: list[Unchecked] = []
        self.notes: list[str] = []
        results = results_paired(self.values)
        self.pairs += [self._pair(first, second, "result") for first, second in results]
        for role in ("gradient", "state"):
            self._pair_all(role)
        if not self.pairs:
            raise Misuse(
                "nothing to compare: expected both functions to return arrays or to change some"
                f"\n{_structures(self.values)}"
            )
        self._set_scales()

    def _pair_all(self, role: str) -> None:
        left = [{n: v for n, v in own.items() if v.role == role} for own in self.values]
        has_both = all(left)
        for first, second in (*_by_name(left), *_by_value(left)):
            self.pairs.append(self._pair(first, second, role))
        for position, own in enumerate(left):
            for name in list(own):
                if (unchanged := self._unchanged(position, name)) is not None:
                    alone = ([name], []) if position == 0 else ([], [name])
                    self.pairs.append(Pair(alone, role, unchanged=unchanged))
                    del own[name]
        large = [[name for name, value in own.items() if value.values.size > 1] for own in left]
        sizes = [sum(own[n].values.size for n in ns) for own, ns in zip(left, large, strict=True)]
        if sizes[0] == sizes[1] > 0:
            # As where one side has three matrices for queries, keys and values, and the other one.
            self.pairs.append(Pair((large[0], large[1]), role, None))
            large = [[], []]
        for side, names, others in zip(self.sides, large, large[::-1], strict=True):
            if names and (others or (role == "gradient" and side.grad and not has_both)):
                reason = "the other side has nothing of that size to compare it with"
                self.unchecked.append(Unchecked(f"{listed(names)} of the {side.name}", reason))
            elif names:
                verb = "computes" if role == "gradient" else "changes"
                self.notes.append(f"Only the {side.name} {verb} {listed(names)}: not compared.")

    def _unchanged(self, position: int, name: str) -> NDArray[Any] | None:
        """What the other side has, if it reads the same array and leaves it as it is."""
        other, value = self.sides[1 - position], self.values[position][name]
        if (leaf := _leaf_named(self.sides[position], name)) is None:
            return None
        for twin in other.record.leaves:
            is_same = twin.array is leaf.array or (leaf.is_telling and _is_copy(leaf, twin))
            if is_same and twin.array is not None and twin.shape == value.values.shape:
                if value.role == "state" and twin.name not in other.record.values:
                    return other.backend.arrays.host(twin.array)
                has_gradients = any(v.role == "gradient" for v in other.record.values.values())
                is_due = has_gradients and getattr(twin.array, "requires_grad", False)
                if is_due and _GRADIENT + twin.name not in other.record.values:
                    return np.zeros_like(value.values) if value.role == "gradient" else None
        return None

    def _pair(self, first: str, second: str, role: str) -> Pair:
        a, b = (
            own[n].values.squeeze() for own, n in zip(self.values, (first, second), strict=True)
        )
        pair = Pair(([first], [second]), role, is_whole=a.dtype.kind in "biu")
        if a.shape == b.shape and (role == "result" or not self._may_be_turned(first, second)):
            return pair
        a, b = as_real(a), as_real(b)
        orders = islice(permutations(range(b.ndim)), thresholds.MOST_ORDERS)
        fitting = [axes for axes in orders if b.transpose(axes).shape == a.shape]
        # With heads on an axis of their own, or with none, the order may be the same.
        options: list[tuple[int, ...] | None] = [*fitting, ()]
        errors = [_error(a, b.transpose(axes) if axes else b) for axes in options]
        if role != "result" and not fitting:
            options.append(None)
            errors.append(2 * _error(np.sort(a, None), np.sort(b, None)))
        pair.axes = options[int(np.argmin(errors))]
        if role == "result" and pair.axes:
            self.notes.append(f"The candidate's axes are taken as {pair.axes} in {second}.")
        return pair

    def _may_be_turned(self, *names: str) -> bool:
        """A square weight may be stored either way round, and then so is its gradient."""
        first, second = map(_leaf_named, self.sides, names)
        if first is None or second is None:
            return self.sides.reference.backend is not self.sides.candidate.backend
        return not _is_copy(first, second)

    def _set_scales(self) -> None:
        natives = [side.native for side in self.sides]
        sizes = [max(map(_typical, pair.both(self.values))) for pair in self.pairs]
        for pair, size in zip(self.pairs, sizes, strict=True):
            kin = [s for p, s in zip(self.pairs, sizes, strict=True) if p.role == pair.role]
            rounding = max(map(_typical, pair.both(natives)))
            # What should be zero, as the gradient of a bias before a softmax, is all rounding.
            if size <= max(rounding * thresholds.ZERO, max(kin) * thresholds.FLOAT64_NOISE):
                size = max(
                    float(np.median(kin)), max(kin) * self.sides.eps, rounding / self.sides.eps
                )
            pair.scale = size or 1.0


def results_paired(values: Sequence[Values]) -> list[tuple[str, str]]:
    first, second = ([n for n, v in own.items() if v.role == "result"] for own in values)
    pairs = list(zip(first, first if set(first) == set(second) else second, strict=False))
    sizes = [[as_real(own[pair[i]].values).size for pair in pairs] for i, own in enumerate(values)]
    if len(first) != len(second) or sizes[0] != sizes[1]:
        raise Misuse(
            "the results cannot be paired: expected as many arrays on each side, of the same "
            "sizes. Wrap one side in a function that picks or slices its results"
            f"\n{_structures(values)}"
        )
    return pairs


def _structures(values: Sequence[Values]) -> str:
    lines = []
    for side, own in zip(("reference", "candidate"), values, strict=True):
        results = [(name, value) for name, value in own.items() if value.role == "result"]
        lines.append(f"the {side} returns{':' if results else ' no array'}")
        lines += [f"    {name}: {v.dtype}{list(v.values.shape)}" for name, v in results[:12]]
        lines += [f"    and {len(results) - 12} more"] if len(results) > 12 else []
    return "\n".join(lines)


def _by_name(left: list[Values]) -> Iterator[tuple[str, str]]:
    """The same path, or the same but for the variable that it starts from."""
    for key in (str, lambda name: name.partition(".")[2]):
        keyed: list[dict[str, list[str]]] = [{}, {}]
        for own, by_key in zip(left, keyed, strict=True):
            for name in own:
                by_key.setdefault(key(name), []).append(name)
        for path, (first, *more) in keyed[0].items():
            others = keyed[1].get(path, [])
            is_plain = path and not more and len(others) == 1
            if is_plain and left[0][first].values.size == left[1][others[0]].values.size:
                del left[0][first], left[1][others[0]]
                yield first, others[0]


def _by_value(left: list[Values]) -> Iterator[tuple[str, str]]:
    """The nearest first. Single numbers, such as counters and timers, could be paired with any."""
    first, second = (
        {name: summarize(value.values) for name, value in own.items() if value.values.size > 1}
        for own in left
    )
    distances = [
        (_error(a.features, b.features) / (a.features[1] + b.features[1] or 1), i, j, one, other)
        for i, (one, a) in enumerate(first.items())
        for j, (other, b) in enumerate(second.items())
        if a.size == b.size
    ]
    counts = [[summary.size for summary in own.values()] for own in (first, second)]
    for distance, _, _, one, other in sorted(distances):
        # Where one side has more of this size, a far one may be the one too many.
        size = first[one].size
        is_due = counts[0].count(size) == counts[1].count(size) or distance < thresholds.NEAR
        if is_due and one in left[0] and other in left[1]:
            del left[0][one], left[1][other]
            yield one, other


def _leaf_named(side: Side, name: str) -> Node | None:
    name = name.removeprefix(_GRADIENT)
    return next((leaf for leaf in side.record.leaves if leaf.name == name), None)


def _is_copy(first: Node, second: Node) -> bool:
    """Whether they have the same values at the same places, but for rounding."""
    eps = max(PRECISIONS[n.dtype].eps if n.dtype in PRECISIONS else 0 for n in (first, second))
    a, b = first.summary.placed, second.summary.placed
    return first.shape == second.shape and bool(np.allclose(a, b, eps, 0))


def _error(first: NDArray[Any], second: NDArray[Any]) -> float:
    return float(np.abs(ordinary(first) - ordinary(second)).sum())


def _typical(values: Floats) -> float:
    flat = ordinary(values)
    return float(np.abs(flat).sum() / (np.count_nonzero(flat) or math.inf))


def listed(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} more"
