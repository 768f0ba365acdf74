"""How far one derivative is from another: as a whole, by row and column, and by element."""

import math
from typing import Any, NamedTuple

from edgewise._checks.grad.directions import norm
from edgewise._checks.grad.vectors import Flat

# A row or a column is compared by itself if it has this many elements.
_SHORTEST_BLOCK = 8
# A block that is smaller than this share of an ordinary one counts as that large.
_FAINTEST_BLOCK = 1 / 64


class Distance(NamedTuple):
    """Each is relative: to the array, to the worst block, and to the worst element."""

    whole: float
    block: float
    element: float


class Exact:
    """A derivative to compare others with. `ordinary` is the size to assume if it has none."""

    def __init__(self, values: Flat, width: int, xp: Any, ordinary: float | None = None) -> None:
        self.values, self.width, self.xp = values, width, xp
        self.size = norm(values) if ordinary is None else ordinary
        self.typical = self.size / math.sqrt(len(values))

    def peak(self, values: Flat) -> float:
        """The largest size among them, beside the typical one."""
        return float(max(values.max(), -values.min())) / self.typical

    def distance(self, error: Flat, negligible: float = 0.0) -> Distance:
        whole, largest = norm(error) / self.size, self.peak(error)
        if not math.isfinite(whole):
            return Distance(math.inf, math.inf, math.inf)
        if largest <= negligible:
            return Distance(whole, largest, largest)
        blocks = [float(ratios.max()) for ratios in self._by_block(error)]
        return Distance(whole, max(blocks, default=0.0), float(self._by_element(error).max()))

    def worst_place(self, error: Flat, by_block: bool) -> int:
        xp = self.xp
        ratios = xp.where(xp.isfinite(error), self._by_element(error), math.inf)
        if by_block and (blocks := self._by_block(error)):
            worst = max(blocks, key=lambda block: float(block.max()))
            ratios = (ratios.reshape(-1, self.width) * (worst == worst.max())).reshape(-1)
        return int(ratios.argmax())

    def _by_element(self, error: Flat) -> Flat:
        sizes = abs(self.values)
        sizes += self.typical
        ratios = abs(error)
        ratios /= sizes
        return ratios

    def _by_block(self, error: Flat) -> list[Flat]:
        errors, values = (x.reshape(-1, self.width) / self.typical for x in (error, self.values))
        errors *= errors
        values *= values

        def sizes(squares: Flat, axis: int) -> Flat:
            return squares.mean(axis=axis, keepdims=True) ** 0.5

        return [
            sizes(errors, axis) / (sizes(values, axis) + _FAINTEST_BLOCK)
            for axis in (0, 1)
            if errors.shape[axis] >= _SHORTEST_BLOCK and min(errors.shape) > 1
        ]
