"""A function at one point: how its result changes, and how its rule says that it changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgewise._core.backend import Mode, Program
from edgewise._core.vectors import Leaf, Places, Vector


def dot(a: Vector, b: Vector) -> float:
    # Not BLAS, whose threads would fight the framework's for the cores.
    return float(np.einsum("i,i", a, b))


def norm(a: Vector) -> float:
    total = dot(a, a)
    if 1e-290 < total < 1e290 or not a.any():
        return math.sqrt(total)
    largest = float(np.abs(a).max())
    return largest * math.sqrt(dot(a / largest, a / largest)) if largest < math.inf else largest


@dataclass(frozen=True)
class Direction:
    """A change of the inputs that is zero outside one stretch of them."""

    start: int
    values: Vector

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.values))

    def part(self, span: slice) -> "Direction":
        return Direction(span.start, self.values[span.start - self.start : span.stop - self.start])

    def dense(self, size: int) -> Vector:
        if len(self.values) == size:
            return self.values
        values = np.zeros(size)
        values[self.span] = self.values
        return values

    def narrow_down(self, score: Callable[["Direction"], float]) -> int:
        """The place of one element, found by following the half with the higher score."""
        here, best = self, math.inf
        while len(here.values) > 1:
            middle = here.start + len(here.values) // 2
            first = here.part(slice(here.start, middle))
            second = here.part(slice(middle, here.span.stop))
            of_first = _nan_is_high(score(first))
            of_second = 0.0 if of_first >= 0.75 * best > 0 else _nan_is_high(score(second))
            here, best = (first, of_first) if of_first >= of_second else (second, of_second)
        return here.start


def unit(place: int, length: float = 1.0) -> Direction:
    return Direction(place, np.array([length]))


def _nan_is_high(score: float) -> float:
    return math.inf if math.isnan(score) else score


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
    x: Vector
    # The places of results that are infinite, as under a mask, and are taken to be constant.
    ignored: Places

    @cached_property
    def y(self) -> Vector:
        y = self.program.value(self.x).copy()
        y[self.ignored] = 0
        return y

    def at(self, x: Vector) -> "Point":
        return Point(self.program, self.mode, x, self.ignored)

    def moved(self, direction: Direction, step: float) -> Vector:
        if len(direction.values) == len(self.x):
            x = direction.values * step
            x += self.x
            return x
        x = self.x.copy()
        x[direction.span] += step * direction.values
        return x

    def change(self, direction: Direction, step: float) -> Vector:
        """How the results change over one step. NaN where that leaves the function's domain."""
        y = self.y
        try:
            change = self.program.value(self.moved(direction, step)) - y
        except Exception:
            return np.full(len(y), np.nan)
        change[self.ignored] = 0
        return change


@dataclass(frozen=True)
class Rule:
    """What automatic differentiation claims about a weighted sum of the results."""

    point: Point
    weights: Weights

    @cached_property
    def gradient(self) -> Vector:
        return self.point.program.vjp(self.point.x, self.weights.values, self.weights.strided)

    @cached_property
    def magnitude(self) -> float:
        """Of the weighted results, whose rounding limits what a difference can show."""
        return norm(self.weights.values * self.point.y)

    def terms(self, direction: Direction) -> Vector:
        """They sum to the claimed slope: one an input in reverse mode, one an output in forward."""
        if self.point.mode == "reverse":
            return _product(self.gradient[direction.span], direction.values)
        tangent = self.point.program.jvp(self.point.x, direction.dense(len(self.point.x)))
        return _product(tangent, self.weights.values)

    def along(self, direction: Direction) -> float:
        return float(self.terms(direction).sum())

    def at(self, point: Point) -> "Rule":
        return Rule(point, self.weights)

    def weighted(self, weights: Weights) -> "Rule":
        return Rule(self.point, weights)


def _product(values: Vector, factors: Vector) -> Vector:
    """Zero wherever the factor is, even beside a NaN."""
    product = values * factors
    if not math.isfinite(product.sum()):
        product[factors == 0] = 0
    return product


def leaf_at(leaves: list[Leaf], place: int) -> Leaf:
    return next(leaf for leaf in leaves if place < leaf.span.stop)
