"""Brings an array into the shape of another. The shapes decide how, and never the values."""

from itertools import accumulate
from math import prod
from operator import mul
from typing import Any

from numpy.typing import NDArray

Shape = tuple[int, ...]


def axes_between(shape: Shape, wanted: Shape) -> tuple[int, ...] | None:
    """The order of axes after which an array only needs a reshape, or None if there is none.

    Axes may be in another order, in which those of one length keep theirs. Or neighbouring axes
    may be merged on one side, as attention heads are. Axes of length 1 do not count.
    """
    if prod(shape) != prod(wanted):
        return None
    ends, wanted_ends = ({1, *accumulate(each, mul)} for each in (shape, wanted))
    is_merged = ends <= wanted_ends or wanted_ends <= ends
    if shape == wanted or (is_merged and 0 not in shape):
        return tuple(range(len(shape)))
    lengths = [length for length in wanted if length != 1]
    if sorted(lengths) != sorted(length for length in shape if length != 1):
        return None
    left, order = list(range(len(shape))), []
    for length in lengths:
        order.append(next(axis for axis in left if shape[axis] == length))
        left.remove(order[-1])
    return (*order, *left)


def arranged(values: NDArray[Any], wanted: Shape) -> NDArray[Any] | None:
    axes = axes_between(values.shape, wanted)
    return None if axes is None else values.transpose(axes).reshape(wanted)
