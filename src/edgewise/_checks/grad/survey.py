"""Compares rule and function along random directions, and narrows trouble down to an element."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from edgewise._checks.grad import thresholds
from edgewise._checks.grad.background import Background
from edgewise._checks.grad.differences import QUICK_STEP, Estimate, Gauge, Reading
from edgewise._checks.grad.directions import AnyDirection, Field, leaf_at, unit
from edgewise._checks.grad.elements import Element, Finding
from edgewise._checks.grad.glance import find_plain_error, likeliest
from edgewise._checks.grad.point import Autodiff, Point, Weights
from edgewise._checks.grad.probes import Inputs
from edgewise._checks.grad.stairs import LOST_AMONG_JUMPS, stair_height
from edgewise._checks.grad.vectors import Leaf, total_size
from edgewise._core.dtypes import FLOAT64
from edgewise._core.progress import Progress
from edgewise._core.report import count

# The first arrays with a kink or a bug are examined in full, and later ones in few runs.
LOCATED = 4
# Arrays move together if their derivatives are within this many powers of two.
_OCTAVES = 9
# In a larger group, the tolerance of the whole would be too coarse for each array.
_LARGEST_GROUP = 2048

# Arrays, each with the size of its claimed derivative.
Group = dict[Leaf, float]


@dataclass
class Survey:
    """What is known so far about the derivative of each array at one point."""

    inputs: Inputs
    point: Point
    weights: list[Weights]
    progress: Progress
    findings: dict[Leaf, Finding] = field(default_factory=dict)
    # The tolerance of each direction that agreed, relative to the derivative. None if that is zero.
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
    # Arrays that lose more than a custom rule may, each with its doubt in case no rule is to blame.
    unstable: dict[Leaf, str] = field(default_factory=dict)
    # Arrays behind a wrong rule, which are not searched.
    set_aside: set[Leaf] = field(default_factory=set)
    background: Background = field(default_factory=Background)

    def __post_init__(self) -> None:
        self.autodiffs = [Autodiff(self.point, weights, is_kept=True) for weights in self.weights]
        self.probes = [
            (self.autodiffs[0], self.inputs.broad),
            (self.autodiffs[1], self.inputs.relative),
        ]
        # Of the claimed derivative of each array, by the id of the direction of a probe.
        self._sizes: dict[int, dict[Leaf, float]] = defaultdict(dict)

    def run(self, leaves: list[Leaf], explain: Callable[[], None] = lambda: None) -> None:
        """`explain` is called whenever an array is found wrong, and may set others aside."""
        for autodiff, direction in self.probes:
            pending = [leaf for leaf in leaves if self.is_open(leaf)]
            for group in self._groups(autodiff, direction, pending):
                for leaf in self._uncleared(autodiff, direction, group):
                    self._examine(autodiff, direction.only(leaf), leaf)
                    if leaf in self.wrong:
                        explain()
        if total_size(self.point.leaves) <= thresholds.FEW_ELEMENTS:
            for leaf in leaves:
                for place in range(leaf.start, leaf.span.stop):
                    if self.is_open(leaf) and not self._agrees_through_noise(leaf, place):
                        self.judge(self.autodiffs[0], place)
        if self.inputs.stairs or LOST_AMONG_JUMPS in self.doubts.values():
            for finding in list(filter(self._is_within_a_stair, self.findings.values())):
                self.withdraw(finding.leaf, LOST_AMONG_JUMPS)

    def group_directions(self) -> list[Field]:
        """A few directions, in one of which each array counts in full."""
        autodiff, direction = self.probes[0]
        groups = self._groups(autodiff, direction, self.inputs.leaves)
        return [_balanced(autodiff, direction, group) for group in groups]

    def _agrees_through_noise(self, leaf: Leaf, place: int) -> bool:
        if leaf not in self.background.noisy:
            return False
        autodiff, direction = self.autodiffs[0], unit(place, self.inputs.scale_at(place))
        gauge, claimed = Gauge.of(autodiff, direction), autodiff.along(direction)
        return self.background.confirms(gauge, claimed, self.inputs.allowance(leaf))

    def judge(self, autodiff: Autodiff, place: int) -> bool:
        finding = Element(self.inputs, autodiff, place).judge()
        if finding:
            self.add(finding)
        return finding is not None

    def add(self, finding: Finding) -> None:
        known = self.findings.get(finding.leaf)
        if known is None or (finding.is_wrong and not known.is_wrong):
            self.findings[finding.leaf] = finding

    def add_expected_error(self, leaf: Leaf) -> None:
        """Measures, in a few runs, an array whose gradient passes through a wrong rule."""
        if finding := find_plain_error(self.inputs, self.autodiffs[0], leaf, is_expected=True):
            self.add(finding)

    def withdraw(self, leaf: Leaf, reason: str) -> None:
        """Turns a finding into a doubt."""
        del self.findings[leaf]
        self.doubts[leaf] = reason

    @property
    def wrong(self) -> set[Leaf]:
        return {leaf for leaf, finding in self.findings.items() if finding.is_wrong}

    @property
    def not_wrong(self) -> list[Leaf]:
        others = self.wrong | self.set_aside
        return [leaf for leaf in self.inputs.leaves if leaf not in others]

    @property
    def kinks(self) -> list[Finding]:
        return [finding for finding in self.findings.values() if not finding.is_wrong]

    def resolution(self, leaf: Leaf) -> tuple[float, float] | None:
        """For a bug in the array and in one element. None if its derivative counts as zero."""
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

    def is_open(self, leaf: Leaf) -> bool:
        closed = self.findings, self.unexplained, self.doubts, self.set_aside
        return not any(leaf in arrays for arrays in closed)

    def _groups(self, autodiff: Autodiff, direction: Field, leaves: list[Leaf]) -> list[Group]:
        if len(leaves) == 1:
            return [{leaves[0]: math.nan}]
        # In forward mode each of these takes a run.
        known = self._sizes[id(direction)]
        known |= {x: autodiff.size_along(direction.only(x)) for x in leaves if x not in known}
        sizes = {leaf: known[leaf] for leaf in leaves}
        largest = max(filter(math.isfinite, sizes.values()), default=1.0)
        groups: dict[object, Group] = defaultdict(dict)
        for leaf, size in sizes.items():
            if size <= thresholds.NEGLIGIBLE * autodiff.magnitude:
                groups["flat"][leaf] = size
            else:
                rank = math.log2(largest / size) // _OCTAVES if math.isfinite(size) else leaf
                groups[rank][leaf] = size
        return [
            dict(islice(group.items(), start, start + _LARGEST_GROUP))
            for group in groups.values()
            for start in range(0, len(group), _LARGEST_GROUP)
        ]

    def _uncleared(self, autodiff: Autodiff, direction: Field, group: Group) -> Iterator[Leaf]:
        """Clears the arrays together, or else in about as many parts as each part has arrays."""
        group = {leaf: size for leaf, size in group.items() if self.is_open(leaf)}
        leaves, every = list(group), self.inputs.leaves
        number = 1 if autodiff is self.autodiffs[0] else 2
        done = sum(len(self.tolerances[x]) >= number for x in every)
        self.progress.stage = (
            f"direction {number} of 2, "
            f"{done + len(self.findings):,} of {count(len(every), 'array')} done"
        )
        if len(leaves) < 2:
            yield from leaves
        elif not self._clears(autodiff, direction, group):
            size = math.isqrt(len(leaves)) if len(leaves) > 8 else 1
            for start in range(0, len(leaves), size):
                part = {leaf: group[leaf] for leaf in leaves[start : start + size]}
                yield from self._uncleared(autodiff, direction, part)

    def _clears(self, autodiff: Autodiff, direction: Field, group: Group) -> bool:
        smallest = min(group.values())
        reading = self._quickly(autodiff, _balanced(autodiff, direction, group))
        is_close = reading.discrepancy < 0.01 * reading.size + 1e-6 * autodiff.magnitude
        # More steps would not bring an inexact function within the tolerance of a group.
        inexactness = max(self.background.bias, self.background.tolerance)
        if not reading.agrees and is_close and inexactness <= thresholds.SHARED_DIRECTION:
            reading = self._carefully(autodiff, reading)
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

    def _examine(self, autodiff: Autodiff, direction: Field, leaf: Leaf) -> None:
        if not direction.values(leaf).any():
            return
        is_later = len(self.wrong) >= LOCATED
        finding = is_later and find_plain_error(self.inputs, autodiff, leaf, is_expected=False)
        if finding:
            self.add(finding)
            return
        quick = reading = self._quickly(autodiff, direction)
        if not math.isfinite(reading.claimed):
            self._examine_nonfinite(autodiff, reading, leaf)
            return
        if not reading.agrees:
            if self._is_like_the_rest(autodiff, reading, leaf):
                return
            # Most bugs are in every element, and one element is cheap to measure.
            negligible = thresholds.NEGLIGIBLE * autodiff.magnitude
            is_far_off = reading.discrepancy > max(1e-4 * reading.size, negligible)
            if (
                is_far_off
                and self._may_locate()
                and self.judge(autodiff, likeliest(autodiff, direction))
            ):
                return
            reading = self._carefully(autodiff, reading)
        typical = self.inputs.typical[leaf]
        if not reading.is_resolved and typical < 2.0**-4 and autodiff is self.autodiffs[0]:
            # An array of nearly zero may change nothing when it moves by its own size.
            longer = direction.scaled({leaf: 1 / typical})
            again = self._carefully(autodiff, self._quickly(autodiff, longer))
            reading = again if again.is_resolved else reading
        passes = len(self.tolerances[leaf])
        if reading.agrees and not reading.is_rough:
            self._pass(leaf, reading, reading.tolerance)
        elif not (self._may_locate() or (reading.is_resolved and not reading.is_rough)):
            self._leave_unexplained(autodiff, reading, leaf)
        elif not self.judge(autodiff, self._worst(autodiff, reading)):
            self._conclude_without_element(autodiff, reading, leaf)
        if len(self.tolerances[leaf]) > passes and not reading.is_rough:
            self.background.learn(quick, reading, autodiff.magnitude)

    def _is_like_the_rest(self, autodiff: Autodiff, quick: Reading, leaf: Leaf) -> bool:
        if self.background.explains_error(quick, self.inputs.allowance(leaf)):
            self._pass(leaf, quick, quick.discrepancy + thresholds.AGREEMENT * quick.size)
            return True
        reading = self.background.through_noise(quick, Gauge.of(autodiff, quick.direction))
        if reading:
            self._pass(leaf, reading, reading.tolerance)
        return reading is not None

    def _conclude_without_element(self, autodiff: Autodiff, reading: Reading, leaf: Leaf) -> None:
        loose = 2 * reading.tolerance + 4 * self.inputs.allowance(leaf) * reading.size
        if reading.agrees:
            self._pass(leaf, reading, reading.tolerance)
        elif reading.is_resolved and reading.discrepancy <= loose:
            self._pass(leaf, reading, reading.discrepancy)
        elif leaf in self.inputs.ripples:
            self.doubts[leaf] = (
                "fn oscillates so fast that the derivative cannot be measured for the whole array. "
                "Check it at a lower frequency"
            )
        elif self._has_stairs(autodiff, reading, leaf):
            self.doubts[leaf] = LOST_AMONG_JUMPS
        elif reading.discrepancy > loose and not reading.measured.is_noise:
            self._leave_unexplained(autodiff, reading, leaf)
        elif self.inputs.has_zeros(leaf):
            # The function may be much finer at a zero than the steps, and smooth beside it.
            self._leave_unexplained(autodiff, reading, leaf)
        else:
            self.unresolved[leaf] = reading

    def _has_stairs(self, autodiff: Autodiff, reading: Reading, leaf: Leaf) -> bool:
        gauge = Gauge.of(autodiff, reading.direction)
        claimed, measured = reading.claimed, reading.measured.derivative
        return leaf in self.inputs.stairs or stair_height(gauge, self.inputs, claimed, measured) > 0

    def _is_within_a_stair(self, finding: Finding) -> bool:
        """An element that hardly moves a kernel's input crosses too few stairs to be measured."""
        if not finding.is_wrong or finding.place is None:
            return False
        autodiffs, broad = [finding.autodiff], self.inputs.broad
        if finding.output is not None:
            # One output's stairs are lost beside larger ones, or too few to be told from a jump.
            autodiffs.append(finding.autodiff.of_output(finding.output))
        height = max(
            stair_height(Gauge.of(autodiff, broad), self.inputs, autodiff.size_along(broad), 0.0)
            for autodiff in autodiffs
        )
        error = abs(finding.claimed - finding.measured) * self.inputs.scale_at(finding.place)
        return error < thresholds.MARGIN * height

    def _leave_unexplained(self, autodiff: Autodiff, reading: Reading, leaf: Leaf) -> None:
        is_smooth = reading.measured.gap < reading.discrepancy and not self.inputs.has_zeros(leaf)
        is_wrong = reading.is_resolved and bool(is_smooth)
        claimed, measured = reading.claimed, reading.measured.derivative
        self.unexplained[leaf] = Finding(leaf, None, autodiff, claimed, measured, is_wrong=is_wrong)

    def _may_locate(self) -> bool:
        return len(self.kinks) < LOCATED

    def _examine_nonfinite(self, autodiff: Autodiff, reading: Reading, leaf: Leaf) -> None:
        terms = autodiff.terms(reading.direction.on(leaf))
        bad = np.flatnonzero(~np.isfinite(terms))
        if self.point.mode == "reverse":
            # NaN is never defensible, so it goes before an infinite derivative.
            place = leaf.start + (int(bad[np.isnan(terms[bad]).argmax()]) if len(bad) else 0)
        else:
            # One bad element corrupts the tangent whatever the direction, so ask the function.
            autodiff = autodiff.of_output(int(bad[0]) if len(bad) else 0)
            place = self.inputs.broad.narrow_down(lambda part: self._bend(autodiff, part))
        is_elsewhere = leaf_at(self.inputs.leaves, place) != leaf
        if not self.judge(autodiff, place) or is_elsewhere:
            self._leave_unexplained(autodiff, reading, leaf)

    def _bend(self, autodiff: Autodiff, direction: AnyDirection) -> float:
        rung = Gauge.of(autodiff, direction).rung(self._middle_step)
        return rung.gap + 1e-3 * rung.response

    def _worst(self, autodiff: Autodiff, reading: Reading) -> int:
        step = reading.measured.step if reading.is_resolved else self._middle_step
        counts_gaps = reading.is_rough or not reading.is_resolved

        def trouble(part: AnyDirection) -> float:
            rung = Gauge.of(autodiff, part).rung(step)
            # A gap that is not finite always counts, since that part leaves the domain.
            gap = rung.gap if counts_gaps or not math.isfinite(rung.gap) else 0.0
            return abs(rung.derivative - autodiff.along(part)) + gap

        return reading.direction.narrow_down(trouble)

    @property
    def _middle_step(self) -> float:
        return max(QUICK_STEP, self.point.program.precision.eps ** (1 / 2))

    def _quickly(self, autodiff: Autodiff, direction: Field) -> Reading:
        """A few evaluations. Their error is unknown, so only a close agreement means anything."""
        claimed, size = autodiff.sum_and_norm(direction)
        gauge, measured = Gauge.of(autodiff, direction), Estimate()
        if self.point.program.precision is FLOAT64 and 0 < size < math.inf:
            close = thresholds.AGREEMENT * size
            rung = gauge.rung(min(max(QUICK_STEP, 8 * gauge.rounding / close), 2.0**-14))
            is_close = abs(rung.derivative - claimed) <= close
            if is_close and rung.gap > thresholds.SMOOTH_GAP * size:
                # The curvature of many elements adds up. Unlike a kink's gap, its gap doubles.
                is_close = abs(gauge.rung(2 * rung.step).gap - 2 * rung.gap) <= 2 * close
            error = gauge.rounding / rung.step if is_close else math.inf
            measured = Estimate(rung.derivative, error, rung.step, rung.response, rung.gap)
        return Reading(direction, claimed, size, measured, autodiff.magnitude)

    def _carefully(self, autodiff: Autodiff, reading: Reading) -> Reading:
        direction, precision = reading.direction, self.point.program.precision
        steps = self.inputs.steps_along(direction, precision)
        enough = thresholds.AGREEMENT * reading.size
        gauge, measured = Gauge.of(autodiff, direction), Estimate()
        if precision is FLOAT64 and reading.size:
            # At smaller steps, a faint derivative is lost in the rounding of the results.
            useful = min(gauge.rounding / (thresholds.COARSEST * reading.size), QUICK_STEP / 8)
            steps = [step for step in steps if step >= useful]
        allowed = min(map(self.inputs.allowance, direction.leaves)) * reading.size
        if not reading.is_noisy and reading.discrepancy <= allowed:
            # The function is smooth and the rule close enough, so only the error is wanted.
            nearby = [step for step in steps if step > reading.measured.step / 8][:3]
            measured = gauge.central(nearby, reading.claimed, enough)
        if not measured.margin <= enough:
            measured = gauge.central(steps, reading.claimed, enough)
        return replace(
            reading, measured=measured, reference=max(autodiff.magnitude, direction.length)
        )


def _balanced(autodiff: Autodiff, direction: Field, group: Group) -> Field:
    """Each array moves so far that all have the same derivative, and none can hide another."""
    smallest = min(group.values())
    has_derivative = thresholds.NEGLIGIBLE * autodiff.magnitude < smallest < math.inf
    factors = {x: smallest / size if has_derivative else 1.0 for x, size in group.items()}
    return direction.scaled(factors)
