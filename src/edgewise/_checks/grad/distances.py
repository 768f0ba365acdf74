"""How far one derivative is from another: as a whole, by row and column, and by element."""

import math
from typing import Any, NamedTuple

from edgewise._checks.grad.directions import norm
from edgewise._checks.grad.vectors import Flat, parts_of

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
        self.norm = norm(values)
        self.size = self.norm if ordinary is None else ordinary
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
        pairs = zip(parts_of(error), parts_of(self.values), strict=True)
        element = max(float(self._by_element(*pair).max()) for pair in pairs)
        return Distance(whole, max(blocks, default=0.0), element)

    def worst_place(self, error: Flat, by_block: bool) -> int:
        xp = self.xp
        ratios = xp.where(xp.isfinite(error), self._by_element(error, self.values), math.inf)
        if by_block and (blocks := self._by_block(error)):
            worst = max(blocks, key=lambda block: float(block.max()))
            ratios = (ratios.reshape(-1, self.width) * (worst == worst.max())).reshape(-1)
        return int(ratios.argmax())

    def _by_element(self, error: Flat, values: Flat) -> Flat:
        sizes = abs(values)
        sizes += self.typical
        ratios = abs(error)
        ratios /= sizes
        return ratios

    def _by_block(self, error: Flat) -> list[Flat]:
        """For the columns and then the rows, if they are long enough. Each keeps both axes."""
        shape = len(error) // self.width, self.width
        axes = [axis for axis in (0, 1) if shape[axis] >= _SHORTEST_BLOCK and min(shape) > 1]
        if not axes:
            return []
        errors, values = self._block_sizes(error), self._block_sizes(self.values)
        return [errors[axis] / (values[axis] + _FAINTEST_BLOCK) for axis in axes]

    def _block_sizes(self, array: Flat) -> tuple[Flat, Flat]:
        """The root mean square of each column and of each row, beside the typical size."""
        columns, rows = 0.0, []
        for part in parts_of(array, self.width):
            squares = part.reshape(-1, self.width) / self.typical
            squares *= squares
            columns += squares.sum(axis=0, keepdims=True)
            rows.append(squares.sum(axis=1, keepdims=True))
        height = len(array) // self.width
        return (columns / height) ** 0.5, (self.xp.concatenate(rows) / self.width) ** 0.5
