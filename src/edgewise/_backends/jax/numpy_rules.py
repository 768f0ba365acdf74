"""The primitives for which NumPy gives the very bits that XLA gives on a CPU.

They move values, compare them, or round once as IEEE 754 prescribes. An ``exp``, a sum or a matrix
product has no place here, since each library rounds those in its own way.

A rule writes into its first argument, and takes by name the parameters that it understands.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from jax import lax
from numpy.typing import NDArray

Array = NDArray[Any]
Rule = Callable[..., None]

# For each float: the integers of its size, and the bits of its smallest normal number.
_BITS: dict[np.dtype[Any], tuple[Any, Any, int]] = {
    np.dtype("float32"): (np.uint32, np.int32, 1 << 23),
    np.dtype("float64"): (np.uint64, np.int64, 1 << 52),
}
# NumPy is slow in 16 bits, and has other formulas for complex numbers.
DTYPES = {*_BITS, *map(np.dtype, ("bool", "int32", "int64", "uint8", "uint32"))}


class MayDiffer(Exception):
    """XLA may give another result for these operands."""


def require_normal(values: Array) -> None:
    """XLA on a CPU reads and writes a subnormal number as zero, and NumPy does not.

    The smallest normal number is refused too, since a result may have been rounded up to it.
    """
    if values.dtype not in _BITS:
        return
    unsigned, signed, smallest_normal = _BITS[values.dtype]
    # Read as integers, these are the positive and the negative number that are nearest to zero.
    positive = int(values.view(unsigned).min())
    negative = int(values.view(signed).min()) + 2 ** (8 * values.itemsize - 1)
    if min(positive, negative) > smallest_normal:
        return
    # They may be zeros. Doubling drops the sign, and taking one away makes a zero the largest.
    magnitudes = np.atleast_1d(values).view(unsigned) * 2
    magnitudes -= 1
    if magnitudes.min() < 2 * smallest_normal:
        raise MayDiffer


def _elementwise(ufunc: np.ufunc) -> Rule:
    def rule(out: Array, *operands: Array) -> None:
        ufunc(*operands, out=out)

    return rule


def _div(out: Array, x: Array, y: Array) -> None:
    if out.dtype.kind != "f":
        raise MayDiffer
    if y.shape == out.shape or not _xla_uses_reciprocal():
        np.divide(x, y, out=out)
    elif y.size < out.size:
        reciprocal = np.reciprocal(y)
        require_normal(reciprocal)
        np.multiply(x, reciprocal, out=out)
    else:
        raise MayDiffer


@cache
def _xla_uses_reciprocal() -> bool:
    """Before JAX 0.12, XLA multiplies by the reciprocal of a divisor that is broadcast."""
    x, y = np.arange(64, dtype=np.float32), np.float32(7)
    return not np.array_equal(lax.div(x, y), x / y)


def _integer_pow(out: Array, x: Array, *, y: int) -> None:
    if y == 1:
        out[...] = x
    elif y == 2:
        np.square(x, out=out)
    else:
        raise MayDiffer


def _convert(out: Array, x: Array, *, new_dtype: Any, weak_type: bool) -> None:
    # Only XLA clamps a float that the integer cannot hold.
    if x.dtype.kind == "f" and out.dtype.kind in "iu":
        raise MayDiffer
    out[...] = x


def _broadcast_in_dim(
    out: Array, x: Array, *, shape: Sequence[int], broadcast_dimensions: Sequence[int]
) -> None:
    if list(broadcast_dimensions) != sorted(broadcast_dimensions):
        raise MayDiffer
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    out[...] = x.reshape([sizes.get(axis, 1) for axis in range(len(shape))])


def _reshape(out: Array, x: Array, *, new_sizes: Sequence[int]) -> None:
    out[...] = x.reshape(new_sizes)


def _squeeze(out: Array, x: Array, *, dimensions: Sequence[int]) -> None:
    out[...] = x.squeeze(tuple(dimensions))


def _transpose(out: Array, x: Array, *, permutation: Sequence[int]) -> None:
    out[...] = x.transpose(permutation)


def _slice(
    out: Array,
    x: Array,
    *,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None = None,
) -> None:
    out[...] = x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _concatenate(out: Array, *operands: Array, dimension: int) -> None:
    np.concatenate(operands, dimension, out=out)


def _select_n(out: Array, which: Array, *cases: Array) -> None:
    if which.dtype != bool or len(cases) != 2:
        raise MayDiffer
    out[...] = np.where(which, cases[1], cases[0])


# These copy bits, so a subnormal number stays as it is.
MOVES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": _concatenate,
    "reshape": _reshape,
    "select_n": _select_n,
    "slice": _slice,
    "squeeze": _squeeze,
    "transpose": _transpose,
}
ARITHMETIC: dict[str, Rule] = {
    "abs": _elementwise(np.absolute),
    "add": _elementwise(np.add),
    "add_any": _elementwise(np.add),
    "and": _elementwise(np.bitwise_and),
    "convert_element_type": _convert,
    "div": _div,
    "eq": _elementwise(np.equal),
    "ge": _elementwise(np.greater_equal),
    "gt": _elementwise(np.greater),
    "integer_pow": _integer_pow,
    "is_finite": _elementwise(np.isfinite),
    "le": _elementwise(np.less_equal),
    "lt": _elementwise(np.less),
    "mul": _elementwise(np.multiply),
    "ne": _elementwise(np.not_equal),
    "neg": _elementwise(np.negative),
    "not": _elementwise(np.invert),
    "or": _elementwise(np.bitwise_or),
    "sqrt": _elementwise(np.sqrt),
    "square": _elementwise(np.square),
    "sub": _elementwise(np.subtract),
}
