"""Tells a Python loop that stops at a tolerance from code that only logs or tests its values."""

from collections import defaultdict
from itertools import pairwise

# Fewer readings at one place are no loop to speak of.
_FEWEST = 4
# A residual has converged if it ends below this share of its start.
_CONVERGED = 0.01


class Loops:
    def __init__(self) -> None:
        self._read: dict[object, list[bool | float]] = defaultdict(list)

    def note(self, place: object, value: bool | float) -> None:
        """For each value that a run reads into Python."""
        self._read[place].append(value)

    @property
    def has_converged(self) -> bool:
        return any(
            len(values) >= _FEWEST and _ends_a_loop(values) for values in self._read.values()
        )


def _ends_a_loop(values: list[bool | float]) -> bool:
    if isinstance(values[0], bool):
        return values[-1] != values[0] and len(set(values[-_FEWEST:-1])) == 1
    # What is read is a residual, or else the iterate, whose steps are one.
    steps = [abs(a - b) for a, b in pairwise(values)]
    falls = sum(b < a for a, b in pairwise(steps))
    return 0 < steps[-1] < _CONVERGED * steps[0] and falls >= 0.75 * (len(steps) - 1)
