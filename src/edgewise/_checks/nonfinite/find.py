"""Runs a call as it is, and only if a result is not finite, follows it op by op."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from edgewise._checks.nonfinite.cures import cure
from edgewise._checks.nonfinite.report import NonfiniteReport, Origin
from edgewise._checks.nonfinite.tracker import DELIBERATE, Result, Tracker
from edgewise._core.backend import Unchecked, cannot_walk
from edgewise._core.call import Call, describe_call
from edgewise._core.location import definition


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

    Args:
        fn: A function, a model or a whole training step. It may be compiled.
        *args: Its arguments, which may be nested.
        argnums: With `grad`, differentiate only with respect to these positional arguments.
        grad: True to look at the gradient of the summed result too. If there are several
            results, a function that picks the loss from them.
        kwargs: Keyword arguments for `fn`.
        framework: ``"jax"`` or ``"torch"``, for when the arguments do not show it.

    >>> import jax.numpy as jnp
    >>> def root(x):
    ...     return jnp.where(x > 0, jnp.sqrt(x), 0.0)
    >>> x = jnp.array([4.0, -1.0])
    >>> find_nonfinite(root, x).ok
    True
    >>> origin = find_nonfinite(root, x, grad=True).origin
    >>> origin.phase, origin.op, origin.operands
    ('backward', 'sqrt', (-1.0,))
    """
    if not isinstance(grad, bool) and not callable(grad):
        raise TypeError(f"grad must be True, False or a function that picks the loss, got {grad!r}")
    if argnums is not None and grad is False:
        raise ValueError("argnums chooses what to differentiate, so it needs grad=True")
    call = describe_call(fn, args, kwargs, argnums)
    backend = call.backend(framework)
    plain, notes, grad = backend.run_plainly(call, grad)
    if not plain:
        return NonfiniteReport(notes=tuple(notes))
    try:
        with np.errstate(all="ignore"):
            tracker, followed = backend.follow_nonfinite(call, grad)
    except Exception as error:
        # fn has just run, so the finding stands, even if its origin cannot be had.
        unchecked = Unchecked(plain[0].name, cannot_walk(error))
        return NonfiniteReport(unchecked=(unchecked,), notes=tuple(notes))
    return _report(call, tracker, plain, {result.name: result for result in followed}, notes)


def _report(
    call: Call, tracker: Tracker, plain: list[Result], followed: dict[str, Result], notes: list[str]
) -> NonfiniteReport:
    masks, unexplained, unchecked = [], [], []
    for result in plain:
        twin = followed.get(result.name)
        if twin is None or twin.values.shape != result.values.shape:
            unexplained.append(result)
            continue
        # Op by op, other elements may be bad than those that the user sees.
        in_both = ~np.isfinite(result.values) & ~np.isfinite(twin.values)
        labels = np.broadcast_to(twin.labels, in_both.shape)[in_both]
        if len(real := labels[(labels > 1) & (labels < DELIBERATE)]):
            # A fault of the forward pass goes first, since it spoils the gradient too.
            label = int(min(np.unique(real), key=lambda label: (label % 2, label)))
            return NonfiniteReport(_origin(tracker, label, result), notes=tuple(notes))
        if (labels <= 1).any():
            reason = "it was written where no operation could be seen, as by NumPy or a kernel"
            unchecked.append(Unchecked(result.name, reason))
        elif (result.values != twin.values)[~np.isfinite(result.values)].any():
            unexplained.append(result)
        else:
            masks.append(result.name)
    if unexplained:
        return NonfiniteReport(_compiled_origin(call, unexplained[0]), True, notes=tuple(notes))
    if masks:
        notes = [*notes, f"The infinities in {', '.join(masks)} were put there on purpose."]
    return NonfiniteReport(unchecked=tuple(unchecked), notes=tuple(notes))


def _origin(tracker: Tracker, label: int, result: Result) -> Origin:
    birth = tracker.births[label // 2]
    facts = {
        "value": birth.value,
        "dtype": birth.dtype,
        "index": birth.index,
        "reaches": result.name,
    }
    if birth.site is None:
        argnum, path = birth.place or (None, "")
        return Origin(phase="input", argnum=argnum, path=path, advice=cure(birth, "input"), **facts)  # type: ignore[arg-type]
    is_backward = (label % 2 or result.is_gradient) and label // 2 not in tracker.in_a_loss
    line, *callers = birth.site.lines
    return Origin(
        phase="backward" if is_backward else "forward",
        filename=line.filename,
        lineno=line.lineno,
        op=birth.site.op,
        operands=birth.operands,
        is_elementwise=birth.is_pointwise,
        steps=birth.site.steps,
        module=birth.site.module,
        callers=tuple(callers),
        advice=cure(birth, "backward" if is_backward else "forward"),
        **facts,  # type: ignore[arg-type]
    )


def _compiled_origin(call: Call, result: Result) -> Origin:
    function = inspect.unwrap(call.fn)
    code = getattr(getattr(function, "forward", function), "__code__", None)
    line = definition(code.co_filename, code.co_firstlineno) if code else definition("<fn>", 0)
    index = tuple(map(int, np.argwhere(~np.isfinite(result.values))[0]))
    return Origin(
        phase="backward" if result.is_gradient else "forward",
        filename=line.filename,
        lineno=line.lineno,
        op="the compiled program",
        value=result.values[index].item(),
        dtype=result.dtype,
        index=index,
        reaches=result.name,
        advice=(
            "Op by op it is finite, so no one line is at fault. The compiler rounds differently, "
            "which can push a value over the edge of a domain, as when a difference that should "
            "be zero goes under a root. Clamp such operands."
        ),
    )
