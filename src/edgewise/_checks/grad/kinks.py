"""What more must hold before a rule's choice at a kink is called defensible.

The rule must be right just beside the kink. At the kink, each of its values must lie among its
values nearby, and where arguments are tied it must share their derivative out in full.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from edgewise._checks.grad import thresholds
from edgewise._checks.grad.differences import Gauge, ladder
from edgewise._checks.grad.directions import Direction, Field, norm
from edgewise._checks.grad.elements import Finding
from edgewise._checks.grad.point import Autodiff, Point, Weights
from edgewise._checks.grad.survey import Survey
from edgewise._checks.grad.vectors import Flat, Leaf, Vector
from edgewise._core.dtypes import FLOAT64
from edgewise._core.memory import tolerating_failure

# How many of an array's values that lie outside the nearby range are measured.
_OUTLIERS = 3


def settle(survey: Survey) -> None:
    """Differences at a kink say little about the rest of its array, so look beside it too."""
    leaves = [leaf for leaf in survey.not_wrong if leaf in survey.findings | survey.unexplained]
    _check_choices(survey, leaves)
    leaves = [leaf for leaf in survey.not_wrong if leaf in leaves]
    beside = _survey_beside(survey, leaves) if leaves else None
    if beside is None:
        return
    for leaf in leaves:
        survey.tolerances[leaf] = beside.tolerances[leaf]
        finding = beside.findings.get(leaf) or beside.unexplained.get(leaf)
        if finding and finding.is_wrong:
            if finding.place is not None:
                # Prefer the numbers at the point that was asked about.
                survey.judge(finding.autodiff.at(survey.point), finding.place)
            survey.add(replace(finding, is_beside=True))
        elif leaf in beside.doubts:
            survey.doubts[leaf] = beside.doubts[leaf]
        elif leaf in beside.unexplained:
            survey.unexplained.setdefault(leaf, beside.unexplained[leaf])
        elif (doubt := survey.unexplained.get(leaf)) and _is_from_a_kink(survey, doubt):
            del survey.unexplained[leaf]


def _is_from_a_kink(survey: Survey, doubt: Finding) -> bool:
    """One at the point, or one so near it that it only bent the differences."""
    return bool(survey.kinks) or (math.isfinite(doubt.claimed) and not doubt.is_wrong)


def _survey_beside(survey: Survey, leaves: list[Leaf]) -> Survey | None:
    """The survey again, at a point nearby. None if the function has no such point."""
    point, inputs = survey.point, survey.inputs
    radius = 2.0**-11 if point.program.precision is FLOAT64 else 2.0**-5
    xp, anywhere = inputs.space.xp, inputs.nudge(5)

    # At the edge of a domain, the inside is usually towards zero, or above it.
    def towards(others: int, zeros: int) -> Field:
        def values(leaf: Leaf) -> Flat:
            x, sizes = inputs.x(leaf), inputs.sizes(leaf)
            shares = abs(anywhere.values(leaf)) / inputs.scales(leaf)
            at_zero = xp.full_like(x, zeros * inputs.typical[leaf])
            return shares * xp.where(x == 0, at_zero, others * xp.sign(x) * sizes)

        return inputs.everywhere(values)

    for nudge in (anywhere, towards(-1, 1), towards(1, -1), towards(1, 1)):
        if np.isfinite(point.change(nudge, radius)).all():
            moved = point.moved(nudge, radius)
            beside = Survey(replace(inputs, x=moved.x), moved, survey.weights, survey.progress)
            beside.run(leaves)
            return beside
    return None


def _check_choices(survey: Survey, leaves: list[Leaf]) -> None:
    point, inputs, autodiff = survey.point, survey.inputs, survey.autodiffs[0]
    radius = max(thresholds.GRAIN, 16 * point.program.precision.eps)
    points = [p for p in inputs.around(point, radius) if _is_defined(p)]
    if not points:
        return
    if point.mode == "forward":
        # An infinite derivative times a zero tangent is NaN, even if the other elements are fine.
        is_finite = ~np.isinf(autodiff.output_terms(inputs.broad))
        autodiff = autodiff.weighted(Weights(autodiff.weights.values * is_finite))
    nearby = [autodiff.at(p) for p in points]
    for leaf in leaves:
        direction = Direction(leaf.start, inputs.broad.on(leaf).values.copy())
        for _ in range(_OUTLIERS):
            size = norm(np.nan_to_num(autodiff.terms(direction), posinf=0, neginf=0))
            allowed = 2 * inputs.allowance(leaf) * size / leaf.size**0.5
            if not _outside(autodiff, nearby, direction).max() > allowed:
                break
            place = direction.narrow_down(
                lambda part: float(_outside(autodiff, nearby, part).max())
            )
            survey.judge(autodiff, place)
            if leaf in survey.wrong:
                break
            direction.values[place - leaf.start] = 0
    for kink in survey.kinks:
        for finding in _unshared_tie(survey, kink, points):
            survey.add(finding)


def _outside(autodiff: Autodiff, nearby: list[Autodiff], direction: Direction) -> Vector:
    """How far each of a rule's terms lies outside the range that it has nearby."""
    terms, others = autodiff.terms(direction), [other.terms(direction) for other in nearby]
    beyond = np.fmax(np.fmin.reduce(others) - terms, terms - np.fmax.reduce(others))
    return np.where(np.isnan(terms), np.inf, np.fmax(beyond, 0))


