"""Runs a call as it is, and only if a result is not finite or it raises, follows it op by op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from edgewise._checks.nonfinite.report import NonfiniteReport
from edgewise._checks.nonfinite.search import Search
from edgewise._core.backend import backend_for
from edgewise._core.call import Misuse, describe_call
from edgewise._core.loss import loss_for


def find_nonfinite(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] | None = None,
    grad: bool | Callable[[Any], Any] = False,
    kwargs: Mapping[str, Any] | None = None,
    framework: str | None = None,
) -> NonfiniteReport:
    """Find where the NaN or infinity in the results of ``fn(*args)`` was born.

    The results are what `fn` returns and what it changes, such as weights and optimizer state.
    Those changes are put back. If all of them are finite, `fn` runs only once.

    If `fn` raises, as a sampler or a solver may when it is given a NaN, its exception comes
    through. The report is then added to it, as ``.report`` and as a note under the traceback.

    Args:
        fn: A function, a model or a whole training step. It may be compiled.
        *args: Its arguments, which may be nested.
        argnums: With `grad`, differentiate only with respect to these positional arguments.
        grad: True to look at the gradient of the summed result too. If there are several
            results, a function that picks the loss from them.
        kwargs: Keyword arguments for `fn`.
        framework: ``"jax"`` or ``"torch"``, for when the arguments do not show it.

    >>> import jax.numpy as jnp
    >>> from edgewise import find_nonfinite
    >>> def root(x):
    ...     return jnp.where(x > 0, jnp.sqrt(x), 0.0)
    >>> x = jnp.array([4.0, -1.0])
    >>> find_nonfinite(root, x).ok
    True
    >>> origin = find_nonfinite(root, x, grad=True).origin
    >>> origin.phase, origin.op, origin.operands
    ('backward', 'sqrt', (-1.0,))
    """
    loss = loss_for(grad, argnums, is_random=False)
    call = describe_call(fn, args, kwargs, argnums)
    search = Search(backend_for(call, framework), call, loss)
    try:
        plain, unchecked = search.run()
    except Exception as error:
        is_misuse = isinstance(error, Misuse)
        if not is_misuse and not search.journal.came_from_run(error):
            raise
        # A while loop or a constant has no gradient, but its value may be what is wrong.
        if (report := search.without_gradient()) is not None:
            notes = (f"No gradient was taken: {error}.",) if is_misuse else ()
            return replace(report, notes=(*report.notes, *notes))
        if is_misuse:
            raise
        report = search.finished(search.explain_error(error), [])
        # The exception's class may allow no new attribute.
        vars(error)["report"] = report
        error.add_note(f"\n{report}")
        raise
    # A rank whose own results are finite must still make the next run with the others.
    if search.journal.on_any_rank(bool(plain)):
        return search.finished(search.explain(plain), unchecked)
    if search.journal.on_any_rank(search.journal.has_skipped_step):
        return search.finished(search.explain_skipped_step(), unchecked)
    return search.finished(NonfiniteReport(), unchecked)
