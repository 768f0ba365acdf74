"""Measures derivatives by finite differences, and how far each measurement can be trusted.

Steps are fractions of a direction that has the size of the inputs.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from edgewise._checks.grad import thresholds
from edgewise._checks.grad.directions import AnyDirection, Field, norm
from edgewise._checks.grad.point import Autodiff, Point
from edgewise._checks.grad.vectors import Vector
from edgewise._core.dtypes import FLOAT64, Precision

# Large enough that float32 code inside the function always sees it.
QUICK_STEP = 2.0**-22
# A derivative that is off by this many times the gap between its two sides is not off by noise.
_SMOOTH = 32


def ladder(precision: Precision, smallest: float = 0.0, largest: float = 1.0) -> list[float]:
    """Step sizes in a ratio that is no power of two, so that rounding errors do not repeat."""
    step, top, ratio = (
        (2.0**-44, 2.0**-5, 5.9) if precision is FLOAT64 else (2 * precision.eps, 2.0**-1.5, 2.3)
    )
    steps = step * ratio ** np.arange(math.log(top / step, ratio))
    return [float(s) for s in steps if smallest <= s <= largest]


class Rung(NamedTuple):
    """The function one step to each side."""

    step: float
    ahead: float
    behind: float
    # The size of the derivatives, and of the gaps between one-sided derivatives, over all results.
    response: float
    gap: float

    @property
    def derivative(self) -> float:
        return (self.ahead - self.behind) / (2 * self.step)


@dataclass(frozen=True)
class Estimate:
    """A measured derivative with its estimated error. The other numbers are those of its `Rung`."""

    derivative: float = math.nan
    error: float = math.inf
    step: float = math.nan
    response: float = 0.0
    gap: float = 0.0
    # The one-sided derivatives stay apart as the step shrinks.
    gap_persists: bool = False
    # The function changes as much over tiny steps as over this one.
    is_noise: bool = False

    @property
    def margin(self) -> float:
        return thresholds.MARGIN * self.error

    @property
    def is_sharp(self) -> bool:
        return self.margin <= thresholds.SHARP * max(abs(self.derivative), self.response)

    def is_rough(self, tolerance: float) -> bool:
        return self.gap_persists and self.gap > 2 * self.margin + tolerance


@dataclass(frozen=True)
class Reading:
    """A claimed derivative beside the measured one."""

    direction: Field
    claimed: float
    # The norm of the terms of the claimed derivative, which is what a random sum of them comes to.
    size: float
    measured: Estimate
    # A derivative of this size would be an ordinary one.
    reference: float

    @property
    def discrepancy(self) -> float:
        return abs(self.claimed - self.measured.derivative)

    @property
    def tolerance(self) -> float:
        return self.measured.margin + thresholds.AGREEMENT * self.size

    @property
    def is_flat(self) -> bool:
        """Both derivatives are zero, as far as arithmetic can tell."""
        negligible, measured = thresholds.NEGLIGIBLE * self.reference, self.measured
        slack = measured.margin if measured.is_sharp else measured.margin + self.size
        is_zero = self.discrepancy <= slack
        is_zero &= measured.margin <= 1e-3 * self.reference
        return self.size <= negligible and is_zero and not self.is_resolved

    @property
    def is_resolved(self) -> bool:
        coarsest = thresholds.COARSEST * max(self.size, self.measured.response)
        return coarsest > 0 and self.tolerance <= coarsest

    @property
    def agrees(self) -> bool:
        return self.is_flat or (self.is_resolved and self.discrepancy <= self.tolerance)

    @property
    def is_noisy(self) -> bool:
        """Whether noise or a kink may be the discrepancy. Both separate left from right."""
        return not _SMOOTH * self.measured.gap < self.discrepancy

    @property
    def is_rough(self) -> bool:
        return self.measured.is_rough(thresholds.SMOOTH_GAP * self.size)


@dataclass
class Line:
    """A function along one direction through a point."""

    point: Point
    direction: AnyDirection
    # Worth the memory only where several sums of the results will be looked at.
    remembers: bool = False
    _changes: dict[float, Vector] = field(default_factory=dict)

    def change(self, step: float) -> Vector:
        if not self.remembers:
            return self.point.change(self.direction, step)
        if step not in self._changes:
            self._changes[step] = self.point.change(self.direction, step)
        return self._changes[step].copy()


@dataclass
class Gauge:
    """Derivatives of one weighted sum of the results along a line."""

    line: Line
    weights: Vector
    magnitude: float
    # Of the function's value, where that is known to be more than its dtype explains.
    noise: float = 0.0

    @classmethod
    def of(cls, autodiff: Autodiff, direction: AnyDirection) -> "Gauge":
        """The gauge that measures what `autodiff` claims along `direction`."""
        return cls(Line(autodiff.point, direction), autodiff.weights.values, autodiff.magnitude)

    @cached_property
    def rounding(self) -> float:
        return max(self.noise, self.line.point.program.precision.eps * self.magnitude / 2)

    def total(self, step: float) -> float:
        return float(self._weighted(step).sum())

    def rung(self, step: float) -> Rung:
        ahead, behind = self._weighted(step), self._weighted(-step)
        totals = float(ahead.sum()), float(behind.sum())
        # In place, since the results may be large: first their sum, and then their difference.
        ahead += behind
        gap = norm(ahead) / step
        behind *= -2
        behind += ahead
        return Rung(step, *totals, norm(behind) / (2 * step), gap)

    def _weighted(self, step: float) -> Vector:
        change = self.line.change(step)
        change *= self.weights
        if not math.isfinite(change.sum()):
            change[self.weights == 0] = 0
        return change

    def central(self, steps: Sequence[float], claimed: float, enough: float) -> Estimate:
        """Climbs the ladder, and stops early once `claimed` is confirmed to within `enough`."""
        rungs: list[Rung] = []
        best = Estimate()
        for step in steps:
            rungs.append(self.rung(step))
            if step > 4 * thresholds.GRAIN:
                best = _best(self._rated(rungs), claimed)
                if (
                    abs(best.derivative - claimed) + best.margin <= enough
                    and best.step > thresholds.GRAIN / 8
                ):
                    break
        return _best(self._rated(rungs), claimed)

    def one_sided(self, steps: Sequence[float], sign: int, claimed: float) -> Estimate:
        """The derivative on one side, from points that leave out the centre and any jump there.

        It is NaN outside the function's domain, and infinite if it grows without bound.
        """
        values = [self.total(sign * step) for step in steps]
        rungs = []
        for (near, low), (far, high) in pairwise(zip(steps, values, strict=True)):
            half = sign * (high - low) / (far - near) * near
            rungs.append(Rung(near, half, -half, 0.0, 0.0))
        derivatives = np.array([rung.derivative for rung in rungs[:6]])
        rises = -np.diff(derivatives) * np.sign(derivatives[0])
        is_real = rises * steps[: len(rises)] > 4 * self.rounding
        if is_real.all() and (rises[:-1] > 0.9 * rises[1:]).all():
            return Estimate(math.copysign(math.inf, derivatives[0]), 0.0)
        return _best(self._rated(rungs), claimed)

    def _rated(self, rungs: list[Rung]) -> Iterator[Estimate]:
        # How far each derivative is from the next, as an error in the function's value.
        wobbles = [abs(a.derivative - b.derivative) * a.step for a, b in pairwise(rungs)]
        precision = self.line.point.program.precision
        for k in range(1, len(wobbles)):
            rung, seen = rungs[k], wobbles[max(0, k - 4) : k + 1]
            if not all(map(math.isfinite, seen)):
                return
            # Noise that showed at smaller steps is still there at this one.
            # No change at all may also be the rounding of terms that are larger than the result.
            is_still = rung.ahead == rung.behind == rung.response == 0
            least = max(self.rounding, precision.eps) if is_still else self.rounding
            error = max(least, *seen) / rung.step
            noise = max(seen[:-1][:2])
            is_noise = noise > max(
                1e-3 * self.magnitude, rung.response * rung.step / 10, seen[-1] / 20
            )
            is_noise |= is_still and precision is not FLOAT64 and rung.step < 2.0**-10
            persists = rungs[k + 1].gap < 1.5 * rung.gap < 3 * rungs[k + 1].gap
            yield Estimate(
                rung.derivative, error, rung.step, rung.response, rung.gap, persists, is_noise
            )


def _best(estimates: Iterator[Estimate], claimed: float) -> Estimate:
    """The most exact estimate at the smallest scale that is not just rounding.

    Taking any step that agrees with `claimed` would let a coarse one hide a small bug.
    """
    best = next(estimates, Estimate())
    has_risen = False
    for estimate in estimates:
        has_risen |= estimate.error > 16 * best.error
        apart = abs(estimate.derivative - best.derivative)
        if has_risen and not estimate.is_sharp:
            continue
        if not has_risen or apart <= estimate.margin + best.margin:
            best = min(best, estimate, key=lambda e: e.error)
        elif estimate.gap < apart / 4 and (
            best.step < thresholds.GRAIN or abs(claimed - estimate.derivative) <= estimate.margin
        ):
            # A staircase, such as a solver's last digit: flat up close, and rising from afar.
            best = estimate
    return best
