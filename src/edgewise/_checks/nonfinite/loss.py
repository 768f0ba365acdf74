"""Which of a function's results is differentiated."""

from collections.abc import Callable, Sequence
from typing import Any

Grad = bool | Callable[[Any], Any]


def pick_loss(grad: Grad, result: Any, arrays_in: Callable[[Any], Sequence[Any]]) -> Any:
    arrays = arrays_in(grad(result) if callable(grad) else result)
    if len(arrays) != 1:
        source = "grad" if callable(grad) else "with grad=True, fn"
        raise ValueError(
            f"{source} must return one floating-point array, got {len(arrays)}; where fn has "
            "several results, pass a function that picks the loss, as in grad=lambda out: out[0]"
        )
    return arrays[0].real.sum()
