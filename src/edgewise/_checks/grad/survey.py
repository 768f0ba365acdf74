"""Compares rule and function along random directions, and narrows trouble down to an element."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from edgewise._checks.grad import thresholds
from edgewise._checks.grad.differences import QUICK_STEP, Estimate, Gauge, Line, ladder
from edgewise._checks.grad.directions import AnyDirection, Direction, Field, leaf_at, unit
from edgewise._checks.grad.elements import Element, Finding
from edgewise._checks.grad.point import Point, Rule, Weights
from edgewise._checks.grad.probes import Inputs
from edgewise._checks.grad.stairs import stair_height
from edgewise._checks.grad.vectors import Leaf, total_size
from edgewise._core.dtypes import FLOAT64
from edgewise._core.progress import Progress
from edgewise._core.report import count

# The first arrays with a kink or a fault are examined in full, and later ones in few runs.
LOCATED = 4
# Arrays move together if their slopes are within this many powers of two.
_OCTAVES = 9
# In a larger group, the tolerance of the whole would be too coarse for each array.
_LARGEST_GROUP = 2048

_LOST_AMONG_JUMPS = (
    "fn rounds inside a kernel that could not be run more exactly, so its slope is lost among the "
    "jumps. Let the kernel compute in the dtype of its input, or compare it with a plain function "
    "that passes this check"
)

# Arrays, each with the size of its claimed slope.
Group = dict[Leaf, float]


@dataclass(frozen=True)
class Reading:
    """A claimed slope beside the measured one."""

    direction: Field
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
        return self.measured.margin + thresholds.AGREEMENT * self.size

    @property
    def is_flat(self) -> bool:
        """Both slopes are zero, as far as arithmetic can tell."""
        negligible, measured = thresholds.NEGLIGIBLE * self.reference, self.measured
        is_zero = self.discrepancy <= measured.margin + self.size * (not measured.is_sharp)
        is_zero &= measured.margin <= 1e-3 * self.reference
        return self.size <= negligible and is_zero and not self.is_resolved

    @property
    def is_resolved(self) -> bool:
        return self.tolerance <= thresholds.COARSEST * max(self.size, self.measured.response) > 0

    @property
    def agrees(self) -> bool:
        return self.is_flat or (self.is_resolved and self.discrepancy <= self.tolerance)

    @property
    def is_rough(self) -> bool:
        return self.measured.is_rough(thresholds.SMOOTH_GAP * self.size)


@dataclass
class Survey:
    inputs: Inputs
    point: Point
    weights: list[Weights]
    progress: Progress
    findings: dict[Leaf, Finding] = field(default_factory=dict)
    # The tolerance of each direction that agreed, relative to the slope. None if that is zero.
    tolerances: dict[Leaf, list[float | None]] = field(default_factory=lambda: defaultdict(list))
    # Arrays with a disagreement or a kink for which no element was found.
    unexplained: dict[Leaf, Finding] = field(default_factory=dict)
    # The last reading of each array that was too coarse to say anything.
    unresolved: dict[Leaf, Reading] = field(default_factory=dict)
    # The resolutions, for an array and for an element, of the comparison with the function's dtype.
    in_own_dtype: dict[Leaf, tuple[float, float]] = field(default_factory=dict)
    # Arrays whose derivative in that dtype is only rounding noise beside the others'.
    negligible: set[Leaf] = field(default_factory=set)
    # Why nothing could be settled, where a cause is known.
    doubts: dict[Leaf, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rules = [Rule(self.point, weights, is_kept=True) for weights in self.weights]
        self.probes = [(self.rules[0], self.inputs.broad), (self.rules[1], self.inputs.relative)]

    def run(self, leaves: list[Leaf]) -> None:
        for rule, direction in self.probes:
            pending = [leaf for leaf in leaves if self._is_open(leaf)]
            for group in self._groups(rule, direction, pending):
                self._divide(rule, direction, group)
        if total_size(self.point.leaves) <= thresholds.FEW_ELEMENTS:
            for leaf in leaves:
                for place in range(leaf.start, leaf.span.stop):
                    if self._is_open(leaf):
                        self.judge(self.rules[0], place)
        if self.inputs.stairs or _LOST_AMONG_JUMPS in self.doubts.values():
            for finding in list(filter(self._is_within_a_stair, self.findings.values())):
                del self.findings[finding.leaf]
                self.doubts[finding.leaf] = _LOST_AMONG_JUMPS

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

    def resolution(self, leaf: Leaf) -> tuple[float, float] | None:
        """For a fault in the array and in one element. None if its derivative counts as zero."""
        tolerance = max(filter(None, self.tolerances[leaf]), default=None)
        if tolerance is None or leaf in self.negligible:
            return None
        of_array, of_element = self.in_own_dtype.get(leaf, (0.0, 0.0))
        seen = thresholds.BAD_LUCK * tolerance
        whole = max(2 * self.inputs.allowance(leaf), seen, of_array)
        return whole, max(whole, seen * math.sqrt(leaf.size), of_element)

    def is_settled(self, leaf: Leaf) -> bool:
        """Whether it was measured, and so finely that an error of 100% would have shown."""
        if leaf in self.unexplained or leaf in self.doubts or not self.tolerances[leaf]:
            return False
        resolution = self.resolution(leaf)
        return resolution is None or resolution[0] < 1

    def _is_open(self, leaf: Leaf) -> bool:
        return not any(leaf in x for x in (self.findings, self.unexplained, self.doubts))

    def _groups(self, rule: Rule, direction: Field, leaves: list[Leaf]) -> list[Group]:
        if len(leaves) == 1:
            return [{leaves[0]: math.nan}]
        sizes = {leaf: rule.slope(direction.only(leaf))[1] for leaf in leaves}
        largest = max(filter(math.isfinite, sizes.values()), default=1.0)
        groups: dict[object, Group] = defaultdict(dict)
        for leaf, size in sizes.items():
            if size <= thresholds.NEGLIGIBLE * rule.magnitude:
                groups["flat"][leaf] = size
            else:
                rank = math.log2(largest / size) // _OCTAVES if math.isfinite(size) else leaf
                groups[rank][leaf] = size
        return [
            dict(islice(group.items(), start, start + _LARGEST_GROUP))
            for group in groups.values()
            for start in range(0, len(group), _LARGEST_GROUP)
        ]

    def _divide(self, rule: Rule, direction: Field, group: Group) -> None:
        """Clears the arrays together, or else in about as many parts as each part has arrays."""
        leaves, every = list(group), self.inputs.leaves
        done = sum(len(self.tolerances[x]) > (rule is not self.rules[0]) for x in every)
        self.progress.stage = (
            f"direction {1 + (rule is not self.rules[0])} of 2, "
            f"{done + len(self.findings):,} of {count(len(every), 'array')} done"
        )
        if len(leaves) == 1:
            self._examine(rule, direction.only(leaves[0]), leaves[0])
        elif not self._clears(rule, direction, group):
            size = math.isqrt(len(leaves)) if len(leaves) > 8 else 1
            for start in range(0, len(leaves), size):
                self._divide(rule, direction, {x: group[x] for x in leaves[start : start + size]})

    def _clears(self, rule: Rule, direction: Field, group: Group) -> bool:
        """Each array moves so far that all have the same slope, and none can hide another."""
        smallest = min(group.values())
        is_flat = smallest <= thresholds.NEGLIGIBLE * rule.magnitude
        factors = {leaf: 1.0 if is_flat else smallest / size for leaf, size in group.items()}
        reading = self._quickly(rule, direction.scaled(factors))
        if not reading.agrees and reading.discrepancy < 0.01 * reading.size + 1e-6 * rule.magnitude:
            reading = self._carefully(rule, reading)
        if reading.is_flat:
            is_clear = min(self.inputs.typical[leaf] for leaf in group) > 2.0**-8
        else:
            is_clear = (
                reading.agrees and reading.tolerance <= thresholds.SHARED_DIRECTION * smallest
            )
        if not is_clear or reading.is_rough:
            return False
        for leaf in group:
            self._pass(leaf, replace(reading, size=smallest), reading.tolerance)
        return True

    def _pass(self, leaf: Leaf, reading: Reading, tolerance: float) -> None:
        size = reading.size or reading.measured.response
        self.tolerances[leaf].append(None if reading.is_flat else tolerance / size)

    def _examine(self, rule: Rule, direction: Field, leaf: Leaf) -> None:
        if not direction.values(leaf).any():
            return
        is_later = len(self.findings) - len(self.kinks) >= LOCATED
        if is_later and self._is_plainly_wrong(rule, leaf, self._likeliest(rule, direction)):
            return
        reading = self._quickly(rule, direction)
        if not math.isfinite(reading.claimed):
            self._examine_nonfinite(rule, reading, leaf)
            return
        if not reading.agrees:
            # Most faults are in every element, and one element is cheap to measure.
            is_far_off = reading.discrepancy > 1e-4 * reading.size
            if is_far_off and is_later and self._is_plainly_wrong(rule, leaf, None):
                return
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
            longer = direction.scaled({leaf: 1 / typical})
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
        elif leaf in self.inputs.ripples:
            self.doubts[leaf] = (
                "fn has a ripple so fine that its slope cannot be measured for the whole array. "
                "Check it at a lower frequency"
            )
        elif self._has_stairs(rule, reading, leaf):
            self.doubts[leaf] = _LOST_AMONG_JUMPS
        elif reading.discrepancy > loose and not reading.measured.is_noise:
            self._leave_unexplained(rule, reading, leaf)
        elif self.inputs.has_zeros(leaf):
            # The function may be much finer at a zero than the steps, and smooth beside it.
            self._leave_unexplained(rule, reading, leaf)
        else:
            self.unresolved[leaf] = reading

    def _has_stairs(self, rule: Rule, reading: Reading, leaf: Leaf) -> bool:
        gauge = self._gauge(rule, reading.direction)
        slopes = reading.claimed, reading.measured.slope
        return leaf in self.inputs.stairs or stair_height(gauge, self.inputs, *slopes) > 0

    def _is_within_a_stair(self, finding: Finding) -> bool:
        """An element that hardly moves a kernel's input crosses too few stairs to show a slope."""
        if not finding.is_wrong or finding.place is None:
            return False
        rules, broad = [finding.rule], self.inputs.broad
        if finding.output is not None:
            # One output's stairs are lost beside larger ones, or too few to be told from a jump.
            rules.append(finding.rule.weighted(finding.rule.weights.only(finding.output)))
        height = max(
            stair_height(self._gauge(rule, broad), self.inputs, rule.slope(broad)[1], 0.0)
            for rule in rules
        )
        error = abs(finding.claimed - finding.measured) * self.inputs.scale_at(finding.place)
        return error < thresholds.MARGIN * height

    def _leave_unexplained(self, rule: Rule, reading: Reading, leaf: Leaf) -> None:
        is_smooth = reading.measured.gap < reading.discrepancy and not self.inputs.has_zeros(leaf)
        is_wrong = reading.is_resolved and bool(is_smooth)
        slopes = reading.claimed, reading.measured.slope
        self.unexplained[leaf] = Finding(leaf, None, rule, *slopes, is_wrong=is_wrong)

    def _may_locate(self) -> bool:
        return len(self.kinks) < LOCATED

    def _is_plainly_wrong(self, rule: Rule, leaf: Leaf, place: int | None) -> bool:
        """Four runs settle it for an element, or a whole array, where the function is smooth."""
        if self.point.program.precision is not FLOAT64:
            return False
        length = 1.0 if place is None else self.inputs.scale_at(place)
        direction = self.inputs.broad.only(leaf) if place is None else unit(place, length)
        (claimed, size), gauge = rule.slope(direction), self._gauge(rule, direction)
        near = gauge.rung(QUICK_STEP)
        error = abs(near.slope - claimed)
        allowed = 4 * self.inputs.allowance(leaf) + thresholds.NARROW_KERNEL
        if not math.inf > error > allowed * size or not near.slope:
            return False
        far = gauge.rung(5 * QUICK_STEP)
        blur = abs(far.slope - near.slope) + far.gap + gauge.rounding / QUICK_STEP
        if not blur < thresholds.SHARP * min(error, near.response):
            return False
        self.add(Finding(leaf, place, rule, claimed / length, near.slope / length))
        return True

    def _examine_nonfinite(self, rule: Rule, reading: Reading, leaf: Leaf) -> None:
        terms = rule.terms(reading.direction.on(leaf))
        bad = np.flatnonzero(~np.isfinite(terms))
        if self.point.mode == "reverse":
            # NaN is never defensible, so it goes before an infinite slope.
            place = leaf.start + (int(bad[np.isnan(terms[bad]).argmax()]) if len(bad) else 0)
        else:
            # One bad element spoils the tangent whatever the direction, so ask the function.
            rule = rule.weighted(rule.weights.only(int(bad[0]) if len(bad) else 0))
            place = self.inputs.broad.narrow_down(lambda part: self._bend(rule, part))
        is_elsewhere = leaf_at(self.inputs.leaves, place) != leaf
        if not self.judge(rule, place) or is_elsewhere:
            self._leave_unexplained(rule, reading, leaf)

    def _bend(self, rule: Rule, direction: AnyDirection) -> float:
        rung = self._gauge(rule, direction).rung(self._middle_step)
        return rung.gap + 1e-3 * rung.response

    def _likeliest(self, rule: Rule, direction: Field) -> int:
        (leaf,) = direction.leaves
        moves: Direction = direction.on(leaf)
        if self.point.mode == "reverse":
            return leaf.start + int(np.abs(rule.terms(moves)).argmax())
        return leaf.start + int(np.abs(moves.values).argmin())

    def _worst(self, rule: Rule, reading: Reading) -> int:
        step = reading.measured.step if reading.is_resolved else self._middle_step
        counts_gaps = reading.is_rough or not reading.is_resolved

        def trouble(part: AnyDirection) -> float:
            rung = self._gauge(rule, part).rung(step)
            return abs(rung.slope - rule.along(part)) + counts_gaps * rung.gap

        return reading.direction.narrow_down(trouble)

    @property
    def _middle_step(self) -> float:
        return max(QUICK_STEP, self.point.program.precision.eps ** (1 / 2))

    def _gauge(self, rule: Rule, direction: AnyDirection) -> Gauge:
        return Gauge(Line(self.point, direction), rule.weights.values, rule.magnitude)

    def _quickly(self, rule: Rule, direction: Field) -> Reading:
        """A few evaluations. Their error is unknown, so only a close agreement means anything."""
        claimed, size = rule.slope(direction)
        gauge, measured = self._gauge(rule, direction), Estimate()
        if self.point.program.precision is FLOAT64 and 0 < size < math.inf:
            close = thresholds.AGREEMENT * size
            rung = gauge.rung(min(max(QUICK_STEP, 8 * gauge.rounding / close), 2.0**-14))
            is_close = abs(rung.slope - claimed) <= close
            if is_close and rung.gap > thresholds.SMOOTH_GAP * size:
                # The curvature of many elements adds up. Unlike a kink's gap, its gap doubles.
                is_close = abs(gauge.rung(2 * rung.step).gap - 2 * rung.gap) <= 2 * close
            error = gauge.rounding / rung.step if is_close else math.inf
            measured = Estimate(rung.slope, error, rung.step, rung.response)
        return Reading(direction, claimed, size, measured, rule.magnitude)

    def _carefully(self, rule: Rule, reading: Reading) -> Reading:
        direction, precision = reading.direction, self.point.program.precision
        largest = max(self.inputs.largest_step(direction), 2.0**8 * precision.eps)
        steps, enough = ladder(precision, largest=largest), thresholds.AGREEMENT * reading.size
        measured = self._gauge(rule, direction).central(steps, reading.claimed, enough)
        return replace(reading, measured=measured, reference=max(rule.magnitude, direction.length))
