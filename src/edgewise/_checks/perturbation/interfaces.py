"""What find_perturbation needs of a framework. `in_jax` and `in_torch` provide it."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from edgewise._core.location import Site
from edgewise._core.outputs import Outputs
from edgewise._core.report import Unchecked


class Compiled(Protocol):
    def run(self) -> Outputs:
        """With every array on the host."""

    def code(self) -> str: ...


class Variants(Protocol):
    """One function, compiled with any choice of its debug statements."""

    statements: list[Site]
    unchecked: list[Unchecked]

    def compile(self, kept: Collection[int]) -> Compiled:
        """With only the statements at these positions."""

    def run_afresh(self) -> Outputs:
        """With no statement, from a new trace, in case the function's Python code varies."""

    def run_eagerly(self) -> Outputs: ...

    def deterministic(self) -> AbstractContextManager[object]:
        """Within the block, what is compiled and run uses no atomics."""

    def experiments(self, printed: Outputs) -> Iterator[tuple[str, Outputs, Outputs]]:
        """Each names a cause, and has two results that are equal if it is the cause."""
