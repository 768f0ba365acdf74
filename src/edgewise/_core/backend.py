"""What a backend offers to the diagnostics.

A function is seen as a map between two flat float64 vectors on the host. A complex element
takes two places, the real part first, so no convention for complex derivatives shows here.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from edgewise._core.location import Location

Vector = NDArray[np.float64]
Places = NDArray[np.intp]
Mode = Literal["reverse", "forward"]


class Precision(NamedTuple):
    name: str
    eps: float
    smallest: float  # above zero


FLOAT64 = Precision("float64", 2.0**-52, 2.0**-1074)
FLOAT32 = Precision("float32", 2.0**-23, 2.0**-149)
FLOAT16 = Precision("float16", 2.0**-10, 2.0**-24)
BFLOAT16 = Precision("bfloat16", 2.0**-7, 2.0**-133)
PRECISIONS = {p.name: p for p in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)} | {
    "complex128": FLOAT64,
    "complex64": FLOAT32,
    "complex32": FLOAT16,
}


def narrowest(dtypes: Iterable[str]) -> Precision:
    found = [PRECISIONS[name] for name in dtypes if name in PRECISIONS]
    return max(found, key=lambda precision: precision.eps, default=FLOAT64)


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


@dataclass(frozen=True)
class Unchecked:
    """Says `what` could not be analysed, and the `reason`."""

    what: str
    reason: str

    def __str__(self) -> str:
        return f"{self.what}: {self.reason}"


def cannot_walk(error: Exception) -> str:
    if type(error).__name__ == "TraceContextError":
        return "fn changes a Flax NNX model that it has captured. Pass the model as an argument"
    first_line = str(error).strip().partition("\n")[0]
    return f"run op by op, fn raises {type(error).__name__}: {first_line}"


class Program(Protocol):
    """One way to run the function. Every run starts from the same state and random draws.

    Arguments are not written to. A result may share their memory, so it must not be either.
    """

    @property
    def precision(self) -> Precision:
        """Of its least precise arithmetic."""

    def value(self, x: Vector) -> Vector: ...

    def vjp(self, x: Vector, cotangent: Vector, strided: bool) -> Vector:
        """`strided` asks for a cotangent that is not row-major, where layouts exist."""

    def jvp(self, x: Vector, tangent: Vector) -> Vector: ...


class Subject(Protocol):
    """A call whose derivative is to be checked."""

    inputs: list[Leaf]
    outputs: list[Leaf]
    x: Vector
    # Of two runs, to see whether they agree.
    results: tuple[Vector, Vector]
    is_on_cpu: bool
    unchecked: list[Unchecked]
    notes: list[str]

    @property
    def native(self) -> Program:
        """The function as the user runs it."""

    def shadows(self) -> Iterator[Program]:
        """The same function in wider arithmetic, best first. Any of them may fail to run."""

    def derivative(self, seed: Vector) -> "Subject":
        """The derivative as a function of the inputs and then of `seed`, a cotangent or tangent."""

    @property
    def iterates(self) -> bool:
        """Whether it has a loop whose length depends on its inputs."""

    def differentiated_value(self) -> Vector:
        """What the function returns while it is differentiated."""

    def custom_rules(self) -> list[Location]:
        """Where the derivative rules that the user wrote for this call are."""

    def cuts(self) -> dict[Location, Callable[[], Program]]:
        """The user's ``detach`` or ``stop_gradient`` calls, each with the function without it."""
