"""Names the mistake behind a mismatch. Each name is a hypothesis that was tried and held."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from edgewise._checks.grad.differences import Gauge
from edgewise._checks.grad.directions import Direction, leaf_at, norm, unit
from edgewise._checks.grad.elements import Finding
from edgewise._checks.grad.interfaces import Subject
from edgewise._checks.grad.point import Autodiff, Weights
from edgewise._checks.grad.probes import Inputs
from edgewise._checks.grad.vectors import Leaf, Vector
from edgewise._core.location import Location
from edgewise._core.memory import tolerating_failure
from edgewise._core.places import place_name


@dataclass(frozen=True)
class Pattern:
    name: str | None
    advice: str
    cuts: tuple[Location, ...] = ()


class Diagnosis:
    """Tests each known kind of mistake against one finding, and names the first that fits."""

    def __init__(
        self,
        subject: Subject,
        inputs: Inputs,
        finding: Finding,
        name_of: Callable[[Leaf], tuple[int | None, str]],
    ) -> None:
        self.name_of = name_of
        self.subject, self.inputs, self.finding = subject, inputs, finding
        self.autodiff, self.leaf = finding.autodiff, finding.leaf
        self.direction = inputs.relative.on(self.leaf)
        if not self.direction.values.all():
            self.direction = inputs.broad.on(self.leaf)
        self.is_reverse = self.autodiff.point.mode == "reverse"
        self.seed = "cotangent" if self.is_reverse else "tangent"

    def pattern(self) -> Pattern:
        tests: list[Callable[[], Pattern | None]] = [
            self._already_known,
            self._nonfinite,
            self._cut,
            self._one_dtype,
            self._not_linear,
            self._layout,
            self._zeros,
            self._swapped,
            self._transposed,
            self._conjugated,
            self._factor,
            self._unsummed,
            self._subgradient,
            self._special_point,
        ]
        if found := next(filter(None, (test() for test in tests)), None):
            return found
        # One element may be close by chance, so the whole array must be.
        measured, (claimed, size) = self._measured[0], self.autodiff.sum_and_norm(self.direction)
        is_close = abs(claimed - measured) <= 0.01 * size
        is_close &= math.isclose(self.finding.claimed, self.finding.measured, rel_tol=0.01)
        advice = (
            "The two values differ by less than 1%. If the function is a solver or an "
            "approximation, and the rule is the derivative of the exact solution, tighten the "
            "solver's tolerance and check again."
        )
        return Pattern(None, advice if is_close else "")

    @cached_property
    def _measured(self) -> tuple[float, float]:
        """The derivative along the array's random direction, and the tolerance for a claim."""
        return self._measure(self.direction)

    def _measure(self, direction: Direction) -> tuple[float, float]:
        steps = self.inputs.steps_along(direction, self.autodiff.point.program.precision)
        estimate = Gauge.of(self.autodiff, direction).central(steps, math.nan, 0.0)
        slack = estimate.margin + 5e-4 * estimate.response
        return (estimate.derivative, slack) if estimate.is_sharp else (math.nan, 0.0)

    def _fits(self, derivative: float) -> bool:
        """Whether a corrected claim is right, where the uncorrected one is not."""
        measured, slack = self._measured
        if not abs(derivative - measured) <= slack:
            return False
        return abs(self.autodiff.along(self.direction) - measured) > 4 * slack

    def _fixes_element(self, autodiff: Autodiff) -> bool:
        finding = self.finding
        if finding.place is None:
            return self._fits(autodiff.along(self.direction))
        error = abs(self._entry(autodiff) - finding.measured)
        return error <= 0.05 * abs(finding.claimed - finding.measured)

    def _entry(self, autodiff: Autodiff) -> float:
        """What `autodiff` claims in the finding's place."""
        finding = self.finding
        if finding.output is not None:
            autodiff = autodiff.of_output(finding.output)
        return autodiff.along(self.direction if finding.place is None else unit(finding.place))

    def _already_known(self) -> Pattern | None:
        if self.finding.pattern == "tie":
            return Pattern(
                "tie",
                "These are the derivatives when the tied elements move together, which is a "
                "smooth change. The rule may split that derivative among the tied elements in any "
                "way, but the parts must add up to it.",
            )
        return self._dtype_pattern() if self.finding.pattern == "dtype" else None

    def _dtype_pattern(self) -> Pattern:
        dtype = self.subject.native.precision.name
        return Pattern(
            "dtype",
            f"The rule is correct in higher precision and wrong in {dtype}. Look in the rule for "
            "a branch on the dtype, an overflow or a cancellation.",
        )

    def _one_dtype(self) -> Pattern | None:
        """A shadow that was traced in the user's dtype has that dtype's bugs."""
        most_precise = [*self.subject.shadows()][-1:]
        eps = self.autodiff.point.program.precision.eps
        if not most_precise or most_precise[0].precision.eps > eps:
            return None
        is_fixed = False
        with tolerating_failure():
            autodiff = self.autodiff.run_by(most_precise[0])
            is_fixed = self.finding.sides is None and self._fixes_element(autodiff)
        return self._dtype_pattern() if is_fixed else None

    def _nonfinite(self) -> Pattern | None:
        if math.isfinite(self.finding.claimed):
            return None
        return Pattern(
            "nonfinite",
            "The function is finite here, but the derivative from autodiff is not. Run "
            "`find_nonfinite` with `grad=True` to find the line that causes this. If fn is a "
            "whole training step in JAX, its optimizer was differentiated too: check the loss "
            "function instead.",
        )

    def _cut(self) -> Pattern | None:
        uncut = {}
        for line, program in self.subject.cuts().items():
            # A cut may be one that the code needs, as before a write to a Ref or a weight.
            with tolerating_failure():
                autodiff = self.autodiff.run_by(program())
                self._entry(autodiff)
                uncut[line] = autodiff
        gap = abs(self.finding.claimed - self.finding.measured)
        lines = [line for line, autodiff in uncut.items() if self._fixes_element(autodiff)] or [
            line
            for line, autodiff in uncut.items()
            if abs(self._entry(autodiff) - self.finding.claimed) > 0.05 * gap
        ]
        advice = (
            "The line below stops the gradient. If that is a mistake, remove the `detach` or "
            "`stop_gradient`. If it is intended, as in a straight-through estimator or a learning "
            "target, a mismatch is expected: check the rest of the code separately, or pass the "
            "detached value in as a constant."
        )
        return Pattern("stop gradient", advice, tuple(lines)) if lines else None

    def _not_linear(self) -> Pattern | None:
        if self.is_reverse:
            weights = replace(self.autodiff.weights, values=-2 * self.autodiff.weights.values)
            scaled = self.autodiff.weighted(weights).terms(self.direction)
        else:
            scaled = self.autodiff.terms(Direction(self.leaf.start, -2 * self.direction.values))
        terms = self.autodiff.terms(self.direction)
        slack = 20 * self.inputs.allowance(self.leaf) * norm(terms)
        if not norm(scaled + 2 * terms) > slack:
            return None
        if norm(scaled - terms) <= slack:
            advice = (
                f"The rule returns the same value for any {self.seed}. Multiply its result by the "
                f"incoming {self.seed}."
            )
            return Pattern(f"ignored {self.seed}", advice)
        advice = (
            f"The rule is not linear: scaling the {self.seed} does not scale its result. Look for "
            "clipping or normalization in the rule."
        )
        return Pattern("nonlinear", advice)

    def _layout(self) -> Pattern | None:
        weights = self.autodiff.weights
        if not weights.strided or not self._fixes_element(
            self.autodiff.weighted(Weights(weights.values))
        ):
            return None
        advice = (
            "The rule is correct only for a contiguous (row-major) cotangent. Call `.contiguous()` "
            "on the incoming gradient."
        )
        return Pattern("layout", advice)

    def _zeros(self) -> Pattern | None:
        if self.autodiff.terms(self.direction).any():
            return None
        return Pattern(
            "zeros",
            "Autodiff gives zero for every element of this array. Look for a rule that returns "
            "None or zeros for it, or for a step outside the graph, such as NumPy code or "
            "`no_grad`.",
        )

    def _swapped(self) -> Pattern | None:
        others = [o for o in self.inputs.leaves if o != self.leaf and o.shape == self.leaf.shape]
        for other in others[:32]:
            if other.size == self.leaf.size and self._fits(
                self.autodiff.along(Direction(other.start, self.direction.values))
            ):
                name = place_name(*self.name_of(other))
                return Pattern(
                    "swapped",
                    f"The rule returns this array's derivative for {name} instead. Check the "
                    "order of its return values.",
                )
        return None

    def _transposed(self) -> Pattern | None:
        shape = self.leaf.shape
        if len(shape) < 2 or shape[-1] != shape[-2] or self.leaf.is_complex:
            return None
        values = self.direction.values.reshape(shape)
        flipped = Direction(self.leaf.start, values.swapaxes(-1, -2).ravel())
        if self._fits(self.autodiff.along(flipped)):
            return Pattern(
                "transposed", "The rule returns the transpose of the correct derivative."
            )
        return None

    def _conjugated(self) -> Pattern | None:
        if not any(leaf.is_complex for leaf in (self.leaf, *self.subject.outputs)):
            return None
        inner = _conjugate(self.direction.values, [replace(self.leaf, start=0)])
        outer = _conjugate(self.autodiff.weights.values, self.subject.outputs)
        flipped = self.autodiff.weighted(replace(self.autodiff.weights, values=outer))
        direction = Direction(self.leaf.start, inner)
        derivatives = (
            flipped.along(direction),
            self.autodiff.along(direction),
            flipped.along(self.direction),
        )
        advice = (
            "A complex conjugate is missing, or is applied where it should not be. PyTorch's "
            "`backward` must conjugate the derivative. JAX's rules, and forward mode in both "
            "frameworks, must not."
        )
        return Pattern("conjugate", advice) if any(map(self._fits, derivatives)) else None

    def _factor(self) -> Pattern | None:
        finding = self.finding
        if finding.place is None or not finding.measured or not finding.claimed or finding.sides:
            return None
        factor = finding.claimed / finding.measured
        if not self._fits(self.autodiff.along(self.direction) / factor):
            return None
        # That one element may have most of the array's derivative.
        rest = Direction(self.leaf.start, self.direction.values.copy())
        rest.values[finding.place - self.leaf.start] = 0
        measured, slack = self._measure(rest)
        if abs(self.autodiff.along(rest) / factor - measured) > slack:
            return None
        if math.isclose(factor, -1, rel_tol=1e-3):
            return Pattern("sign", "The derivative has the wrong sign throughout this array.")
        advice = f"The derivative is {factor:.5g} times the true one throughout this array."
        count = round(1 / factor)
        if count > 1 and math.isclose(factor * count, 1, rel_tol=1e-3) and count in self._repeats():
            advice += (
                f" The array is broadcast {count} times: sum over the broadcast axes instead of "
                "averaging."
            )
        return Pattern("factor", advice)

    def _repeats(self) -> set[int]:
        """How many times this array may have been broadcast."""
        return {
            other.size // self.leaf.size for other in (*self.inputs.leaves, *self.subject.outputs)
        }

    def _unsummed(self) -> Pattern | None:
        finding = self.finding
        if finding.place is None or finding.output is None or finding.claimed or finding.sides:
            return None
        element, step = unit(finding.place), self.autodiff.point.program.precision.eps ** (1 / 3)
        step *= self.inputs.scale_at(finding.place)
        point = self.autodiff.point
        derivatives = (point.change(element, step) - point.change(element, -step)) / (2 * step)
        result = leaf_at(self.subject.outputs, finding.output)
        if result.size == self.leaf.size:
            return None
        sizes = np.abs(derivatives[result.span])
        fed = result.start + np.flatnonzero(sizes > 1e-3 * sizes.max())
        for output in map(int, {*fed[:2], *fed[-2:]} - {finding.output}):
            claimed = self.autodiff.of_output(output).along(element)
            if math.isclose(claimed, derivatives[output], rel_tol=1e-2):
                advice = (
                    f"This element is used in {len(fed)} elements of the result, and the rule "
                    "counts only some of them. Sum over broadcast axes, and accumulate where an "
                    "index repeats."
                )
                return Pattern("unsummed", advice)
        return None

    def _subgradient(self) -> Pattern | None:
        advice = (
            "The function is not differentiable here, and the rule's value is not a valid "
            "subgradient. Return a value between the left and the right derivative."
        )
        return Pattern("subgradient", advice) if self.finding.sides else None

    def _special_point(self) -> Pattern | None:
        place, point = self.finding.place, self.autodiff.point
        if place is None:
            return None
        moved = point.moved(unit(place, self.inputs.scale_at(place)), 2.0**-10)
        advice = (
            "The function is smooth here, and the rule is correct at nearby points. Look for a "
            "`where`, `abs` or `maximum` that switches exactly at this point: it can give the "
            "correct value and the wrong derivative."
        )
        return (
            Pattern("special point", advice)
            if self._fixes_element(self.autodiff.at(moved))
            else None
        )


def _conjugate(vector: Vector, leaves: list[Leaf]) -> Vector:
    result = vector.copy()
    for leaf in leaves:
        if leaf.is_complex:
            result[leaf.span][1::2] *= -1
    return result
