"""What the observers of both frameworks report, and how they are run."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from edgewise._core.location import Site
from edgewise._core.report import Unchecked, could_not_follow
from edgewise._core.undo.journal import Journal

# "mixed": it met another dtype. "integer": the operation works in floating point only.
# "weak": it had no dtype of its own. "store": it was written into a narrower array.
# "layer": a Flax layer with no dtype took the widest of its input and its parameters.
# "numpy": a tensor met a NumPy array, and NumPy computed the result.
# "number": a tensor with no dimensions took a dtype that cannot hold its value.
Reason = Literal["mixed", "integer", "weak", "store", "layer", "numpy", "number"]


class Operand(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    # Among the operands of its operation, where that is known.
    position: int | None = None


@dataclass(frozen=True)
class Conversion:
    site: Site
    reason: Reason
    converted: Operand
    after: str
    cause: Operand | None = None
    # For a "number", its value before and after.
    values: tuple[complex, complex] | None = None


def observe(journal: Journal, observer: Any) -> list[Unchecked]:
    """Runs fn for an observer. An error comes through only if fn raises without one too."""
    try:
        with journal.undoing():
            journal.execute(journal.invoke, observer)
    except Exception as error:
        reason = could_not_follow(error)
        # Another run would leave this rank out of step.
        if journal.communicates:
            raise
    else:
        return []
    with journal.undoing():
        journal.execute(journal.invoke)
    return [Unchecked("fn", reason)]
