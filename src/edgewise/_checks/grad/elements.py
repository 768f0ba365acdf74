"""Judges the derivative with respect to one element. Only here is a rule found wrong."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from edgewise._checks.grad import thresholds
from edgewise._checks.grad.differences import QUICK_STEP, Estimate, Gauge, Line, ladder
from edgewise._checks.grad.directions import Direction, leaf_at, unit
from edgewise._checks.grad.point import Autodiff
from edgewise._checks.grad.probes import Inputs
from edgewise._checks.grad.stairs import stair_height, through_stairs
from edgewise._checks.grad.vectors import Flat, Leaf, Vector
from edgewise._core.dtypes import FLOAT64
from edgewise._core.memory import tolerating_failure

_NOISE_SAMPLES = 5
# A rule is exact at a nearby point if its error there is below this fraction of its error here.
_EXACT = 1e-3


@dataclass(frozen=True)
class Finding:
    """A wrong derivative, or a kink, in one array."""

    leaf: Leaf
    # None if the array is wrong as a whole, and no one element could be measured.
    place: int | None
    # The rule under random weights, with which this was found.
    autodiff: Autodiff
    claimed: float
    measured: float
    # The place of the result that the derivatives belong to. None for the weighted sum of all.
    output: int | None = None
    # Where the function is not differentiable: a word for how, and the two one-sided derivatives.
    kink: str | None = None
    sides: tuple[float, float] | None = None
    is_wrong: bool = True
    # Set where the way of finding it already tells the pattern.
    pattern: str | None = None
    # It was found at a point nearby, and not at the one that was asked about.
    is_beside: bool = False


class Element:
    """One element of an input, which finite differences move by multiples of `length`."""

    def __init__(self, inputs: Inputs, autodiff: Autodiff, place: int) -> None:
        self.inputs, self.autodiff, self.place = inputs, autodiff, place
        self.point, self.leaf = autodiff.point, leaf_at(inputs.leaves, place)
        self.precision, self.allowance = self.point.program.precision, inputs.allowance(self.leaf)
        self.value = float(self.point.x(self.leaf)[place - self.leaf.start])
        self._has_crossed_stairs = False
        self._move_by(abs(self.value) or inputs.typical[self.leaf])

    def _move_by(self, length: float) -> None:
        self.length = length
        self.line = Line(self.point, unit(self.place, length), remembers=True)

    def judge(self) -> Finding | None:
        """None if the rule is right here, or if that cannot be measured."""
        if not math.isfinite(self.length) or self._agrees_at(QUICK_STEP) or self._is_flat():
            return None
        self._lengthen_if_too_short()
        claimed, central = self._measure(self.autodiff)
        is_suspect = self._excludes(central, claimed)
        is_rough = central.is_rough(self.allowance * central.response)
        if not is_suspect and not is_rough and central.is_sharp:
            return None
        if self._agrees_up_close():
            return None
        if is_suspect and self._follows_ripple(claimed, central):
            self.inputs.ripples.add(self.leaf)
            return None
        kinks = [f for output in self._rough_outputs() if (f := self._judge_kink(output))]
        kink = max(kinks, key=lambda finding: finding.is_wrong, default=None)
        if not (kink.is_wrong if kink else is_suspect):
            return kink
        if math.isfinite(claimed) and (from_afar := self._through_stairs(central.derivative)):
            claimed, central, kink = self.autodiff.along(self.line.direction), from_afar, None
            if not self._excludes(central, claimed):
                return None
        return kink or self._judge_mismatch(claimed, central)

    def _through_stairs(self, up_close: float) -> Estimate | None:
        """An element that is small may cross no stair when it moves by its own size."""
        original_line, original_length = self.line, self.length
        for length in (self.length, 2.0) if self.length < 1 else (self.length,):
            self._move_by(length)
            gauge = Gauge.of(self.autodiff, self.line.direction)
            claimed = self.autodiff.along(self.line.direction)
            stretch = length / original_length
            # Far beyond the scale of its input, a smooth wave jumps about too.
            if estimate := through_stairs(
                gauge, self.inputs, claimed, up_close * stretch, isolated=stretch > 1
            ):
                self.inputs.stairs.add(self.leaf)
                self._has_crossed_stairs = True
                return estimate
        self.line, self.length = original_line, original_length
        return None

    def _agrees_at(self, step: float) -> bool:
        if self.precision is not FLOAT64:
            return False
        gauge, claimed = self._gauge(self.autodiff), self.autodiff.along(self.line.direction)
        rung = gauge.rung(step)
        error = abs(rung.derivative - claimed) + rung.gap + gauge.rounding / step
        # A solver's error is that of the whole array, even where the derivative is small.
        size = max(abs(claimed), self._typical_derivative) if self.inputs.iterates else abs(claimed)
        return math.isfinite(size) and error < self.allowance * size

    def _is_flat(self) -> bool:
        """Autodiff gives zero and no result moves, near or far, so the ladder would be empty."""
        if self.autodiff.along(self.line.direction) != 0:
            return False
        far = ladder(self.precision)[-1]
        steps = [QUICK_STEP, far, *(far * length / self.length for length in self._longer())]
        return not any(self.line.change(sign * step).any() for step in steps for sign in (1, -1))

    def _longer(self) -> list[float]:
        return [x for x in (self.inputs.typical[self.leaf], 1.0) if x > 16 * self.length]

    def _agrees_up_close(self) -> bool:
        """Zero has no size, so the function may be smooth on the scale of a tiny epsilon."""
        steps = QUICK_STEP / 64.0 ** np.arange(1, 20)
        return self.value == 0 and any(map(self._agrees_at, steps))

    def _follows_ripple(self, claimed: float, from_afar: Estimate) -> bool:
        """A fine ripple has one derivative up close and another from afar, and so do stairs.

        But only on a ripple does a rule that is right up close swing from point to point.
        """
        steps = ladder(self.precision, largest=thresholds.GRAIN)
        up_close = self._gauge(self.autodiff).central(steps, claimed, 0.0)
        if not up_close.is_sharp or self._excludes(up_close, claimed):
            return False
        direction = self.line.direction
        nearby = [self.point.moved(direction, k * thresholds.GRAIN) for k in (-19, -3, 7, 41)]
        swing = max(abs(self.autodiff.at(point).along(direction) - claimed) for point in nearby)
        return swing > abs(claimed - from_afar.derivative) / 2

    def is_confirmed(self, against: float) -> bool:
        """Whether differences agree with the rule, and refute the derivative `against`."""
        claimed, central = self._measure(self.autodiff)
        if not central.is_sharp or central.derivative == 0 or self._excludes(central, claimed):
            return False
        return self._excludes(central, against * self.length)

    def _lengthen_if_too_short(self) -> None:
        """An element that is nearly zero may change nothing when it moves by its own size."""
        original_line, original_length = self.line, self.length
        for length in self._longer():
            if length > 16 * self.length and not self._measure(self.autodiff)[1].is_sharp:
                self._move_by(length)
                central = self._measure(self.autodiff)[1]
                if not central.is_sharp or central.is_rough(thresholds.SHARP * central.response):
                    self.line, self.length = original_line, original_length

    def _gauge(self, autodiff: Autodiff) -> Gauge:
        """Unlike `Gauge.of`, it reuses the evaluations that `line` remembers."""
        return Gauge(self.line, autodiff.weights.values, autodiff.magnitude)

    def _measure(self, autodiff: Autodiff) -> tuple[float, Estimate]:
        """The claimed derivative and the measured one, both times `length`."""
        claimed = autodiff.along(self.line.direction)
        enough = self.allowance * abs(claimed) if math.isfinite(claimed) else 0.0
        return claimed, self._gauge(autodiff).central(ladder(self.precision), claimed, enough)

    def _excludes(self, central: Estimate, claimed: float) -> bool:
        measured = central.derivative
        if central.is_noise or math.isnan(measured):
            return False
        if abs(measured) <= central.margin and abs(claimed) <= thresholds.NEGLIGIBLE * self.length:
            return False
        slack = 2 * central.margin + self.allowance * abs(measured)
        negligible = thresholds.NEGLIGIBLE * self.autodiff.magnitude
        return not abs(claimed - measured) <= slack + negligible

    def _rough_outputs(self) -> list[int]:
        """The few results that bend most at this element."""
        step = ladder(self.precision, max(thresholds.GRAIN, 256 * self.precision.eps))[:1] or [0.1]
        second_differences = self.line.change(step[0]) + self.line.change(-step[0])
        bends = second_differences * self.autodiff.weights.values
        bends = np.nan_to_num(np.abs(bends), nan=np.inf)
        if not math.isfinite(self.autodiff.along(self.line.direction)):
            return [int(bends.argmax())]
        # An odd function, such as sign at zero, jumps with no bend.
        largest = int(np.nan_to_num(np.abs(self.line.change(step[0]))).argmax())
        most = np.argpartition(bends, -min(3, len(bends)))[-3:]
        return list(dict.fromkeys([*(int(j) for j in most[::-1] if bends[j] > 0), largest]))

    def _judge_kink(self, output: int) -> Finding | None:
        """None if this result is differentiable with respect to the element."""
        autodiff = self.autodiff.of_output(output)
        gauge, claimed = self._gauge(autodiff), autodiff.along(self.line.direction)
        # A corner within rounding distance of the point counts as on it.
        steps = ladder(self.precision, max(2.0**-38, 2 * self.inputs.constants.eps))
        if len(steps) < 5:
            return None
        left, right = (gauge.one_sided(steps, sign, claimed) for sign in (-1, 1))
        kind = self._kind(gauge, steps, left, right)
        if kind is None:
            return None
        known = [side.derivative for side in (left, right) if not math.isnan(side.derivative)]
        finite = [side for side in (left, right) if math.isfinite(side.derivative)]
        allowance = thresholds.KINK_SLACK * self.allowance
        slack = sum(2 * side.margin + allowance * abs(side.derivative) for side in finite)
        low, high = min(known) - slack, max(known) + slack
        is_defensible = (
            low <= claimed <= high
            or (len(finite) < len(known) and not math.isnan(claimed))
            or (kind != "corner" and claimed == 0)
            or (
                math.isfinite(claimed) and self._has_more_subgradients(autodiff, claimed, low, high)
            )
        )
        nearest = min(known, key=lambda derivative: abs(derivative - claimed))
        sides = left.derivative / self.length, right.derivative / self.length
        finding = self._finding(claimed, nearest)
        return replace(finding, output=output, kink=kind, sides=sides, is_wrong=not is_defensible)

    def _finding(self, claimed: float, measured: float) -> Finding:
        """From two derivatives that are both times `length`."""
        length = self.length
        return Finding(self.leaf, self.place, self.autodiff, claimed / length, measured / length)

    def _kind(
        self, gauge: Gauge, steps: list[float], left: Estimate, right: Estimate
    ) -> str | None:
        derivatives = [side.derivative for side in (left, right) if not math.isnan(side.derivative)]
        if not derivatives:
            return None
        if len(derivatives) == 1:
            return "edge"
        if not all(map(math.isfinite, derivatives)):
            return "cusp"
        size = max(map(abs, derivatives))
        for sign, side in ((-1, left), (1, right)):
            step = min(side.step, steps[2])
            rung = gauge.rung(step)
            change = rung.ahead if sign > 0 else rung.behind
            blur = 100 * (side.margin * side.step + gauge.rounding) + 1e-6 * gauge.magnitude
            if not side.is_noise and abs(change) > blur + 8 * size * step:
                return "jump"
        slack = 2 * (left.margin + right.margin) + self.allowance * size
        return "corner" if abs(left.derivative - right.derivative) > slack else None

    def _has_more_subgradients(
        self, autodiff: Autodiff, claimed: float, low: float, high: float
    ) -> bool:
        """Where several creases meet, the derivatives along one axis are not all that there are."""
        radius = max(thresholds.GRAIN, 16 * self.precision.eps)
        nearby = [
            autodiff.at(p).along(self.line.direction)
            for p in self.inputs.around(self.point, radius)
        ]
        lowest, highest = min(low, *nearby), max(high, *nearby)
        width = highest - lowest
        if width > 1.01 * (high - low) and lowest - width <= claimed <= highest + width:
            return True
        return claimed == 0 and self._is_tied(autodiff, width)

    def _is_tied(self, autodiff: Autodiff, size: float) -> bool:
        """Whether the derivative depends on how the other elements lie, however close they are."""

        def lengths(leaf: Leaf) -> Flat:
            values = np.random.default_rng([8, leaf.start]).uniform(0, self.length, leaf.size)
            if leaf == self.leaf:
                values[self.place - leaf.start] = 0
            return self.inputs.space.load(values, leaf)

        others = self.inputs.nudge(7, lengths)
        step = max(2.0**-24, 2.0**10 * self.precision.eps)

        def effect(step: float) -> float:
            moved = self.point.moved(others, step)
            there = Gauge(Line(moved, self.line.direction), autodiff.weights.values, 0.0).rung(step)
            return abs(there.derivative - self._gauge(autodiff).rung(step).derivative)

        small, large = effect(step), effect(8 * step)
        noise = 100 * self._gauge(autodiff).rounding / step
        return small > 1e-4 * size + noise and 0.7 * small < large < 1.4 * small

    def _judge_mismatch(self, claimed: float, central: Estimate) -> Finding | None:
        discrepancy = abs(claimed - central.derivative)
        if discrepancy <= self._rounding_in_rule or self._is_noise_of_a_kernel(claimed, central):
            return None
        finding = self._finding(claimed, central.derivative)
        rung = self.line.change(central.step) - self.line.change(-central.step)
        output = self._wrong_output(rung / (2 * central.step), discrepancy)
        autodiff = self.autodiff.of_output(output)
        entry, measured = self._measure(autodiff)
        if self._excludes(measured, entry):
            derivative = 0.0 if abs(measured.derivative) < measured.error else measured.derivative
            finding = replace(self._finding(entry, derivative), output=output)
        if math.isfinite(claimed) and self._is_tied(self.autodiff, discrepancy):
            return replace(finding, kink="tie", sides=(finding.measured,) * 2, is_wrong=False)
        return finding

    def _wrong_output(self, derivatives: Vector, discrepancy: float) -> int:
        weights = self.autodiff.weights

        def error(outputs: Direction) -> float:
            masked = replace(weights, values=outputs.dense(len(derivatives)))
            measured = float((outputs.values * derivatives[outputs.span]).sum())
            return abs(self.autodiff.weighted(masked).along(self.line.direction) - measured)

        largest = int(np.abs(derivatives * weights.values).argmax())
        alone = unit(largest, weights.values[largest])
        if len(derivatives) == 1 or not error(alone) < discrepancy / 8:
            return largest
        return Direction(0, weights.values).narrow_down(error)

    @cached_property
    def _derivative_of_array(self) -> float:
        size = self.autodiff.size_along(self.inputs.broad.only(self.leaf))
        return size * self.length / self.inputs.scale_at(self.place)

    @property
    def _typical_derivative(self) -> float:
        is_reverse = self.point.mode == "reverse"
        terms = self.leaf.size if is_reverse else len(self.autodiff.weights.values)
        return self._derivative_of_array / math.sqrt(terms)

    def _is_noise_of_a_kernel(self, claimed: float, central: Estimate) -> bool:
        """A bug changes little from here to a point nearby, while rounding starts afresh."""
        error = claimed - central.derivative
        size = abs(central.derivative) + self._typical_derivative
        limit = thresholds.NARROW_KERNEL * size
        if not abs(error) < 4 * limit:
            return False
        variation = self._variation_by_seed
        # Terms that cancel magnify rounding. But then the rule must show that much of it.
        if abs(error) > limit and not abs(error) < variation < 4 * limit:
            return False
        if variation < abs(error) / 4:
            variation = self._variation_nearby(central.step, error)
        is_noise = abs(error) / 4 < variation < 4 * limit
        if not is_noise and not self._has_crossed_stairs:
            # A faint path through a kernel that rounds may cross no stair by itself.
            broad = self.inputs.broad
            gauge = Gauge.of(self.autodiff, broad)
            height = stair_height(gauge, self.inputs, self.autodiff.size_along(broad), 0.0)
            is_noise, variation = height > 0, 0.0
        if is_noise:
            self.inputs.noise[self.leaf] = max(variation, abs(error)) / size
        return is_noise

    @property
    def _variation_by_seed(self) -> float:
        """A rule is linear in its cotangent or tangent, unless it rounds that."""
        derivatives, weights = [], self.autodiff.weights
        for factor in 1 + np.sqrt(np.arange(_NOISE_SAMPLES) / 7):
            if self.point.mode == "reverse":
                autodiff = self.autodiff.weighted(replace(weights, values=factor * weights.values))
                derivatives.append(autodiff.along(self.line.direction) / factor)
            else:
                derivatives.append(
                    self.autodiff.along(unit(self.place, factor * self.length)) / factor
                )
        return float(np.ptp(derivatives))

    def _variation_nearby(self, step: float, error_here: float) -> float:
        """The range of the rule's error near the point. Zero if it has one sign, as a bug does."""
        # Where the rule is exact, the function has taken another branch. Counting those points
        # would make a steady error in this branch look as if it varied at random.
        inexact = (e for e in self._errors_nearby(step) if not abs(e) < _EXACT * abs(error_here))
        errors = list(islice(inexact, _NOISE_SAMPLES))
        if not errors:
            return 0.0
        variation = float(np.ptp(errors))
        return variation if abs(np.mean(errors)) < variation else 0.0

    def _errors_nearby(self, step: float) -> Iterator[float]:
        """The rule's error with slightly smaller inputs, and then with slightly larger ones."""

        def error_at(seed: int, sign: int) -> float:
            point = self.point.moved(self.inputs.inwards(seed), sign * 2 * thresholds.NARROW_KERNEL)
            gauge = Gauge(Line(point, self.line.direction), self.autodiff.weights.values, 0.0)
            with tolerating_failure():
                return (
                    self.autodiff.at(point).along(self.line.direction) - gauge.rung(step).derivative
                )
            return math.nan

        yield from (error_at(seed, 1) for seed in range(_NOISE_SAMPLES))
        # Larger inputs often lie outside the function's domain.
        yield from filter(math.isfinite, (error_at(seed, -1) for seed in range(2 * _NOISE_SAMPLES)))

    @cached_property
    def _rounding_in_rule(self) -> float:
        """Terms that cancel inside a rule leave an error that is not relative to its result."""
        eps = max(self.inputs.constants.eps, self.precision.eps)
        if self.inputs.iterates:
            return self.allowance * self._typical_derivative
        limit = 16 * eps * self._derivative_of_array
        claimed, central = self._measure(self.autodiff)
        if not abs(claimed - central.derivative) <= limit:
            return 0.0
        nearby = self.inputs.around(self.point, 2 * eps, self.inputs.sizes)
        return 2 * float(np.ptp([self.autodiff.at(p).along(self.line.direction) for p in nearby]))
