"""What optimizers hold."""

from collections.abc import Container, Iterable
from typing import Any

from torch import Tensor


def weights_of(optimizers: Iterable[Any]) -> list[Tensor]:
    return [x for each in optimizers for group in each.param_groups for x in group["params"]]


def gradients_of(weights: Iterable[Tensor]) -> list[Tensor]:
    # An optimizer and a wrapper around it have the same weights.
    return list({id(x): x for weight in weights if (x := weight.grad) is not None}.values())


def state_tensors_of(optimizers: Iterable[Any], but: Container[str] = ()) -> list[Tensor]:
    states = (state for each in optimizers for state in each.state.values() if type(state) is dict)
    held = (x for state in states for name, x in state.items() if name not in but)
    return [x for x in held if isinstance(x, Tensor)]


def denominators_of(optimizers: Iterable[Any]) -> list[Tensor]:
    """The state that can be infinite while the weights stay finite, as Adam's second moment can."""
    # The update is a multiple of a first moment, so the weights show whether that is finite.
    state = state_tensors_of(optimizers, but=("step", "exp_avg", "momentum_buffer"))
    return [x for x in state if x.ndim and x.is_floating_point()]
