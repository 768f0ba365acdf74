"""Finds derivatives that are right in the shadow and wrong in the user's own dtype.

A shadow that rounds after every operation shows how large a correct program's error is. It takes
no branch on the dtype, so a bug in such a branch cannot raise its own limit. An error beyond the
limit is a bug if it is still there at points nearby, where rounding starts afresh.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from statistics import median_high

import numpy as np

from edgewise._checks.grad import thresholds
from edgewise._checks.grad.digits import Digits
from edgewise._checks.grad.directions import Direction, Field, norm, unit
from edgewise._checks.grad.distances import Distance, Exact
from edgewise._checks.grad.elements import Element, Finding
from edgewise._checks.grad.interfaces import Subject
from edgewise._checks.grad.point import Autodiff, Point, Weights
from edgewise._checks.grad.precision import native_eps, same_results, tolerance_for
from edgewise._checks.grad.survey import LOCATED, Survey
from edgewise._checks.grad.vectors import Flat, Leaf, updated_in_parts
from edgewise._core.dtypes import TF32, narrowest
from edgewise._core.memory import tolerating_failure
from edgewise._core.places import place_name

_SAMPLES = 2
# Below this share of its limit, an error shows that the roundings of the program are harmless.
_HARMLESS = 1 / 64
_NO_DISTANCE = Distance(0.0, 0.0, 0.0)


def compare_with_native(subject: Subject, survey: Survey) -> list[str]:
    """Adds bugs and resolutions to `survey`, and returns a note if rounding is notable."""
    notes = _compare(subject, survey)
    # The allowance for TF32 would hide a bug in any other operation, so it is tried without.
    exact = subject.without_tf32() if _is_tf32_coarsest(subject) and survey.not_wrong else None
    if exact is None or not same_results(subject, subject.results[0], exact.results[0]):
        return notes
    own_notes = _compare(exact, survey)
    return own_notes or (notes if survey.not_wrong else [])


def _compare(subject: Subject, survey: Survey) -> list[str]:
    errors: dict[Leaf, float] = {}
    survey.progress.stage = f"comparing with {subject.native.precision.name}"
    probes, resolutions = survey.probes, defaultdict(list)
    noise: dict[Leaf, float] = defaultdict(float)
    compared = [leaf for leaf in survey.not_wrong if leaf not in survey.doubts]
    if survey.point.mode == "forward":
        seeds = range(thresholds.TANGENTS)
        probes = [
            *((survey.autodiffs[0], survey.inputs.even(5 + seed)) for seed in seeds),
            probes[1],
        ]
    for autodiff, direction in probes:
        comparison = _Comparison(subject, survey, autodiff, direction)
        for leaf, error in comparison.run().items():
            errors[leaf] = max(error, errors.get(leaf, 0.0))
        for leaf, resolution in comparison.resolutions.items():
            resolutions[leaf].append(resolution)
        for leaf, size in comparison.noise.items():
            noise[leaf] = max(size, noise[leaf])
    survey.in_own_dtype = {leaf: median_high(found) for leaf, found in resolutions.items()}
    errors |= _settle_coarse(subject, survey, probes, compared, noise)
    correct = [x for x in survey.not_wrong if x not in survey.doubts and x not in survey.negligible]
    worst = max(correct, key=errors.__getitem__, default=None)
    precision, about_tf32 = subject.native.precision, _about_tf32(subject)
    if worst is None or not errors[worst] > tolerance_for(precision.eps):
        return []
    cause = "The cause can be rounding, an underflow, or a constant that depends on the dtype."
    return [
        f"In {precision.name} the derivative for {place_name(worst.argnum, worst.path)} differs by "
        f"{errors[worst]:.1%} from the exact one. {about_tf32 or cause}"
    ]


def _settle_coarse(
    subject: Subject,
    survey: Survey,
    probes: list[tuple[Autodiff, Field]],
    compared: list[Leaf],
    noise: dict[Leaf, float],
) -> dict[Leaf, float]:
    """Looks again at the arrays that rounding leaves much room, and returns their errors."""
    survey.negligible.clear()
    passed = set(survey.not_wrong) - survey.doubts.keys()
    blamed = [leaf for leaf in compared if leaf not in passed]
    coarse = [
        leaf
        for leaf in compared
        if leaf in passed and any(survey.tolerances[leaf])
        if survey.in_own_dtype[leaf][0] > thresholds.LOST
    ]
    # The last cotangent is the larger. For a loss, that would only act as a loss scale.
    if survey.point.mode == "forward" or len(survey.point.y) == 1:
        probes = probes[:-1]
    digits = Digits(subject, survey, probes, _floor(subject), noise)
    # A custom rule that underflows or cancels is itself the bug.
    if blamed and not subject.custom_rules():
        digits.excuse(blamed)
    return digits.settle(coarse)


def _floor(subject: Subject) -> float:
    return max(thresholds.DTYPE_ERROR, native_eps(subject))


def _is_tf32_coarsest(subject: Subject) -> bool:
    return subject.may_use_tf32 and subject.native.precision.eps < TF32.eps


def _about_tf32(subject: Subject) -> str:
    return subject.journal.gpu.about_tf32 if _is_tf32_coarsest(subject) else ""


class _Comparison:
    """The native derivative against the shadow's, for one cotangent or tangent."""

    def __init__(
        self, subject: Subject, survey: Survey, shadow: Autodiff, direction: Field
    ) -> None:
        self.subject, self.survey, self.shadow, self.direction = subject, survey, shadow, direction
        self.inputs, self.space = survey.inputs, subject.space
        self.native = shadow.run_by(subject.native).kept()
        # The first compares derivatives as they are, and gives the resolution. The second weighs
        # each element by the size of its input, which shows an overflow at a large one.
        self.is_first = shadow is survey.autodiffs[0]
        self.is_reverse = shadow.point.mode == "reverse"
        self.resolutions: dict[Leaf, tuple[float, float]] = {}
        # How far off rounding alone takes each array, where its error made that worth measuring.
        self.noise: dict[Leaf, float] = {}

    @property
    def eps(self) -> float:
        """It grows if the first native derivative turns out to use TF32."""
        return native_eps(self.subject)

    @property
    def floor(self) -> float:
        return _floor(self.subject)

    def run(self) -> dict[Leaf, float]:
        """The relative error of each array's derivative."""
        errors, peaks, blind = {}, {}, {}
        for leaf in self.survey.not_wrong:
            exact, error = self._compared(leaf, self.native)
            errors[leaf] = self._distance(exact, error)
            if self.is_first:
                peaks[leaf] = exact.peak(exact.values)
                blind[leaf] = self._blind_share(leaf, exact)
        least = self.floor * (_HARMLESS if self.is_first else 1)
        notable = [x for x, e in errors.items() if e.whole > least or max(e) > self.floor]
        rounding = self.shadow.point.program.rounding()
        noise = self._noise(notable, lambda autodiff: autodiff.run_by(rounding))
        if self.is_first:
            self.noise = {leaf: seen.whole for leaf, seen in noise.items()}
        noise = {leaf: self._with_cancellation(leaf, seen) for leaf, seen in noise.items()}
        limits = {leaf: self._limit(noise.get(leaf, _NO_DISTANCE)) for leaf in errors}
        self._judge_excess(
            {x: errors[x] for x in notable if self._exceeds(errors[x], limits[x])}, limits
        )
        self._judge_stability({x: errors[x].whole for x in notable if self._is_open(x)})
        for leaf, error in errors.items() if self.is_first else ():
            # A bug must stand out at the points nearby too, whose rounding may be larger.
            whole, _, element = (1.5 * a + b for a, b in zip(limits[leaf], error, strict=True))
            self.resolutions[leaf] = whole + blind[leaf], element * (1 + peaks[leaf])
        return {leaf: error.whole for leaf, error in errors.items()}

    def _limit(self, noise: Distance) -> Distance:
        return Distance(*(self.floor + thresholds.ROUNDING_MARGIN * each for each in noise))

    def _distance(self, exact: Exact, error: Flat) -> Distance:
        # Blocks and elements serve only the resolution, and the judging of a custom rule.
        if not self.is_first and not self._has_rules:
            whole = norm(error) / exact.size
            if whole <= self.floor:
                return Distance(whole, 0.0, 0.0)
        return exact.distance(error, _HARMLESS * self.floor)

    def _blind_share(self, leaf: Leaf, exact: Exact) -> float:
        """The share of a tiny derivative that `_compared` does not count as an error."""
        size = exact.norm
        if size <= thresholds.NEGLIGIBLE * self.shadow.magnitude / self.inputs.typical[leaf]:
            return 0.0
        if size < exact.size:
            return math.inf
        return 2 * narrowest([leaf.dtype]).smallest * math.sqrt(len(exact.values)) / size

    def _is_open(self, leaf: Leaf) -> bool:
        finding = self.survey.findings.get(leaf)
        return leaf not in self.survey.doubts and not (finding and finding.is_wrong)

    def _with_cancellation(self, leaf: Leaf, seen: Distance) -> Distance:
        """Where terms cancel to less than the result can show, what is left of them is luck."""
        if seen.whole <= tolerance_for(self.eps):
            return seen
        exact, _ = self._compared(leaf, self.shadow)
        effect = max(float(abs(exact.values).sum()), exact.size)
        room = self._invisible / (effect * max(self.inputs.typical[leaf], 1.0))
        if room < 1:
            return seen
        whole = max(room, seen.whole)
        return Distance(whole, math.inf, whole * math.sqrt(len(exact.values)))

    @cached_property
    def _invisible(self) -> float:
        results = float(np.abs(self.shadow.weights.values * self.shadow.point.y).sum())
        return thresholds.INVISIBLE * self.eps * results

    @cached_property
    def _has_rules(self) -> bool:
        return bool(self.subject.custom_rules())

    def _exceeds(self, error: Distance, limit: Distance) -> bool:
        # A built-in operation may be inexact at single elements, in ways that no shadow sees.
        if not self._has_rules:
            return error.whole > limit.whole
        return any(a > b for a, b in zip(error, limit, strict=True))

    # Measuring

    def _derivative(self, autodiff: Autodiff, leaf: Leaf, is_only_read: bool = False) -> Flat:
        """In float64. It is a new array unless `is_only_read`."""
        typical = self.inputs.typical[leaf]
        if not self.is_reverse:
            return autodiff.output_terms(self.direction.only(leaf)) / typical
        gradient = autodiff.gradient(leaf)
        if self.is_first:
            is_float64 = gradient.dtype == self.space.xp.float64
            return gradient if is_only_read and is_float64 else self.space.to_float64(gradient)

        def weighted(part: Flat, sizes: Flat) -> Flat:
            part *= sizes
            part /= typical
            return part

        return updated_in_parts(
            self.space.to_float64(gradient), weighted, self.inputs.sizes_in_parts(leaf)
        )

    def _compared(
        self, leaf: Leaf, autodiff: Autodiff, shadow: Autodiff | None = None
    ) -> tuple[Exact, Flat]:
        """The shadow's derivative, and the error of `autodiff` beside it."""
        xp = self.space.xp if self.is_reverse else np
        values = self._derivative(shadow or self.shadow, leaf, is_only_read=True)
        error = self._derivative(autodiff, leaf)
        error -= values
        if not math.isfinite(total := float(values.sum())):
            values, error = (xp.where(xp.isfinite(values), x, 0.0) for x in (values, error))
        # An error may be too small to hold in the dtype. The total mostly rules that out.
        spacing = 2 * narrowest([leaf.dtype]).smallest
        faint = len(values) * spacing / (self.floor * _HARMLESS)
        if not faint < abs(total) < math.inf and abs(values).sum() < faint:
            error = xp.where(abs(error) <= spacing, 0.0, error)
        width = leaf.shape[-1] * leaf.places_per_element if self.is_reverse and leaf.shape else 1
        exact = Exact(values, width, xp)
        ordinary = max(self.shadow.magnitude / self.inputs.typical[leaf], math.sqrt(leaf.size))
        is_zero = exact.size <= thresholds.NEGLIGIBLE * ordinary
        return Exact(values, width, xp, ordinary) if is_zero else exact, error

    def _noise(
        self, leaves: list[Leaf], running: Callable[[Autodiff], Autodiff]
    ) -> dict[Leaf, Distance]:
        """The largest errors of a few runs whose inputs are off by as much as rounding."""
        noise = dict.fromkeys(leaves, _NO_DISTANCE)
        for seed in range(_SAMPLES if leaves else 0):
            given, inwards = self.shadow.point, self.inputs.inwards(seed)
            # A bound that the dtype rounds onto some values may lie on either side of them.
            steps = (-self.eps, self.eps) if seed % 2 else (self.eps,)
            # The point may be on the edge of the function's domain.
            for point in (*(given.moved(inwards, step) for step in steps), given):
                with tolerating_failure():
                    found = self._distances(leaves, running(self.shadow.at(point)).kept())
                    if all(math.isfinite(distance.whole) for distance in found.values()):
                        noise = {x: Distance(*map(max, noise[x], found[x])) for x in leaves}
                        break
        return noise

    def _distances(self, leaves: Iterable[Leaf], autodiff: Autodiff) -> dict[Leaf, Distance]:
        pairs = ((leaf, self._compared(leaf, autodiff)) for leaf in leaves)
        return {leaf: exact.distance(error) for leaf, (exact, error) in pairs}

    def _nearby(self, seed: int) -> Point:
        """A few floats away, at values that the inputs' dtypes can hold."""
        moved = self.shadow.point.moved(self.inputs.inwards(_SAMPLES + seed), 4 * self.eps)
        return replace(moved, x=lambda leaf: self.space.rounded(moved.x(leaf), leaf))

    # Judging

    def _judge_excess(self, errors: dict[Leaf, Distance], limits: dict[Leaf, Distance]) -> None:
        """For errors that rounding does not explain."""
        worst, is_steady = {}, dict.fromkeys(errors, True)
        for leaf, distance in errors.items():
            exact, error = self._compared(leaf, self.native)
            place = exact.worst_place(error, by_block=not distance.element > limits[leaf].element)
            worst[leaf] = place, float(error[place])
        lasting = list(errors)
        for seed in range(_SAMPLES if errors else 0):
            shadow = self.shadow.at(self._nearby(seed))
            native = shadow.run_by(self.subject.native)
            with tolerating_failure():
                for leaf in [x for x in lasting if math.isfinite(errors[x].whole)]:
                    exact, error = self._compared(leaf, native, shadow)
                    place, before = worst[leaf]
                    is_steady[leaf] &= 0.25 < float(error[place]) / (before or math.inf) < 4
                    if not self._exceeds(exact.distance(error), limits[leaf]):
                        lasting.remove(leaf)
        for leaf in lasting:
            size = errors[leaf].whole
            is_large = self._has_rules or size > thresholds.UNSTABLE_BUILT_IN
            if not self._has_rules and size <= self._error_of_value:
                continue
            is_bug = is_steady[leaf] and is_large and not max(errors[leaf]) <= self._error_of_value
            self._blame(leaf, worst[leaf][0], size, is_bug, "which is more than rounding explains")

    def _judge_stability(self, errors: dict[Leaf, float]) -> None:
        """For errors that rounding explains, but that a better formula would not have."""
        leaves = [x for x, error in errors.items() if error > thresholds.UNSTABLE_RULE]
        if not leaves:
            return
        limit = thresholds.UNSTABLE_RULE if self._has_rules else thresholds.UNSTABLE_BUILT_IN
        eps = max(self.eps, self.shadow.point.program.narrowest_in_rule().eps)
        limit = max(limit, tolerance_for(eps), self._error_of_value)
        invisible, effects = self._invisible, {}
        for leaf in (leaf for leaf in leaves if errors[leaf] > limit):
            exact, error = self._compared(leaf, self.native)
            effect, typical = float(abs(error).sum()), self.inputs.typical[leaf]
            # An input near zero says nothing of how far it may move, so there it is left open.
            if effect * max(typical, 1.0) > invisible:
                is_bug = effect * typical > invisible
                effects[leaf] = exact.worst_place(error, by_block=False), is_bug
        conditioning = self._noise(list(effects), lambda autodiff: autodiff)
        for leaf, (place, is_bug) in effects.items():
            if errors[leaf] > thresholds.CONDITIONING * conditioning[leaf].whole:
                self._blame(leaf, place, errors[leaf], is_bug, "because nearly equal terms cancel")

    @cached_property
    def _error_of_value(self) -> float:
        """No derivative is expected to be much more exact than the value."""
        weights, exact = self.shadow.weights.values, self.shadow.point.y
        rounded = np.where(weights != 0, self.subject.results[0], 0)
        error = norm(weights * (rounded - exact)) / (self.shadow.magnitude or math.inf)
        return thresholds.ROUNDING_MARGIN * error

    def _blame(self, leaf: Leaf, place: int, error: float, is_bug: bool, reason: str) -> None:
        is_early = len(self.survey.findings) + len(self.survey.doubts) < LOCATED
        finding = self._finding(leaf, place, names_output=is_early)
        assert finding.place is not None
        # Then it is the function that differs between dtypes, as by a default epsilon.
        exact = self.shadow.along(unit(finding.place))
        if is_early and Element(self.inputs, self.native, finding.place).is_confirmed(exact):
            return
        advice = (
            _about_tf32(self.subject) or "Compute in higher precision, or use a more stable formula"
        )
        doubt = (
            f"in {self.subject.native.precision.name} its derivative differs by {error:.1%} from "
            f"the exact one, {reason}. {advice.removesuffix('.')}"
        )
        if not is_bug:
            self.survey.doubts[leaf] = doubt
            return
        self.survey.add(finding)
        if error <= thresholds.UNSTABLE_BUILT_IN:
            self.survey.unstable[leaf] = doubt

    def _finding(self, leaf: Leaf, place: int, names_output: bool) -> Finding:
        """`place` is within the array in reverse mode, and among the results in forward mode."""
        weights = self.shadow.weights

        def derivatives(chosen: Weights, direction: Direction) -> tuple[float, float]:
            autodiffs = self.native, self.shadow
            native, shadow = (r if chosen is weights else r.weighted(chosen) for r in autodiffs)
            return native.along(direction), shadow.along(direction)

        def gap(part: Direction) -> float:
            return float(abs(np.subtract(*derivatives(weights.only(place), part))))

        place = leaf.start + place if self.is_reverse else self.direction.on(leaf).narrow_down(gap)
        both, output = derivatives(weights, unit(place)), None
        if names_output:
            change = self.shadow.point.change(unit(place, self.inputs.scale_at(place)), 1e-6)
            largest = int(np.nan_to_num(np.abs(change * weights.values)).argmax())
            alone = derivatives(weights.only(largest), unit(place))
            if not math.isclose(*alone, rel_tol=4 * self.floor):
                both, output = alone, largest
        return Finding(leaf, place, self.native, *both, output, pattern="dtype")
