"""The public function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from edgewise._checks.precision.audit import Audit
from edgewise._checks.precision.report import PrecisionReport
from edgewise._core.backend import backend_for
from edgewise._core.call import describe_call
from edgewise._core.loss import loss_for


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
    can be named. A result that loses most of its digits, or whose decisions change, is never ok,
    even if no single line is to blame.

    Args:
        fn: A function, a model or a whole training step. It may be compiled.
        *args: Its arguments, which may be nested. They are taken to be exact.
        argnums: With `grad`, differentiate only with respect to these positional arguments.
        grad: True to look at gradients too. They are those of the result, or of a randomly
            weighted sum if it is an array. If there are several results, pass a function that
            picks the loss from them.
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
    loss = loss_for(grad, argnums, is_random=True)
    if not isinstance(by_line, bool):
        raise TypeError(f"by_line must be True or False, got {by_line!r}")
    call = describe_call(fn, args, kwargs, argnums)
    audit = Audit(backend_for(call, framework), call, loss)
    return audit.report(audit.plain_run(), by_line)
