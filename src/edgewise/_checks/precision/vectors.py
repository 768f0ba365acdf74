"""Measures arrays in float64, a piece at a time, so that no array is ever copied whole.

A sketch is a short vector of sums with random signs. It is linear in the array and has about its
norm. So two runs can be compared, and one subtracted from another, without keeping either.
"""

import math
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

# What `Arrays.flat` gives.
Flat = Any
Sketch = NDArray[np.float64]

_PIECE = 2**16
# Masks are spelled -1e4, -1e9, the dtype's lowest number or -inf, and are far from other values.
_MASKS_START, _ONLY_MASKS, _GAP = -9e3, -1e30, 20


def _namespace(flat: Flat) -> Any:
    return sys.modules[type(flat).__module__.partition(".")[0]]


@cache
def _signs(xp: Any, device: Any) -> Flat:
    return xp.asarray(np.random.default_rng(0).choice([-1.0, 1.0], 2 * _PIECE), device=device)


def copied(flat: Flat) -> Flat:
    return _namespace(flat).asarray(flat, device=flat.device, copy=True)


def pieces(flat: Flat) -> Iterator[Flat]:
    xp = _namespace(flat)
    for start in range(0, len(flat), _PIECE):
        yield xp.asarray(flat[start : start + _PIECE], dtype=xp.float64, device=flat.device)


def mask_level(flat: Flat) -> float:
    """Values up to this are a mask, whose size would hide the errors of all the others."""
    if not len(flat) or not (lowest := float(flat.min())) < _MASKS_START:
        return -math.inf
    if lowest < _ONLY_MASKS:
        return _ONLY_MASKS
    masked, others = int((flat < 0.99 * lowest).sum()), int((abs(flat) < -lowest / _GAP).sum())
    return lowest / 2 if masked > 1 and others and masked + others == len(flat) else -math.inf


class Reading:
    """How to read the values of one array, in whichever run."""

    def __init__(self, reference: Flat, is_floating: bool = True) -> None:
        self.is_floating = is_floating
        self.level = mask_level(reference) if is_floating else -math.inf
        # What stands for a NaN or an infinity.
        self.filler = 0.0

    def _pieces(self, flat: Flat) -> Iterator[Flat]:
        xp = _namespace(flat)
        for piece in pieces(flat):
            if not self.is_floating:
                # An index that is off by one is as wrong as any other.
                piece = xp.cos(2 * piece + 1)
            elif self.level > -math.inf:
                piece = xp.where(piece <= self.level, 0.0, piece)
            yield piece

    def _finite_pieces(self, flat: Flat) -> Iterator[Flat]:
        xp = _namespace(flat)
        for piece in self._pieces(flat):
            is_finite = math.isfinite(piece.sum())
            yield piece if is_finite else xp.where(xp.isfinite(piece), piece, self.filler)

    def norm(self, flat: Flat) -> float:
        return math.sqrt(sum(float(piece @ piece) for piece in self._finite_pieces(flat)))

    def distance(self, flat: Flat, reference: Flat) -> float:
        """Infinite if a value is not finite where the reference is."""
        if len(flat) != len(reference):
            return math.inf
        total, xp = 0.0, _namespace(reference)
        for ours, theirs in zip(self._pieces(flat), self._pieces(reference), strict=True):
            gaps = xp.asarray(ours, device=theirs.device) - theirs
            if not math.isfinite(square := float(gaps @ gaps)):
                gaps = gaps[xp.isfinite(theirs)]
                square = float(gaps @ gaps)
            total += square
        return math.sqrt(total) if total >= 0 else math.inf

    def sketch(self, flat: Flat, width: int) -> Sketch:
        """An array of at most `width` elements is its own sketch, but for the signs."""
        xp = _namespace(flat)
        signs = _signs(xp, flat.device)
        total = xp.zeros(min(width, len(flat)), dtype=xp.float64, device=flat.device)
        for number, piece in enumerate(self._finite_pieces(flat)):
            start = number * 7919 % _PIECE
            signed, rest = piece * signs[start : start + len(piece)], len(piece) % width
            if len(piece) >= width:
                total += signed[rest:].reshape(-1, width).sum(0)
            total[:rest] += signed[:rest]
        return np.array(total.tolist())


def has_nan(flat: Flat) -> bool:
    return bool(len(flat)) and math.isnan(flat.min())


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.inf if part else 0.0
