"""Compares rule and function along random directions, and narrows trouble down to an element."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from edgewise._checks.grad.differences import QUICK_STEP, Estimate, Gauge, Line, ladder
from edgewise._checks.grad.elements import NEGLIGIBLE, Element, Finding
from edgewise._checks.grad.point import Direction, Point, Rule, Weights, leaf_at, norm
from edgewise._checks.grad.probes import Inputs
from edgewise._core.dtypes import FLOAT64
from edgewise._core.vectors import Leaf

# Relative to the size of the terms of a slope: agreement this close needs no closer look.
TIGHT = 1e-6
# The same for the gap between the one-sided slopes, which curvature alone also opens.
TIGHT_GAP = 3e-5
# An array counts as checked only if the tolerance was at most this much of its slope.
COARSEST = 5e-3
# With this few elements in all, each is also checked alone.
FEW = 64
# Later arrays with a kink are checked beside it, without looking for its place.
KINKS_LOCATED = 4

# Arrays, each with the size of its claimed slope.
Group = dict[Leaf, float]


@dataclass(frozen=True)
class Reading:
    """A claimed slope beside the measured one."""

    direction: Direction
    claimed: float
    # The norm of the terms of the claimed slope, which is what a random sum of them comes to.
    size: float
    measured: Estimate
    # A slope of this size would be an ordinary one.
    reference: float

    @property
    def discrepancy(self) -> float:
        return abs(self.claimed - self.measured.slope)

    @property
    def tolerance(self) -> float:
        return self.measured.margin + TIGHT * self.size

    @property
    def is_flat(self) -> bool:
        """Both slopes are zero, as far as arithmetic can tell."""
        negligible, measured = NEGLIGIBLE * self.reference, self.measured
        is_zero = self.discrepancy <= measured.margin + self.size * (not measured.is_sharp)
        is_zero &= measured.margin <= 1e-3 * self.reference
        return self.size <= negligible and is_zero and not self.is_resolved

    @property
    def is_resolved(self) -> bool:
        return self.tolerance <= COARSEST * max(self.size, self.measured.response) > 0

    @property
    def agrees(self) -> bool:
        return self.is_flat or (self.is_resolved and self.discrepancy <= self.tolerance)

    @property
    def is_rough(self) -> bool:
        return self.measured.is_rough(TIGHT_GAP * self.size)


@dataclass
class Survey:
    inputs: Inputs
    point: Point
    weights: list[Weights]
    findings: dict[Leaf, Finding] = field(default_factory=dict)
    # The tolerance of each direction that agreed, relative to the slope. None if that is zero.
    tolerances: dict[Leaf, list[float | None]] = field(default_factory=lambda: defaultdict(list))
    # Arrays with a disagreement or a kink for which no element was found.
    unexplained: dict[Leaf, Finding] = field(default_factory=dict)
    # The last reading of each array that was too coarse to say anything.
    unresolved: dict[Leaf, Reading] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rules = [Rule(self.point, weights) for weights in self.weights]
        self.probes = [(self.rules[0], self.inputs.broad), (self.rules[1], self.inputs.relative)]

    def run(self, leaves: list[Leaf]) -> None:
        for rule, direction in self.probes:
            pending = [leaf for leaf in leaves if self._is_open(leaf)]
            for group in self._groups(rule, direction, pending):
                if len(group) == 1 or not self._clears(rule, direction, group):
                    for leaf in group:
                        self._examine(rule, direction.part(leaf.span), leaf)
        if len(self.point.x) <= FEW:
            for leaf in leaves:
                for place in range(leaf.start, leaf.span.stop):
                    if self._is_open(leaf):
                        self.judge(self.rules[0], place)

    def judge(self, rule: Rule, place: int) -> bool:
        finding = Element(self.inputs, rule, place).judge()
        if finding:
            self.add(finding)
        return finding is not None

    def add(self, finding: Finding) -> None:
        known = self.findings.get(finding.leaf)
        if known is None or finding.is_wrong > known.is_wrong:
            self.findings[finding.leaf] = finding

    @property
    def not_wrong(self) -> list[Leaf]:
        wrong = {leaf for leaf, finding in self.findings.items() if finding.is_wrong}
        return [leaf for leaf in self.inputs.leaves if leaf not in wrong]

    @property
    def kinks(self) -> list[Finding]:
        return [finding for finding in self.findings.values() if not finding.is_wrong]

    def _is_open(self, leaf: Leaf) -> bool:
        return leaf not in self.findings and leaf not in self.unexplained

    def _groups(self, rule: Rule, direction: Direction, leaves: list[Leaf]) -> list[Group]:
        """Arrays whose slopes are of a size can share a direction without hiding each other."""
        if len(leaves) == 1:
            return [{leaves[0]: math.nan}]
        groups: dict[object, Group] = defaultdict(dict)
        for leaf in leaves:
            size = norm(rule.terms(direction.part(leaf.span)))
            if size <= NEGLIGIBLE * rule.magnitude:
                groups["flat"][leaf] = size
            else:
                groups[math.log2(size) // 3 if math.isfinite(size) else leaf][leaf] = size
        return list(groups.values())

    def _clears(self, rule: Rule, direction: Direction, group: Group) -> bool:
        values = np.zeros(len(self.point.x))
        for leaf in group:
            values[leaf.span] = direction.values[leaf.span]
        joint = Direction(0, values)
        reading = self._quickly(rule, joint)
        if not reading.agrees and reading.discrepancy < 0.01 * reading.size + 1e-6 * rule.magnitude:
            reading = self._carefully(rule, reading)
        if reading.is_flat:
            is_clear = min(self.inputs.typical[leaf] for leaf in group) > 2.0**-8
        else:
            smallest = min(group.values())
            is_clear = reading.agrees and reading.tolerance <= 1e-4 * smallest
        if not is_clear or reading.is_rough:
            return False
        for leaf in group:
            self._pass(leaf, replace(reading, size=group[leaf]), reading.tolerance)
        return True

    def _pass(self, leaf: Leaf, reading: Reading, tolerance: float) -> None:
        size = reading.size or reading.measured.response
        self.tolerances[leaf].append(None if reading.is_flat else tolerance / size)

    def _examine(self, rule: Rule, direction: Direction, leaf: Leaf) -> None:
        if not direction.values.any():
            return
        reading = self._quickly(rule, direction)
        if not math.isfinite(reading.claimed):
            self._examine_nonfinite(rule, reading, leaf)
            return
        if not reading.agrees:
            # Most faults are in every element, and one element is cheap to measure.
            is_far_off = reading.discrepancy > 1e-4 * reading.size
            if (
                is_far_off
                and self._may_locate()
                and self.judge(rule, self._likeliest(rule, direction))
            ):
                return
            reading = self._carefully(rule, reading)
        typical = self.inputs.typical[leaf]
        if not reading.is_resolved and typical < 2.0**-4 and rule is self.rules[0]:
            # An array of nearly zero may change nothing when it moves by its own size.
            longer = Direction(direction.start, direction.values / typical)
            again = self._carefully(rule, self._quickly(rule, longer))
            reading = again if again.is_resolved else reading
        if reading.agrees and not reading.is_rough:
            self._pass(leaf, reading, reading.tolerance)
        elif not (self._may_locate() or (reading.is_resolved and not reading.is_rough)):
            self._leave_unexplained(rule, reading, leaf)
        elif not self.judge(rule, self._worst(rule, reading)):
            self._conclude_without_element(rule, reading, leaf)

    def _conclude_without_element(self, rule: Rule, reading: Reading, leaf: Leaf) -> None:
        loose = 2 * reading.tolerance + 4 * self.inputs.allowance(leaf) * reading.size
        if reading.agrees:
            self._pass(leaf, reading, reading.tolerance)
        elif reading.is_resolved and reading.discrepancy <= loose:
            self._pass(leaf, reading, reading.discrepancy)
        elif reading.discrepancy > loose and not reading.measured.is_noise:
            self._leave_unexplained(rule, reading, leaf)
        elif not self.point.x[leaf.span].all():
            # The function may be much finer at a zero than the steps, and smooth beside it.
            self._leave_unexplained(rule, reading, leaf)
        else:
            self.unresolved[leaf] = reading

    def _leave_unexplained(self, rule: Rule, reading: Reading, leaf: Leaf) -> None:
        is_smooth = reading.measured.gap < reading.discrepancy and self.point.x[leaf.span].all()
        is_wrong = reading.is_resolved and bool(is_smooth)
        slopes = reading.claimed, reading.measured.slope
        self.unexplained[leaf] = Finding(leaf, None, rule, *slopes, is_wrong=is_wrong)

    def _may_locate(self) -> bool:
        return len(self.kinks) < KINKS_LOCATED

    def _examine_nonfinite(self, rule: Rule, reading: Reading, leaf: Leaf) -> None:
        bad = np.flatnonzero(~np.isfinite(rule.terms(reading.direction)))
        if self.point.mode == "reverse":
            # NaN is never defensible, so it goes before an infinite slope.
            values = rule.gradient[leaf.span][bad]
            place = leaf.start + int(bad[np.isnan(values).argmax()]) if len(bad) else leaf.start
        else:
            # One bad element spoils the tangent whatever the direction, so ask the function.
            rule = rule.weighted(rule.weights.only(int(bad[0]) if len(bad) else 0))
            place = self.inputs.broad.narrow_down(lambda part: self._bend(rule, part))
        is_elsewhere = leaf_at(self.inputs.leaves, place) != leaf
        if not self.judge(rule, place) or is_elsewhere:
            self._leave_unexplained(rule, reading, leaf)

    def _bend(self, rule: Rule, direction: Direction) -> float:
        rung = self._gauge(rule, direction).rung(self._middle_step)
        return rung.gap + 1e-3 * rung.response

    def _likeliest(self, rule: Rule, direction: Direction) -> int:
        if self.point.mode == "reverse":
            return direction.start + int(np.abs(rule.terms(direction)).argmax())
        return direction.start + int(np.abs(direction.values).argmin())

    def _worst(self, rule: Rule, reading: Reading) -> int:
        step = reading.measured.step if reading.is_resolved else self._middle_step
        counts_gaps = reading.is_rough or not reading.is_resolved

        def trouble(part: Direction) -> float:
            rung = self._gauge(rule, part).rung(step)
            return abs(rung.slope - rule.along(part)) + counts_gaps * rung.gap

        return reading.direction.narrow_down(trouble)

    @property
    def _middle_step(self) -> float:
        return max(QUICK_STEP, self.point.program.precision.eps ** (1 / 2))

    def _gauge(self, rule: Rule, direction: Direction) -> Gauge:
        return Gauge(Line(self.point, direction), rule.weights.values, rule.magnitude)

    def _quickly(self, rule: Rule, direction: Direction) -> Reading:
        """Two evaluations. Their error is unknown, so only a close agreement means anything."""
        terms = rule.terms(direction)
        claimed, size = float(terms.sum()), norm(terms)
        gauge, measured = self._gauge(rule, direction), Estimate()
        if self.point.program.precision is FLOAT64 and 0 < size < math.inf:
            step = max(QUICK_STEP, 8 * gauge.rounding / (TIGHT * size))
            rung = gauge.rung(min(step, 2.0**-14))
            is_close = abs(rung.slope - claimed) <= TIGHT * size and rung.gap <= TIGHT_GAP * size
            error = gauge.rounding / rung.step if is_close else math.inf
            measured = Estimate(rung.slope, error, rung.step, rung.response)
        return Reading(direction, claimed, size, measured, rule.magnitude)

    def _carefully(self, rule: Rule, reading: Reading) -> Reading:
        direction, precision = reading.direction, self.point.program.precision
        largest = max(self.inputs.largest_step(direction), 2.0**8 * precision.eps)
        steps = ladder(precision, largest=largest)
        measured = self._gauge(rule, direction).central(
            steps, reading.claimed, TIGHT * reading.size
        )
        reference = max(rule.magnitude, norm(direction.values))
        return replace(reading, measured=measured, reference=reference)
