"""Which of a function's results is differentiated, for the argument `grad`."""

from collections.abc import Callable, Sequence
from typing import Any

from edgewise._core.call import Misuse

Grad = bool | Callable[[Any], Any]


def picked(grad: Grad, result: Any) -> Any:
    return grad(result) if callable(grad) else result


def summed(grad: Grad, arrays: Sequence[Any]) -> Any:
    """The loss, from the floating-point arrays in what was picked."""
    if len(arrays) != 1:
        source = "grad" if callable(grad) else "with grad=True, fn"
        raise Misuse(
            f"{source} must return one floating-point array, got {len(arrays)}; where fn has "
            "several results, pass a function that picks the loss, as in grad=lambda out: out[0]"
        )
    return arrays[0].real.sum()
