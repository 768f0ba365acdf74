"""A function at one point: how its result changes, and how its rule says that it changes."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from edgewise._checks.grad.directions import AnyDirection, Direction, Field, leaf_at, norm, unit
from edgewise._checks.grad.interfaces import Mode, Program
from edgewise._checks.grad.vectors import (
    Flat,
    Leaf,
    Places,
    Space,
    Values,
    Vector,
    parts_of,
    total_size,
)
from edgewise._core.memory import tolerating_failure

# A rule that is not `kept` holds this many elements of its gradient, or a sixteenth of a large one.
_HELD = 2**22


@dataclass(frozen=True)
class Weights:
    """How much each output counts. In reverse mode this is the cotangent."""

    values: Vector
    strided: bool = False

    def only(self, place: int) -> "Weights":
        return Weights(unit(place).dense(len(self.values)), self.strided)


@dataclass(frozen=True)
class Point:
    program: Program
    mode: Mode
    space: Space
    # All the inputs, also those that are not checked.
    leaves: list[Leaf]
    x: Values
    # The places of results that are infinite, as under a mask, and are taken to be constant.
    ignored: Places

    @cached_property
    def y(self) -> Vector:
        y = self.program.value(self.x).copy()
        y[self.ignored] = 0
        return y

    def moved(self, direction: AnyDirection, step: float) -> "Point":
        return replace(self, x=lambda leaf: direction.move(self.x(leaf), leaf, step, self.space))

    def change(self, direction: AnyDirection, step: float) -> Vector:
        """How the results change over one step. NaN where that leaves the function's domain."""
        y = self.y
        with tolerating_failure():
            change: Vector = self.program.value(self.moved(direction, step).x) - y
            change[self.ignored] = 0
            return change
        return np.full(len(y), np.nan)


@dataclass(frozen=True)
class Autodiff:
    """What automatic differentiation claims about a weighted sum of the results."""

    point: Point
    weights: Weights
    # Only a few at a time may hold a gradient as large as the model.
    is_kept: bool = False
    _gradients: dict[Leaf, Flat] = field(default_factory=dict, init=False, compare=False)
    _by_array: dict[object, tuple[float, float]] = field(
        default_factory=dict, init=False, compare=False
    )

    def gradient(self, leaf: Leaf) -> Flat:
        """In the dtype of the program. It must not be written to."""
        if leaf not in self._gradients:
            point, weights = self.point, self.weights
            self._gradients.clear()
            found = point.program.vjp(point.x, weights.values, weights.strided)
            # Arrays are examined in their order, so the next ones will be wanted.
            end = leaf.start + max(_HELD, total_size(point.leaves) // 16, leaf.size)
            for other, gradient in zip(point.leaves, found, strict=True):
                if self._holds_all or leaf.start <= other.start <= end - other.size:
                    self._gradients[other] = gradient
        return self._gradients[leaf]

    @cached_property
    def magnitude(self) -> float:
        """Of the weighted results, whose rounding limits what a difference can show."""
        return norm(self.weights.values * self.point.y)

    def terms(self, direction: Direction) -> Vector:
        """They sum to the claimed derivative: one per input (reverse) or per output (forward)."""
        if self.point.mode == "forward":
            return self.output_terms(direction)
        leaf = leaf_at(self.point.leaves, direction.start)
        first = direction.start - leaf.start
        gradient = self.gradient(leaf)[first : first + len(direction.values)]
        return np.asarray(_product(self.point.space.host(gradient), direction.values, np))

    def output_terms(self, direction: AnyDirection) -> Vector:
        point, space = self.point, self.point.space

        def tangent(leaf: Leaf) -> Flat:
            if (change := direction.of(leaf, space)) is None:
                return space.load(np.zeros(leaf.size), leaf)
            return space.to_float64(change)

        return np.asarray(_product(point.program.jvp(point.x, tangent), self.weights.values, np))

    def sum_and_norm(self, direction: AnyDirection) -> tuple[float, float]:
        """The sum of the terms, and their norm, which is what a random sum of them comes to."""
        if self.point.mode == "forward":
            return _summed(self.output_terms(direction))
        if isinstance(direction, Direction):
            return _summed(self.terms(direction))
        autodiff, sums, norms = self.kept(), 0.0, []
        for leaf, factor in direction.leaves.items():
            if (key := (direction.unscaled, leaf)) not in self._by_array:
                self._by_array[key] = self._of_array(autodiff.gradient(leaf), direction, leaf)
            sums += factor * self._by_array[key][0]
            norms.append(factor * self._by_array[key][1])
        return sums, norm(np.array(norms))

    def _of_array(self, gradient: Flat, direction: Field, leaf: Leaf) -> tuple[float, float]:
        pairs = zip(parts_of(gradient), direction.unscaled_parts(leaf), strict=True)
        terms = (_product(part, moves, self.point.space.xp) for part, moves in pairs)
        sums, norms = zip(*map(_summed, terms), strict=True)
        return sum(sums), norm(np.array(norms))

    def along(self, direction: AnyDirection) -> float:
        return self.sum_and_norm(direction)[0]

    def size_along(self, direction: AnyDirection) -> float:
        return self.sum_and_norm(direction)[1]

    def kept(self) -> "Autodiff":
        return self if self._holds_all else Autodiff(self.point, self.weights, is_kept=True)

    @cached_property
    def _holds_all(self) -> bool:
        return self.is_kept or total_size(self.point.leaves) <= _HELD

    def at(self, point: Point) -> "Autodiff":
        return Autodiff(point, self.weights)

    def weighted(self, weights: Weights) -> "Autodiff":
        return Autodiff(self.point, weights)

    def of_output(self, place: int) -> "Autodiff":
        """The claim about one element of the results."""
        return self.weighted(self.weights.only(place))

    def run_by(self, program: Program) -> "Autodiff":
        return self.at(replace(self.point, program=program))


def _summed(terms: Flat) -> tuple[float, float]:
    return float(terms.sum()), norm(terms)


def _product(values: Flat, factors: Flat, xp: Any) -> Flat:
    """Zero wherever the factor is, even beside a NaN."""
    product = values * factors
    return product if math.isfinite(product.sum()) else xp.where(factors == 0, 0.0, product)
