"""Ties a shadow to the user's own dtypes: it must give the same values and the same derivatives."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from edgewise._backend import FLOAT16, Leaf, Mode, Places, Subject, Vector, narrowest
from edgewise._grad.elements import NEGLIGIBLE, Finding
from edgewise._grad.kinks import outside
from edgewise._grad.point import Direction, Point, Rule, Weights, norm, unit
from edgewise._grad.probes import Inputs
from edgewise._grad.survey import Survey


def native_eps(subject: Subject) -> float:
    eps = subject.native.precision.eps
    # A GPU may multiply float32 matrices in TF32, which has the digits of float16.
    return eps if subject.is_on_cpu or eps < 1e-10 else max(eps, FLOAT16.eps)


def native_tolerance(subject: Subject) -> float:
    """The relative difference that rounding may cause in a long computation."""
    return max(1e-6, min(0.06, 2 * math.sqrt(native_eps(subject))))


def same_results(
    subject: Subject, first: Vector, second: Vector, blur: Vector | None = None
) -> bool:
    if len(first) != len(second):
        return False
    difference = first - second
    if not math.isfinite(difference.sum()):
        if (np.isnan(second) & ~np.isnan(first)).any():
            return False
        difference[~np.isfinite(first)] = 0
        first = np.nan_to_num(first, posinf=0, neginf=0)
    for leaf in subject.outputs:
        slack = narrowest([leaf.dtype]).smallest * leaf.size
        slack += 0 if blur is None else 8 * norm(blur[leaf.span])
        size = norm(first[leaf.span])
        if not norm(difference[leaf.span]) <= native_tolerance(subject) * size + slack:
            return False
    return True


def start_survey(
    subject: Subject, inputs: Inputs, mode: Mode, ignored: Places, weights: list[Weights]
) -> tuple[Survey, str]:
    """A survey in the widest arithmetic that works, and why none wider did."""
    y, obstacle = subject.results[0], ""
    for program in subject.shadows():
        survey = Survey(inputs, Point(program, mode, subject.x, ignored), weights)
        try:
            if _reproduces(subject, survey.point, inputs, y):
                for rule in survey.rules:
                    rule.along(unit(0))
                return survey, obstacle
            problem = "gives other values"
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0][:200]
            problem = f"raises {type(error).__name__}: {first_line}"
        obstacle = obstacle or f"in {program.precision.name} it {problem}"
    return Survey(inputs, Point(subject.native, mode, subject.x, ignored), weights), obstacle


def _reproduces(subject: Subject, point: Point, inputs: Inputs, y: Vector) -> bool:
    if same_results(subject, y, point.y):
        return True
    # An ill-conditioned function magnifies rounding as much as it magnifies a nudge.
    nudges = [Direction(0, inputs.nudge(seed, inputs.sizes)) for seed in range(3)]
    blur = np.fmax.reduce([np.abs(point.change(n, native_eps(subject))) for n in nudges])
    for leaf in subject.outputs:
        # A result that cancels to zero is all rounding.
        if norm(point.y[leaf.span]) < 1e-6 * norm(y[leaf.span]):
            blur[leaf.span] = y[leaf.span]
    return same_results(subject, y, point.y, np.nan_to_num(blur))


class NativeComparison:
    """Finds derivatives that are right in the shadow and wrong in the user's dtype."""

    def __init__(self, subject: Subject, inputs: Inputs, shadow: Rule, along: Direction) -> None:
        self.inputs, self.shadow, self.along = inputs, shadow, along
        self.native = shadow.at(replace(shadow.point, program=subject.native))
        self.eps, self.tolerance = native_eps(subject), native_tolerance(subject)

    def faults(self, leaves: list[Leaf]) -> Iterator[Finding]:
        for leaf in leaves:
            direction = self.along.part(leaf.span)
            if self._differs(leaf, direction):
                yield self._located(leaf, direction)

    @cached_property
    def nearby(self) -> list[Rule]:
        """The shadow's rule under changes as small as rounding, of the inputs and the weights."""
        weights, radius = self.shadow.weights, max(2 * self.eps, min(8 * self.eps, 1e-3))
        rng = np.random.default_rng(9)
        return [self.shadow] + [
            Rule(
                point,
                replace(
                    weights,
                    values=weights.values * rng.normal(1, self.eps / 2, len(weights.values)),
                ),
            )
            for point in self.inputs.around(self.shadow.point, radius, self.inputs.sizes)
        ]

    def _differs(self, leaf: Leaf, direction: Direction) -> bool:
        terms = self.shadow.terms(direction)
        error = self.native.terms(direction)
        error -= terms
        size = norm(terms)
        typical = size / math.sqrt(len(terms))
        if max(error.max(), -error.min()) <= self.tolerance * typical:
            return False
        is_known = np.isfinite(terms)
        if not np.isfinite(error[is_known]).all():
            return True
        terms, error = np.where(is_known, terms, 0), np.where(is_known, np.abs(error), 0)
        size = norm(terms)
        typical = size / math.sqrt(len(terms))
        # A derivative that is zero has no size to compare its rounding with.
        ordinary = max(self.shadow.magnitude, norm(direction.values))
        if size <= NEGLIGIBLE * ordinary and norm(error) <= self.tolerance * ordinary:
            return False
        is_large = error > self.tolerance * (np.abs(terms) + typical)
        if not is_large.any() and norm(error) <= self.tolerance * size:
            return False
        # Too small to hold in the dtype, or to change the result, as where tanh saturates.
        spacing = 2 * narrowest([leaf.dtype]).smallest * float(np.abs(direction.values).max())
        results = np.abs(self.shadow.weights.values * self.shadow.point.y)
        if error.max() <= spacing:
            return False
        excess = np.where(is_known, outside(self.native, self.nearby, direction), 0)
        spread = np.nan_to_num(np.ptp([rule.terms(direction) for rule in self.nearby], axis=0))
        is_spread_out = norm(excess) > self.tolerance * size + 2 * norm(spread)
        if is_spread_out and excess.sum() > 8 * self.eps * results.sum():
            return True
        floor = 4 * spread.max() + 16 * self.eps * results.max() + spacing
        return bool((is_large & (excess > floor + self.tolerance * typical)).any())

    def _located(self, leaf: Leaf, direction: Direction) -> Finding:
        def excess(part: Direction) -> float:
            return float(outside(self.native, self.nearby, part).max())

        element = unit(direction.narrow_down(excess))
        weights = self.shadow.weights

        def slopes(chosen: Weights) -> tuple[float, float]:
            native, shadow = (rule.weighted(chosen) for rule in (self.native, self.shadow))
            return native.along(element), shadow.along(element)

        response = self.shadow.point.change(
            unit(element.start, self.inputs.scales[element.start]), 1e-6
        )
        largest = int(np.nan_to_num(np.abs(response * weights.values)).argmax())
        output: int | None = largest
        claimed, measured = slopes(weights.only(largest))
        if abs(claimed - measured) <= self.tolerance * abs(measured):
            output, (claimed, measured) = None, slopes(weights)
        return Finding(leaf, element.start, self.native, claimed, measured, output, pattern="dtype")
