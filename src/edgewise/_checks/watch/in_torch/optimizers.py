"""What optimizers hold."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def weights_of(optimizers: Iterable[Any]) -> list[Tensor]:
    return [x for each in optimizers for group in each.param_groups for x in group["params"]]


def gradients_of(weights: Iterable[Tensor]) -> list[Tensor]:
    # An optimizer and a wrapper around it have the same weights.
    return list({id(x): x for weight in weights if (x := weight.grad) is not None}.values())


def states_of(optimizers: Iterable[Any]) -> list[dict[str, Any]]:
    return [state for each in optimizers for state in each.state.values() if type(state) is dict]
