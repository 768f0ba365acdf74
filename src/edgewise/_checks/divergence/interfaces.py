"""What find_divergence needs of a framework. `in_jax` and `in_torch` provide it."""

from collections.abc import Callable
from typing import Any, Protocol

from numpy.typing import NDArray

from edgewise._core.location import Site
from edgewise._core.outputs import Outputs


class Flow(Protocol):
    """For an observer of a run in float64 that follows values from op to op, and changes some."""

    def positions_read(self, op: Any) -> range:
        """Of the operands whose values go into the results."""

    def whole(self, journal: Any, item: Any) -> Any:
        """The array of the call's that `item` is a view of, or else `item`."""

    def rounded(self, item: Any, dtype: str) -> Any:
        """With no more digits than that dtype holds, but in its own dtype."""

    def edited(self, item: Any, edit: Callable[[NDArray[Any]], NDArray[Any]]) -> Any:
        """An array like `item`, with what `edit` makes of its values."""

    def give(self, op: Any, operands: dict[int, Any]) -> None:
        """Replaces the operands at these positions, before the op runs."""

    def with_outputs(self, op: Any, result: Any, outputs: dict[int, Any]) -> Any:
        """The result, with other values for the outputs at these positions."""


class Spans(Protocol):
    """A call that has compiled code, with a choice of how much of that is compiled."""

    # Each operation in compiled code that a run has met so far, in order.
    sites: list[Site]

    def run(self, span: range) -> Outputs:
        """With only the operations at these positions compiled, within `journal.undoing`."""
