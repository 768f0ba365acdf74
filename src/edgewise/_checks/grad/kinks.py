"""What more must hold before a rule's choice at a kink is called defensible.

The rule must be right just beside the kink. At the kink, each of its values must lie among its
values nearby, and where arguments are tied it must share their slope out in full.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from edgewise._checks.grad.differences import GRAIN, Gauge, Line, ladder
from edgewise._checks.grad.elements import Finding
from edgewise._checks.grad.point import Direction, Point, Rule, Weights, norm
from edgewise._checks.grad.survey import Survey
from edgewise._core.dtypes import FLOAT64
from edgewise._core.vectors import Leaf, Vector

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
                survey.judge(finding.rule.at(survey.point), finding.place)
            survey.add(finding)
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
    anywhere = inputs.nudge(5)
    # At the edge of a domain, the inside is usually towards zero, or above it.
    inwards = np.abs(inputs.nudge(5, np.where(point.x == 0, inputs.scales, inputs.sizes)))
    inwards *= np.where(point.x > 0, -1, 1)
    for nudge in (anywhere, inwards, -inwards, np.where(point.x == 0, inwards, -inwards)):
        if np.isfinite(point.change(Direction(0, nudge), radius)).all():
            moved = point.at(point.x + radius * nudge)
            beside = Survey(replace(inputs, x=moved.x), moved, survey.weights)
            beside.run(leaves)
            return beside
    return None


def _check_choices(survey: Survey, leaves: list[Leaf]) -> None:
    point, inputs, rule = survey.point, survey.inputs, survey.rules[0]
    radius = max(GRAIN, 16 * point.program.precision.eps)
    points = [p for p in inputs.around(point, radius) if _is_defined(p)]
    if not points:
        return
    if point.mode == "forward":
        # An infinite slope times a zero tangent is NaN, which is no fault of the other elements.
        is_finite = ~np.isinf(rule.terms(inputs.broad))
        rule = rule.weighted(Weights(rule.weights.values * is_finite))
    nearby = [rule.at(p) for p in points]
    for leaf in leaves:
        direction = Direction(leaf.start, inputs.broad.values[leaf.span].copy())
        for _ in range(_OUTLIERS):
            size = norm(np.nan_to_num(rule.terms(direction), posinf=0, neginf=0))
            if (
                not outside(rule, nearby, direction).max()
                > 2 * inputs.allowance(leaf) * size / leaf.size**0.5
            ):
                break
            place = direction.narrow_down(lambda part: float(outside(rule, nearby, part).max()))
            survey.judge(rule, place)
            if leaf in survey.findings and survey.findings[leaf].is_wrong:
                break
            direction.values[place - leaf.start] = 0
    for kink in survey.kinks:
        for finding in _unshared_tie(survey, kink, points):
            survey.add(finding)


def outside(rule: Rule, nearby: list[Rule], direction: Direction) -> Vector:
    """How far each of a rule's terms lies outside the range that it has nearby."""
    terms, others = rule.terms(direction), [other.terms(direction) for other in nearby]
    beyond = np.fmax(np.fmin.reduce(others) - terms, terms - np.fmax.reduce(others))
    return np.where(np.isnan(terms), np.inf, np.fmax(beyond, 0))


def _is_defined(point: Point) -> bool:
    try:
        point.y  # noqa: B018
    except Exception:
        return False
    return True


def _unshared_tie(survey: Survey, kink: Finding, points: list[Point]) -> Iterator[Finding]:
    """Moving tied elements together is smooth, so there the rule has no choice."""
    x, rule = survey.point.x, survey.rules[0]
    assert kink.place is not None
    size = survey.inputs.scales[kink.place]
    shifts = [
        size * (x == x[kink.place]),
        np.full(len(x), size),
        np.nan_to_num(x, posinf=0, neginf=0),
    ]
    rules = [rule] + (
        [] if kink.output is None else [rule.weighted(rule.weights.only(kink.output))]
    )
    for candidate in reversed(rules):
        nearby = [candidate.at(point) for point in points]
        for shift in (Direction(0, values) for values in shifts):
            slopes, claimed = [other.along(shift) for other in nearby], candidate.along(shift)
            slack = 1e-3 * max(norm(other.terms(shift)) for other in nearby)
            if not (np.ptp(slopes) <= slack < abs(claimed - slopes[0]) / 4):
                continue
            gauge = Gauge(Line(survey.point, shift), candidate.weights.values, candidate.magnitude)
            measured = gauge.central(ladder(survey.point.program.precision), slopes[0], slack)
            if measured.is_rough(slack) or not abs(measured.slope - slopes[0]) <= 2 * slack:
                continue
            scale = float(np.abs(shift.values[kink.place])) or size
            output = None if candidate is rule else kink.output
            for leaf, place in _tied_elements(survey, nearby, shift, slack):
                slopes = [claimed / scale, measured.slope / scale]
                yield Finding(leaf, place, rule, slopes[0], slopes[1], output, pattern="tie")
            return


def _tied_elements(
    survey: Survey, nearby: list[Rule], shift: Direction, slack: float
) -> Iterator[tuple[Leaf, int]]:
    """In each array, the element whose share of the slope changes most from one side to another."""
    direction = Direction(0, survey.inputs.broad.values * (shift.values != 0))

    def variation(part: Direction) -> float:
        return float(np.ptp([other.terms(part) for other in nearby], axis=0).max())

    for leaf in survey.inputs.leaves:
        if variation(direction.part(leaf.span)) > slack:
            yield leaf, direction.part(leaf.span).narrow_down(variation)
