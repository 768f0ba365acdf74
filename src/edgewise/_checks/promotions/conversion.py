"""What a backend reports: one implicit conversion of one operand."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from edgewise._core.stack import Site

# "mixed": it met another dtype. "integer": the operation works in floating point only.
# "weak": it had no dtype of its own. "store": it was written into a narrower array.
# "layer": a Flax layer with no dtype took the widest of its input and its parameters.
# "numpy": a tensor met a NumPy array, and NumPy computed the result.
Reason = Literal["mixed", "integer", "weak", "store", "layer", "numpy"]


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
