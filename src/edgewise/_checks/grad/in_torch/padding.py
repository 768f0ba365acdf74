"""An embedding gives its padding row no gradient, by design, though the result depends on it.

So a gradient check holds the lookups of that row constant. The row itself still moves, since a
tied output layer has a true gradient for it.
"""

from typing import Any

from torch import Tensor

from edgewise._backends.torch.ops import Op
from edgewise._core.ops import Observer

NOTE = "An embedding gives no gradient to its `padding_idx`, so those lookups were held constant."


def row_read_by(op: Op) -> Tensor | None:
    if op.name != "embedding" or len(op.args) < 3:
        return None
    weight, indices, padding = op.args[:3]
    is_read = weight.requires_grad and padding >= 0 and bool((indices == padding).any())
    return weight[padding] if is_read else None


def held_at(rows: list[Tensor], observer: Observer, op: Op) -> Any:
    """An observer, once it has been given the rows of the run as it is, and the next observer."""
    result = observer(op)
    if (moved := row_read_by(op)) is not None:
        # A check moves a row only a little, so the nearest one is its own.
        alike = [row.to(result) for row in rows if row.shape == moved.shape]
        nearest = min(alike, key=lambda row: float((row - moved).abs().sum()), default=moved)
        result[op.args[1] == op.args[2]] = nearest.to(result)
    return result
