"""Replays recorded PyTorch ops."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from edgewise._backends.torch import arrays, compat
from edgewise._backends.torch.generators import RandomState, random_state, set_random_state
from edgewise._backends.torch.ops import Op
from edgewise._checks.training.in_torch.values import SHARDED
from edgewise._checks.training.replay import CannotLook


class TorchTools:
    """An `edgewise._checks.training.replay.Tools`."""

    host = staticmethod(arrays.host)
    is_finite = staticmethod(arrays.is_finite)
    # The generators as they were when the replay began.
    state: RandomState | None = None

    @contextmanager
    def replaying(self) -> Iterator[None]:
        TorchTools.state = state = random_state()
        try:
            # The recorded ops are those that autocast had already chosen.
            with compat.without_autocast(), compat.without_dispatch_modes(), torch.enable_grad():
                yield
        finally:
            set_random_state(state)

    def start(self, array: Tensor, is_written: bool) -> Tensor:
        # FSDP frees the memory of a weight after the backward pass.
        if compat.stored_values(array) is None:
            raise CannotLook(SHARDED)
        return array.detach().clone() if is_written else array.detach()

    def comparable(self, array: Tensor) -> Tensor:
        return array

    def like(self, values: NDArray[Any], array: Tensor) -> Tensor:
        return torch.tensor(values, dtype=array.dtype, device=array.device)

    def where(self, mask: Tensor, chosen: Tensor, other: Any) -> Tensor:
        return torch.where(mask, chosen, other)


class Rerun:
    """An op without its tensors, so that the graph keeps no activation alive."""

    __slots__ = ("_is_random", "_op", "_operands", "_places")

    def __init__(self, op: Op, is_random: bool) -> None:
        self._places = [i for i, x in enumerate(op.operands) if isinstance(x, Tensor)]
        self._operands = list(op.operands)
        for place in self._places:
            self._operands[place] = None
        if "generator" in op.schema.parameters:
            # The user's own generator must not advance, so the default one stands in for it.
            self._operands = [None if isinstance(x, torch.Generator) else x for x in self._operands]
        self._op, self._is_random = op.on(iter(self._operands)), is_random

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        operands = list(self._operands)
        for place, tensor in zip(self._places, tensors, strict=True):
            operands[place] = tensor
        if self._is_random and TorchTools.state:
            set_random_state(TorchTools.state)
        op = self._op.on(iter(operands))
        return op.outputs(op.run())
