"""Finds derivatives that are right in the shadow and wrong in the user's own dtype."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from edgewise._checks.grad.elements import NEGLIGIBLE, Element, Finding
from edgewise._checks.grad.kinks import outside
from edgewise._checks.grad.point import Direction, Rule, Weights, norm, unit
from edgewise._checks.grad.precision import native_eps, native_tolerance
from edgewise._checks.grad.probes import Inputs
from edgewise._checks.grad.survey import Survey
from edgewise._core.backend import Subject
from edgewise._core.dtypes import narrowest
from edgewise._core.places import place_name
from edgewise._core.vectors import Leaf, Vector

# A smaller error than this is put down to rounding, if there is a custom rule and if there is none.
_WITH_A_RULE, _BUILT_IN = 5e-3, 0.25


def compare_with_native(subject: Subject, survey: Survey) -> list[str]:
    """Adds the faults to `survey`, and returns a note if rounding alone is notable."""
    errors: dict[Leaf, float] = {}
    for rule, direction in survey.probes:
        comparison = _Comparison(subject, survey.inputs, rule)
        for leaf in survey.not_wrong:
            error, finding = comparison.examine(leaf, direction.part(leaf.span))
            errors[leaf] = max(error, errors.get(leaf, 0.0))
            if finding:
                survey.add(finding)
    worst = max(survey.not_wrong, key=errors.__getitem__, default=None)
    if worst is None or not errors[worst] > native_tolerance(subject):
        return []
    return [
        f"In {subject.native.precision.name} the derivative for "
        f"{place_name(worst.argnum, worst.path)} is {errors[worst]:.1%} away from the exact one. "
        "That can come from rounding, or from a constant that depends on the dtype."
    ]


class _Comparison:
    def __init__(self, subject: Subject, inputs: Inputs, shadow: Rule) -> None:
        self.subject, self.inputs, self.shadow = subject, inputs, shadow
        self.native = shadow.at(replace(shadow.point, program=subject.native))
        self.eps = native_eps(subject)

    def examine(self, leaf: Leaf, direction: Direction) -> tuple[float, Finding | None]:
        """The relative error of the array's derivative, and the fault if it is one."""
        terms = self.shadow.terms(direction)
        error = self.native.terms(direction)
        error -= terms
        typical = norm(terms) / math.sqrt(len(terms))
        if max(error.max(), -error.min()) <= native_tolerance(self.subject) * typical:
            return 0.0, None
        is_known = np.isfinite(terms)
        terms, error = np.where(is_known, terms, 0), np.where(is_known, np.abs(error), 0)
        if not np.isfinite(error).all():
            return 0.0, self._located(leaf, direction)
        # A derivative that is zero has no size to compare its rounding with.
        ordinary = max(self.shadow.magnitude, norm(direction.values))
        if norm(terms) <= NEGLIGIBLE * ordinary:
            terms = np.full(len(terms), ordinary / math.sqrt(len(terms)))
        relative = norm(error) / norm(terms)
        if not self._is_beyond_rounding(leaf, direction, terms, error):
            return relative, None
        finding = self._located(leaf, direction)
        assert finding.place is not None
        # Then it is the function that differs between dtypes, as by a default epsilon.
        is_right = Element(self.inputs, self.native, finding.place).is_confirmed()
        return relative, None if is_right else finding

    @cached_property
    def has_rules(self) -> bool:
        return bool(self.subject.custom_rules())

    @cached_property
    def tolerance(self) -> float:
        """No derivative is expected to be much more exact than the value."""
        weights, exact = self.shadow.weights.values, self.shadow.point.y
        rounded = np.where(weights != 0, self.subject.results[0], 0)
        of_value = norm(weights * (rounded - exact)) / (self.shadow.magnitude or math.inf)
        least = _WITH_A_RULE if self.has_rules else _BUILT_IN
        return max(native_tolerance(self.subject), least, 4 * of_value)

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

    def _is_beyond_rounding(
        self, leaf: Leaf, direction: Direction, terms: Vector, error: Vector
    ) -> bool:
        size = norm(terms)
        typical = size / math.sqrt(len(terms))
        is_large = (error > self.tolerance * (np.abs(terms) + typical)) & self.has_rules
        # An error may be too small to hold in the dtype.
        spacing = 2 * narrowest([leaf.dtype]).smallest * float(np.abs(direction.values).max())
        if error.max() <= spacing or not (is_large.any() or norm(error) > self.tolerance * size):
            return False
        excess = np.where(error > 0, outside(self.native, self.nearby, direction), 0)
        spread = np.nan_to_num(np.ptp([rule.terms(direction) for rule in self.nearby], axis=0))
        # Or too small to change the result, as where tanh saturates.
        results = np.abs(self.shadow.weights.values * self.shadow.point.y)
        is_spread_out = norm(excess) > self.tolerance * size + 2 * norm(spread)
        if is_spread_out and excess.sum() > 16 * self.eps * results.sum():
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
