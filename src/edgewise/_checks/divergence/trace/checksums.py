"""Stands for a large array by a few weighted sums, to which every element adds.

Stored traces hold these sums, so the way they are taken is a part of the file format.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgewise._checks.divergence.summary import Floats


def checksums(values: NDArray[Any], count: int) -> Floats:
    """Each is about as large as an element. With a prime `count`, no axis falls into one sum."""
    flat = values.ravel()
    rows, rest = divmod(flat.size, count)
    # NumPy promises the same raw bits in every release, which it does not of its distributions.
    shares = np.random.PCG64(0).random_raw(rows + 1) / 2.0**64
    weights = np.where(shares < 0.5, -1.5, -0.5) + 2 * shares
    with np.errstate(all="ignore"):
        sums: Floats = np.einsum("r,rc->c", weights[:rows], flat[: rows * count].reshape(-1, count))
        sums[:rest] += weights[rows] * flat[rows * count :].astype(np.float64)
    return sums / math.sqrt(rows + 1)
