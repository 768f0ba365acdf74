"""A function seen as a map between two flat float64 vectors on the host.

A complex element takes two places, the real part first, so no convention for complex derivatives
shows here.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
Places = NDArray[np.intp]


@dataclass(frozen=True)
class Leaf:
    """One array, and where it lies in the flat vector."""

    argnum: int | None
    path: str
    shape: tuple[int, ...]
    dtype: str
    start: int

    @property
    def is_complex(self) -> bool:
        return self.dtype.startswith("complex")

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (1 + self.is_complex)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    def view(self, vector: Vector) -> NDArray[np.inexact]:
        """This array's part of `vector`, in its shape, without a copy."""
        part = vector[self.span]
        return (part.view(np.complex128) if self.is_complex else part).reshape(self.shape)


def lay_out(arrays: Iterable[tuple[int | None, str, Sequence[int], str]]) -> list[Leaf]:
    leaves: list[Leaf] = []
    for argnum, path, shape, dtype in arrays:
        start = leaves[-1].span.stop if leaves else 0
        leaves.append(Leaf(argnum, path, tuple(shape), dtype, start))
    return leaves


def total_size(leaves: Sequence[Leaf]) -> int:
    return sum(leaf.size for leaf in leaves)