def _is_defined(point: Point) -> bool:
    with tolerating_failure():
        point.y  # noqa: B018
        return True
    return False


def _unshared_tie(survey: Survey, kink: Finding, points: list[Point]) -> Iterator[Finding]:
    """Moving tied elements together is smooth, so there the rule has no choice."""
    inputs, autodiff, xp = survey.inputs, survey.autodiffs[0], survey.inputs.space.xp
    assert kink.place is not None
    size, offset = inputs.scale_at(kink.place), kink.place - kink.leaf.start
    value = float(inputs.x(kink.leaf)[offset])
    shifts = [
        inputs.everywhere(lambda leaf: size * inputs.space.to_float64(inputs.x(leaf) == value)),
        inputs.everywhere(lambda leaf: xp.full_like(inputs.x(leaf), size)),
        inputs.everywhere(lambda leaf: xp.sign(inputs.x(leaf)) * inputs.sizes(leaf)),
    ]
    candidates = [autodiff] if kink.output is None else [autodiff.of_output(kink.output), autodiff]
    for candidate in candidates:
        nearby = [candidate.at(point) for point in points]
        here = list(map(candidate.kept().along, shifts))
        there = [list(map(other.kept().sum_and_norm, shifts)) for other in nearby]
        for shift, claimed, *others in zip(shifts, here, *there, strict=True):
            derivatives, sizes = zip(*others, strict=True)
            expected, slack = derivatives[0], thresholds.TIE_SHARES * max(sizes)
            is_same_nearby = np.ptp(derivatives) <= slack
            if not (is_same_nearby and abs(claimed - expected) > 4 * slack):
                continue
            steps = ladder(survey.point.program.precision)
            central = Gauge.of(candidate, shift).central(steps, expected, slack)
            if central.is_rough(slack) or not abs(central.derivative - expected) <= 2 * slack:
                continue
            scale = abs(float(shift.values(kink.leaf)[offset])) or size
            output = None if candidate is autodiff else kink.output
            claimed, measured = claimed / scale, central.derivative / scale
            for leaf, place in _tied_elements(survey, nearby, shift, slack):
                yield Finding(leaf, place, autodiff, claimed, measured, output, pattern="tie")
            return


def _tied_elements(
    survey: Survey, nearby: list[Autodiff], shift: Field, slack: float
) -> Iterator[tuple[Leaf, int]]:
    """In each array, the element whose share of the derivative changes most from side to side."""

    def variation(part: Direction) -> float:
        return float(np.ptp([other.terms(part) for other in nearby], axis=0).max())

    for leaf in survey.inputs.leaves:
        is_moved = shift.on(leaf).values != 0
        direction = Direction(leaf.start, survey.inputs.broad.on(leaf).values * is_moved)
        if variation(direction) > slack:
            yield leaf, direction.narrow_down(variation)
