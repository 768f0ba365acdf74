"""What check_grad needs of a framework. `in_jax` and `in_torch` provide it."""

from collections.abc import Callable, Iterator
from typing import Literal, Protocol

from edgewise._checks.grad.rule_calls import RuleCall
from edgewise._checks.grad.vectors import Flat, Leaf, Space, Values, Vector
from edgewise._core.dtypes import Precision
from edgewise._core.location import Location
from edgewise._core.report import Unchecked
from edgewise._core.undo.journal import Journal

Mode = Literal["reverse", "forward"]


class Program(Protocol):
    """One way to run the function. Every run starts from the same state and random numbers."""

    @property
    def precision(self) -> Precision:
        """The precision of its least precise arithmetic."""

    def value(self, x: Values) -> Vector: ...

    def vjp(self, x: Values, cotangent: Vector, strided: bool) -> list[Flat]:
        """In the program's dtypes. `strided` asks for a cotangent that is not row-major."""

    def jvp(self, x: Values, tangent: Values) -> Vector: ...

    def narrowest_in_rule(self) -> Precision:
        """Of a shadow: the least precise arithmetic that the function's own derivative has."""

    def rounding(self) -> "Program":
        """A shadow that rounds each result as the function itself does, but never overflows."""


class Subject(Protocol):
    """A call whose derivative is to be checked."""

    inputs: list[Leaf]
    outputs: list[Leaf]
    # Of two runs, to see whether they agree.
    results: tuple[Vector, Vector]
    # Whether its device has that dtype.
    has_float64: bool
    unchecked: list[Unchecked]
    notes: list[str]

    @property
    def journal(self) -> Journal: ...

    @property
    def space(self) -> Space: ...

    @property
    def native(self) -> Program:
        """The function as the user runs it."""

    def shadows(self) -> Iterator[Program]:
        """The same function in higher precision, best first. Any of them may fail to run."""

    def with_masks_at(self, value: float) -> Program:
        """A float64 shadow that adds `value` in place of each finite mask. It may fail to run."""

    def reads_masked_row(self, cotangent: Vector) -> bool:
        """Whether the gradient passes a fully masked row that a fused attention left nonzero."""

    def derivative(self, seed: Vector) -> "Subject":
        """The derivative as a function of the inputs and then of `seed`, a cotangent or tangent."""

    @property
    def may_use_tf32(self) -> bool:
        """By what is known so far of the function and its derivative, as they run."""

    def without_tf32(self) -> "Subject | None":
        """The same call with every product in full float32. None if some cannot be reached."""

    @property
    def iterates(self) -> bool:
        """Whether it has a loop that stops when a test of its values passes."""

    def differentiated_value(self) -> Vector:
        """What the function returns while it is differentiated."""

    def custom_rules(self) -> list[Location]:
        """Where the derivative rules that the user wrote for this call are."""

    def rule_calls(self, order: int, in_own_dtype: bool) -> list[RuleCall]:
        """The rule calls in a derivative of that order. Unless there can be none, it takes a run.

        Unless `in_own_dtype`, a rule that would keep the rounding of 16 bits is called in float32.
        """

    def cuts(self) -> dict[Location, Callable[[], Program]]:
        """The user's ``detach`` or ``stop_gradient`` calls, each with the function without it."""
