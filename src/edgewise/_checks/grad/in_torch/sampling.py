"""Remembers the dtype in which each random op ran, since its numbers depend on that dtype.

Under autocast, one op may run on one shape in two dtypes, as BERT's dropout does. Such calls are
told apart by the RNG state that they start from, which gradient checkpointing repeats too.
"""

from typing import Any

import torch
from torch import Tensor

from edgewise._backends.torch.arrays import tensors_in
from edgewise._backends.torch.generators import state_bytes
from edgewise._backends.torch.ops import Op


class RandomDtypes:
    def __init__(self) -> None:
        # By op and shape, and then by RNG state.
        self._seen: dict[tuple[Any, torch.Size], dict[int, torch.dtype]] = {}

    def __bool__(self) -> bool:
        return bool(self._seen)

    def add(self, op: Op, state: int, result: Tensor) -> None:
        self._seen.setdefault((op.func, result.shape), {}).setdefault(state, result.dtype)

    def of(self, op: Op, like: Tensor) -> torch.dtype | None:
        """For an op that is about to run. From an unknown state, it is that of the first call."""
        by_state = self._seen.get((op.func, like.shape))
        return by_state.get(state_before(op), next(iter(by_state.values()))) if by_state else None


def state_before(op: Op) -> int:
    """A hash of the state of the generator that `op` is about to use, or 0 if that is not known."""
    like = next(tensors_in(op.args), None)
    if like is None or not (like.is_cpu or like.is_cuda):
        return 0
    given = next((x for x in op.operands if isinstance(x, torch.Generator)), None)
    return hash(state_bytes(like.device, given))
