"""What a backend offers: one function, compiled with any choice of its debug statements."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from edgewise._checks.perturbation.report import Statement
from edgewise._core.backend import Unchecked


class Output(NamedTuple):
    # On the host. A float of fewer than 32 bits is held in float32.
    values: NDArray[Any]
    dtype: str


# By the name that a report gives it.
Outputs = dict[str, Output]


class Compiled(Protocol):
    def run(self) -> Outputs: ...

    def code(self) -> str: ...


class Variants(Protocol):
    statements: list[Statement]
    unchecked: list[Unchecked]

    def compile(self, kept: Collection[int]) -> Compiled:
        """With only the statements at these positions."""

    def run_afresh(self) -> Outputs:
        """With no statement, from a new trace, in case the function's Python code varies."""

    def run_eagerly(self) -> Outputs: ...

    def experiments(self, printed: Outputs) -> Iterator[tuple[str, Outputs, Outputs]]:
        """Each names a cause, and has two results that are equal if it is the cause."""
