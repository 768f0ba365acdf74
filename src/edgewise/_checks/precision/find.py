"""The public function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from edgewise._checks.precision.comparison import Comparison
from edgewise._checks.precision.report import PrecisionReport
from edgewise._core.backend import backend_for
from edgewise._core.call import describe_call


def find_precision_loss(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] | None = None,
    grad: bool | Callable[[Any], Any] = False,
    by_line: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    framework: str | None = None,
) -> PrecisionReport:
    """Find the lines whose rounding spoils the results of ``fn(*args)``.

    `fn` runs as it is, and again with every operation in float64, on the same inputs and random
    draws. The results are what it returns and what it changes. Those changes are put back.

    If a result is further off than its dtype explains, the roundings of one line at a time go
    back into the run in float64. A line is a culprit if it alone spoils the result, in a way that
    can be named. Ordinary rounding is no finding, however much of it adds up.

    Args:
        fn: A function, a model or a whole training step. It may be compiled.
        *args: Its arguments, which may be nested. They are taken to be exact.
        argnums: With `grad`, differentiate only with respect to these positional arguments.
        grad: True to look at the gradient of the summed result too. If there are several
            results, a function that picks the loss from them.
        by_line: True to measure every line, for the report's `lines`. It takes a run for each.
        kwargs: Keyword arguments for `fn`.
        framework: ``"jax"`` or ``"torch"``, for when the arguments do not show it.

    >>> import torch
    >>> from edgewise import find_precision_loss
    >>> x = torch.tensor([1e-6, 3e-6])
    >>> culprit = find_precision_loss(lambda x: x.exp() - 1, x).culprits[0]
    >>> culprit.op, culprit.cause, culprit.magnified_by
    ('exp', 'cancellation', 'sub')
    >>> find_precision_loss(torch.expm1, x).ok
    True
    """
    if not isinstance(grad, bool) and not callable(grad):
        raise TypeError(f"grad must be True, False or a function that picks the loss, got {grad!r}")
    if argnums is not None and grad is False:
        raise ValueError("argnums chooses what to differentiate, so it needs grad=True")
    if not isinstance(by_line, bool):
        raise TypeError(f"by_line must be True or False, got {by_line!r}")
    call = describe_call(fn, args, kwargs, argnums)
    comparison = Comparison(backend_for(call, framework), call, grad)
    return comparison.report(comparison.plain_run(), by_line)
