"""Tells the walk which objects are PyTorch's own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from edgewise._backends.torch import compat
from edgewise._checks.watch.state import StepState


class TorchState(StepState):
    @classmethod
    def is_leaf(cls, kind: type) -> bool:
        return issubclass(kind, Tensor | torch.Generator)

    @classmethod
    def is_read_whole(cls, kind: type) -> bool:
        return issubclass(kind, nn.Module | Optimizer)

    @classmethod
    def holds_weights(cls, container: Any, first: Any) -> bool:
        is_trained = isinstance(first, Tensor) and first.requires_grad and first.is_leaf
        # An optimizer's state has the weights as its keys.
        is_optimizers = isinstance(container, dict) and isinstance(next(iter(container)), Tensor)
        return is_trained or is_optimizers or isinstance(first, nn.Module | nn.Parameter)

    def bytes_of_array(self, item: Any) -> int:
        is_dense = isinstance(item, Tensor) and not nn.parameter.is_lazy(item)
        return item.nbytes if is_dense and compat.storage_id(item) and not item.is_nested else 0
