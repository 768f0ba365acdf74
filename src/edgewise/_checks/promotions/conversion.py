"""What the observers of both frameworks report, and how they are run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from edgewise._checks.promotions.flow import Node
from edgewise._core.location import Site
from edgewise._core.outputs import collect
from edgewise._core.report import Unchecked, could_not_follow
from edgewise._core.undo.journal import Journal

# "mixed": it met another dtype. "integer": the operation works in floating point only.
# "weak": it had no dtype of its own. "store": it was written into a narrower array.
# "layer": a Flax layer with no dtype took the widest of its input and its parameters.
# "numpy": a tensor met a NumPy array, and NumPy computed the result.
# "number": a tensor with no dimensions took a dtype that cannot hold its value.
Reason = Literal["mixed", "integer", "weak", "store", "layer", "numpy", "number"]
# Why a conversion is plainly meant. `intent.py` has the rules.
Intent = Literal["count", "cast back", "running total"]


class Operand(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    node: Node
    # Among the operands of its operation, where that is known.
    position: int | None = None


@dataclass(frozen=True)
class Conversion:
    site: Site
    reason: Reason
    converted: Operand
    after: str
    result: Node
    cause: Operand | None = None
    # For a "number", or an integer that `after` cannot hold: its value before and after.
    values: tuple[complex, complex] | None = None
    is_in_place: bool = False
    intent: Intent | None = None


def observe(journal: Journal, observer: Any, keep: Callable[[Any], None]) -> list[Unchecked]:
    """Runs fn for an observer, and hands `keep` each value that fn returned or changed.

    An error comes through only if fn raises without an observer too.
    """
    try:
        with journal.undoing():
            returned = journal.execute(journal.invoke, observer)
            outputs = collect(journal, returned)
            for output in outputs.named.values():
                keep(output.item)
    except Exception as error:
        reason = could_not_follow(error)
        # Another run would leave this rank out of step.
        if journal.communicates:
            raise
    else:
        return outputs.unchecked
    with journal.undoing():
        journal.execute(journal.invoke)
    return [Unchecked("fn", reason)]
