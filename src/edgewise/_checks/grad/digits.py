"""Finds derivatives of which the function's own dtype leaves too little to check.

Rounding may explain any error, up to a gradient of all zeros, and then it would hide a bug too.
So an error beyond `LOST` never passes, whatever explains it. That also bounds every resolution: a
bug larger than `LOST` plus the error that was seen would have taken the derivative beyond it.

The exception is a derivative that is only rounding noise beside the whole gradient, as for a scale
that a later norm divides out. It counts as zero. Unlike a bug, an underflow or saturation, noise
starts afresh at each point nearby.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from edgewise._checks.grad import thresholds
from edgewise._checks.grad.directions import Field, norm
from edgewise._checks.grad.interfaces import Subject
from edgewise._checks.grad.point import Autodiff, Point, Weights
from edgewise._checks.grad.survey import Survey
from edgewise._checks.grad.vectors import Flat, Leaf
from edgewise._core.memory import tolerating_failure

# The loss scales that are tried, as powers of two, which change nothing but the range.
_SCALES = (8, 15, 24, 40)
# An error dwarfs a derivative if it is this many times larger.
_DWARFS = 4

_UNDERFLOWS = (
    "The gradient underflows, and multiplying the loss by 2**{power} prevents that. Use a loss "
    "scale, as `GradScaler` does, and check the scaled loss, or use a dtype with a larger range"
)
_SATURATES = (
    "The derivative rounds to zero, as happens when a tanh, sigmoid or softmax saturates. Check "
    "with smaller inputs, or compute in higher precision"
)
_ROUNDS = (
    "The rounding error is too large to check the derivative, as happens when large terms cancel "
    "or many values round onto a kink. Try other inputs, or compute in higher precision"
)
_DIFFERS = (
    "Rounding does not explain the difference, but a constant that depends on the dtype would, "
    "such as the default `eps` of a normalization layer. Set that constant explicitly, or try "
    "other inputs"
)


class _Sizes(NamedTuple):
    exact: float
    # These two are shares of that norm. The second is where the function's own derivative is zero.
    error: float
    zeroed: float


@dataclass
class Digits:
    """Finds out why the native derivative of some arrays is far from the exact one."""

    subject: Subject
    survey: Survey
    # Those of the shadow.
    probes: list[tuple[Autodiff, Field]]
    # The least error that the dtype is allowed.
    floor: float
    # The error that rounding alone gives each array.
    noise: dict[Leaf, float]

    @property
    def is_reverse(self) -> bool:
        return self.survey.point.mode == "reverse"

    def settle(self, leaves: list[Leaf]) -> dict[Leaf, float]:
        """Adds its verdicts to the survey, and returns the relative errors that it measured."""
        if not leaves:
            return {}
        survey, sizes = self.survey, self._sizes(leaves)
        lost = {leaf: own for leaf, own in sizes.items() if not own.error <= thresholds.LOST}
        underflows = self._underflows(lost)
        survey.negligible |= self._negligible({x: lost[x] for x in lost if x not in underflows})
        for leaf, own in sizes.items():
            if leaf not in lost:
                whole, element = survey.in_own_dtype[leaf]
                bound = thresholds.LOST + own.error
                in_one = bound * math.sqrt(leaf.size if self.is_reverse else len(survey.point.y))
                survey.in_own_dtype[leaf] = min(whole, bound), min(element, in_one)
            elif leaf in underflows:
                self._doubt(leaf, own, underflows[leaf])
            elif leaf not in survey.negligible:
                cause = _ROUNDS if self._is_noisy(leaf) else _DIFFERS
                self._doubt(leaf, own, _SATURATES if own.zeroed > thresholds.LOST else cause)
        return {leaf: own.error for leaf, own in sizes.items()}

    def excuse(self, blamed: list[Leaf]) -> None:
        """Neither an error that a loss scale removes, nor faint noise, is a bug in a rule."""
        sizes = self._sizes(blamed)
        for leaf, cause in self._underflows(sizes).items():
            self.survey.findings.pop(leaf, None)
            self._doubt(leaf, sizes.pop(leaf), cause)
        for leaf in self._negligible(sizes):
            self.survey.findings.pop(leaf, None)
            self.survey.doubts.pop(leaf, None)
            self.survey.negligible.add(leaf)

    def _doubt(self, leaf: Leaf, sizes: _Sizes, cause: str) -> None:
        seen = f"differs by {sizes.error:.0%} from the exact one, which has"
        if sizes.zeroed == 1:
            seen = "is zero, while the exact one has"
        self.survey.doubts[leaf] = (
            f"in {self.subject.native.precision.name} its derivative {seen} a norm of "
            f"{sizes.exact:.2g}. {cause}"
        )

    def _underflows(self, sizes: dict[Leaf, _Sizes]) -> dict[Leaf, str]:
        """Those that a loss scale restores, each with the advice."""
        causes: dict[Leaf, str] = {}
        for power in _SCALES if self.is_reverse else ():
            with tolerating_failure():
                pending = [leaf for leaf in sizes if leaf not in causes]
                for leaf, scaled in self._sizes(pending, scale=2.0**power).items():
                    plain = sizes[leaf]
                    # Rounding in the forward pass may leave an error that no scale removes.
                    is_restored = (
                        scaled.zeroed < thresholds.LOST / 4 and plain.zeroed > thresholds.LOST
                    )
                    if scaled.error < plain.error / 4 or (is_restored and scaled.error < math.inf):
                        causes[leaf] = _UNDERFLOWS.format(power=power)
        return causes

    def _negligible(self, sizes: dict[Leaf, _Sizes]) -> set[Leaf]:
        """Those that are lost in rounding noise, which is faint beside the whole gradient."""
        faint = [
            leaf
            for leaf, own in sizes.items()
            if own.error > thresholds.LOST and self._is_noisy(leaf)
            if own.error * own.exact <= self.floor * self._size_of_all
        ]
        return set(faint) - set(self._still_lost(self._steady(faint)))

    def _is_noisy(self, leaf: Leaf) -> bool:
        return thresholds.ROUNDING_MARGIN * self.noise.get(leaf, 0.0) > thresholds.LOST

    def _steady(self, leaves: list[Leaf]) -> list[Leaf]:
        """Those whose error points the same way when the inputs move by a float or two."""
        inputs = self.survey.inputs
        here = {
            (probe, leaf): error / (norm(error) or 1.0)
            for probe, leaf, _, error in self._errors(leaves)
        }
        for point in inputs.around(self.survey.point, self.floor, inputs.sizes):
            with tolerating_failure():
                excess = dict.fromkeys(leaves, 0.0)
                for probe, leaf, exact, error in self._errors(leaves, point=point):
                    along = float((error * here[probe, leaf]).sum())
                    # Noise that dwarfs the derivative has some part in any direction, by chance.
                    least = max(norm(exact) / 2, norm(error) - _DWARFS * norm(exact))
                    excess[leaf] += along - thresholds.LOST * least
                leaves = [leaf for leaf in leaves if not excess[leaf] <= 0]
        return leaves

    def _still_lost(self, leaves: list[Leaf]) -> list[Leaf]:
        """Terms that cancel by chance, as for balanced labels, do not a little further off."""
        for point in self.survey.inputs.around(self.survey.point, 8 * self.floor):
            with tolerating_failure():
                sizes = self._sizes(leaves, point=point)
                leaves = [x for x, own in sizes.items() if not own.error <= thresholds.LOST / 2]
        return leaves

    @cached_property
    def _size_of_all(self) -> float:
        """The norm of the exact derivative over all arrays."""
        return math.hypot(*(own.exact for own in self._sizes(self.survey.inputs.leaves).values()))

    def _sizes(
        self, leaves: Iterable[Leaf], scale: float = 1.0, point: Point | None = None
    ) -> dict[Leaf, _Sizes]:
        """Over all the probes, since one of them may meet a small derivative by chance."""
        norms = {leaf: np.zeros(3) for leaf in leaves}
        for _, leaf, exact, error in self._errors(list(norms), scale, point):
            found = norm(exact), norm(error), norm(exact * (error == -exact))
            norms[leaf] = np.hypot(norms[leaf], found)
        sizes, rms_factor = {}, math.sqrt(len(self.probes))
        for leaf, (size, *parts) in norms.items():
            shares = (float(part / size) if size else 0.0 for part in parts)
            sizes[leaf] = _Sizes(float(size) / rms_factor, *shares)
        return sizes

    def _errors(
        self, leaves: list[Leaf], scale: float = 1.0, point: Point | None = None
    ) -> Iterator[tuple[int, Leaf, Flat, Flat]]:
        """The number of each probe and each array, with its exact derivative and its error."""
        xp = self.subject.space.xp if self.is_reverse else np
        for probe, (autodiff, direction) in enumerate(self.probes):
            shadow = autodiff.at(point) if point else autodiff
            scaled = Weights(autodiff.weights.values * scale, autodiff.weights.strided)
            native = shadow.run_by(self.subject.native).weighted(scaled)
            for leaf in leaves:
                exact = self._derivative(shadow, direction, leaf)
                error = self._derivative(native, direction, leaf) / scale - exact
                # An infinite derivative, as at a cusp, is judged as a kink.
                is_finite = xp.isfinite(exact)
                yield probe, leaf, xp.where(is_finite, exact, 0.0), xp.where(is_finite, error, 0.0)

    def _derivative(self, autodiff: Autodiff, direction: Field, leaf: Leaf) -> Flat:
        if self.is_reverse:
            return self.subject.space.to_float64(autodiff.gradient(leaf))
        return autodiff.output_terms(direction.only(leaf)) / self.survey.inputs.typical[leaf]
