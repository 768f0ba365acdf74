"""The seeded random directions and cotangents that a function is tried with."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgewise._checks.grad.point import Direction, Point, Weights, norm
from edgewise._core.dtypes import FLOAT32, FLOAT64, Precision, narrowest
from edgewise._core.vectors import Leaf, Places, Vector

# Either sign, from 1/2 to just under 1, and exact even in bfloat16.
_FACTORS = np.concatenate([np.arange(128, 256), -np.arange(128, 256)]) / 256


def random_factors(size: int, seed: int) -> Vector:
    bits = np.random.PCG64(seed).random_raw(size // 8 + 1)
    return _FACTORS.take(bits.view(np.uint8)[:size])


def random_weights(outputs: list[Leaf], y: Vector, ignored: Places) -> list[Weights]:
    """Two cotangents, under which a small result counts as much as a large one."""
    first, second = random_factors(len(y), 1), random_factors(len(y), 2)
    # Even a single result gets both signs, and sizes on both sides of one.
    first[0], second[0] = abs(first[0]), -abs(second[0])
    second *= 2
    sizes = {leaf: size for leaf in outputs if (size := norm(y[leaf.span])) > 0}
    for leaf, size in sizes.items() if len(sizes) > 1 else ():
        # Downwards, and not so far that the cotangent would vanish in its own dtype.
        limit = 8 if leaf.dtype == "float16" else 60
        second[leaf.span] /= 2.0 ** min(limit, round(np.log2(size / min(sizes.values()))))
    first[ignored] = second[ignored] = 0
    return [Weights(first), Weights(second, strided=True)]


@dataclass(frozen=True)
class Inputs:
    """The differentiated arrays, and what counts as a small change in them."""

    leaves: list[Leaf]
    x: Vector
    # The function loops until a test passes, so it is only as exact as that test.
    iterates: bool

    def allowance(self, leaf: Leaf) -> float:
        """The relative error that a right rule may have, as from a constant with few digits."""
        return max(2e-3 if self.iterates else 5e-5, narrowest([leaf.dtype]).eps / 2)

    @cached_property
    def sizes(self) -> Vector:
        sizes = np.abs(self.x)
        if not np.isfinite(sizes.sum()):
            sizes[~np.isfinite(sizes)] = 0
        return sizes

    @cached_property
    def typical(self) -> dict[Leaf, float]:
        return {leaf: float(self.sizes[leaf.span].mean()) or 1.0 for leaf in self.leaves}

    @cached_property
    def scales(self) -> Vector:
        """Each element's size, but at least the typical one of its array."""
        scales = np.zeros(len(self.x))
        for leaf, typical in self.typical.items():
            np.maximum(self.sizes[leaf.span], typical, out=scales[leaf.span])
        return scales

    @cached_property
    def broad(self) -> Direction:
        """Moves every element, zeros too."""
        return Direction(0, np.multiply(f := random_factors(len(self.x), 3), self.scales, out=f))

    @cached_property
    def relative(self) -> Direction:
        """Moves every element by its own size, so that none changes its sign."""
        return Direction(0, np.multiply(f := random_factors(len(self.x), 4), self.sizes, out=f))

    @cached_property
    def constants(self) -> Precision:
        """What the numbers written in the function are rounded to, even in a shadow."""
        return FLOAT64 if narrowest(leaf.dtype for leaf in self.leaves) is FLOAT64 else FLOAT32

    def largest_step(self, direction: Direction) -> float:
        """Keeps an array of one sign on that side, since an iteration may not end on the other."""
        limit = 1.0
        for leaf in self.leaves:
            if direction.start <= leaf.start < direction.span.stop:
                x, moves = self.x[leaf.span], np.abs(direction.part(leaf.span).values)
                if (x >= 0).all() or (x <= 0).all():
                    room = np.abs(x[x != 0]) / moves[x != 0]
                    limit = min(limit, max(2.0**-14, np.fmin.reduce(room, initial=2.0) / 2))
        return limit

    def nudge(self, seed: int, by: Vector | None = None) -> Vector:
        """A direction in which no two elements move alike, so that every tie is broken."""
        draws = np.random.default_rng(seed).uniform(-0.5, 0.5, len(self.x))
        return (draws + np.copysign(0.5, draws)) * (self.scales if by is None else by)

    def around(self, point: Point, radius: float, by: Vector | None = None) -> list[Point]:
        """Six points near `point`, in opposite pairs."""
        nudges = (radius * self.nudge(seed, by) for seed in range(3))
        return [point.at(point.x + sign * nudge) for nudge in nudges for sign in (1, -1)]
