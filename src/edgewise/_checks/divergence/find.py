"""Runs both programs as they are and in float64, and hands them over to be compared."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from edgewise._checks.divergence.live import LiveSide, live
from edgewise._checks.divergence.ports import require_pairable, start_candidate
from edgewise._checks.divergence.recorder import Recorder
from edgewise._checks.divergence.report import DivergenceReport
from edgewise._checks.divergence.samples import choices_in, keep_choices
from edgewise._checks.divergence.sides import Side, Sides
from edgewise._checks.divergence.trace.inputs import keyword_inputs, positional_inputs
from edgewise._checks.divergence.trace.saved import SavedSide
from edgewise._checks.divergence.trace.versions import described, setting_of
from edgewise._checks.divergence.verdicts import Judge
from edgewise._core.backend import Backend, NoArrays, backend_for, backend_named
from edgewise._core.call import Call, Misuse, describe_call
from edgewise._core.gpu import NoFloat64
from edgewise._core.loss import Grad, loss_for
from edgewise._core.memory import require_room_for_results
from edgewise._core.report import Unchecked, could_not_follow


def find_divergence(
    reference: Callable[..., Any] | str | os.PathLike[str],
    candidate: Callable[..., Any],
    *args: Any,
    candidate_args: Sequence[Any] | None = None,
    grad: bool | Callable[[Any], Any] = False,
    kwargs: Mapping[str, Any] | None = None,
    candidate_kwargs: Mapping[str, Any] | None = None,
    framework: str | tuple[str | None, str | None] | None = None,
) -> DivergenceReport:
    """Check whether two programs compute the same thing, and find the line where they diverge.

    Both programs also run op by op in float64, so that rounding error cannot hide a bug, and you do
    not have to choose a tolerance. They may differ in parameter names, layouts, fusions, loops,
    dtypes and framework. Every value that they return or modify is either compared or listed in
    ``unchecked``. Any state that they change is restored.

    The reference may be a trace that was saved on another machine. One program may score the tokens
    that the other samples, as in PPO. If the two differ in many layers, as a quantized model and
    its original do, the report ranks the layers by how much of the difference each causes.

    Args:
        reference: The function, model or training step that you trust, which may be compiled. You
            can also pass the path of a file that `save_trace` wrote.
        candidate: The function, model or training step that should match the reference.
        *args: The arguments of both programs. They may be nested containers. If the reference is a
            trace, it must have been saved with the same arguments.
        candidate_args: The candidate's positional arguments, if they differ from the reference's.
        grad: Pass True to compare the gradients of the result too. A result that is not a scalar is
            first reduced to a randomly weighted sum. If there are several results, pass a function
            that takes them and returns the loss. If a trace contains gradients, they are always
            compared.
        kwargs: Keyword arguments for both programs.
        candidate_kwargs: The candidate's keyword arguments, if they differ from the reference's.
        framework: ``"jax"`` or ``"torch"``. Needed only if it cannot be inferred from the
            arguments. For a port, pass a pair, with the reference's framework first.

    In PyTorch, ``var`` divides by ``n - 1`` by default, while layer normalization divides by ``n``:

    >>> import torch
    >>> from edgewise import find_divergence
    >>> def plain(x):
    ...     return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()
    >>> def fused(x):
    ...     return torch.layer_norm(x, x.shape)
    >>> def buggy(x):
    ...     return (x - x.mean()) / (x.var() + 1e-5).sqrt()
    >>> x = torch.linspace(0.1, 2, 50).exp()
    >>> find_divergence(plain, fused, x).verdict
    'same'
    >>> report = find_divergence(plain, buggy, x)
    >>> report.verdict, report.suspects[0].op
    ('different', 'var')

    In JAX, this RMSNorm adds its epsilon outside the square root:

    >>> import jax
    >>> import jax.numpy as jnp
    >>> from edgewise import find_divergence
    >>> def plain(x):
    ...     return x / jnp.sqrt(jnp.mean(x * x) + 1e-3)
    >>> def buggy(x):
    ...     return x / (jnp.sqrt(jnp.mean(x * x)) + 1e-3)
    >>> x = jnp.linspace(0.1, 0.5, 50)
    >>> find_divergence(plain, jax.jit(plain), x).verdict
    'same'
    >>> report = find_divergence(plain, buggy, x)
    >>> report.verdict, {s.op for s in report.suspects if s.side == "candidate"}
    ('different', {'sqrt'})
    """
    if not isinstance(reference, str | os.PathLike) and not callable(reference):
        raise TypeError(
            f"reference must be callable, or the path of a trace, got {type(reference).__name__}. "
            "To compare with a saved output, pass `lambda *args: saved`"
        )
    if not callable(candidate):
        raise TypeError(f"candidate must be callable, got {type(candidate).__name__}")
    if not isinstance(candidate_args, tuple | list | None):
        kind = type(candidate_args).__name__
        raise TypeError(f"candidate_args must be a tuple of arguments or None, got {kind}")
    if not isinstance(candidate_kwargs, Mapping | None):
        kind = type(candidate_kwargs).__name__
        raise TypeError(f"candidate_kwargs must be a mapping or None, got {kind}")
    frameworks = framework if isinstance(framework, tuple) else (framework, framework)
    if len(frameworks) != 2:
        raise ValueError(f"framework must be one name or a pair of them, got {framework!r}")
    own_args = args if candidate_args is None else tuple(candidate_args)
    own_kwargs = kwargs if candidate_kwargs is None else candidate_kwargs
    call = describe_call(candidate, own_args, own_kwargs, None)

    first: Side
    if isinstance(reference, str | os.PathLike):
        first = trace = SavedSide(Path(reference))
        loss = trace.loss_like_its_own(grad)
        if candidate_args is None:
            trace.require_inputs("args", positional_inputs(args))
        if candidate_kwargs is None:
            trace.require_inputs("kwargs", keyword_inputs(kwargs))
        backend = _backend_for(call, frameworks[1], lambda: backend_named(trace.framework))
    else:
        loss, trusted = loss_for(grad, is_random=True), describe_call(reference, args, kwargs, None)
        own = _backend_for(trusted, frameworks[0], lambda: backend_for(call, frameworks[1]))
        backend = _backend_for(call, frameworks[1], lambda: own)
        first = LiveSide("reference", own, trusted, loss)
        first.native = first.run()
    # Both sides' results are kept on the host, from two runs in float64 each.
    require_room_for_results(sum(value.item.size for value in first.native.values()), None, 4)
    start = partial(_started_candidate, call, loss, first)
    if candidate_args is None and candidate_kwargs is None and frameworks[1] is None:
        return _compared(Sides(first, start_candidate(start, backend, call, reference)))
    return _compared(Sides(first, start(backend)))


def _backend_for(call: Call, framework: str | None, of_other: Callable[[], Backend]) -> Backend:
    """A side that only returns what NumPy holds shows no framework."""
    try:
        return backend_for(call, framework)
    except NoArrays:
        return of_other()


def _started_candidate(call: Call, loss: Grad, reference: Side, backend: Backend) -> LiveSide:
    side = LiveSide("candidate", backend, call, loss)
    if isinstance(reference, LiveSide):
        side.journal.share_iterators_with(reference.journal)
        side.journal.progress = reference.journal.progress
    side.native = side.run()
    return side


def _compared(sides: Sides) -> DivergenceReport:
    """Compares two sides, each of which has had its unchanged run."""
    require_pairable(sides)
    try:
        _record(sides)
        report = Judge(sides).report()
        if isinstance(sides.reference, SavedSide):
            report = _with_settings(report, sides.reference, live(sides)[0])
    except (Misuse, MemoryError):
        raise
    except NoFloat64 as error:
        report = DivergenceReport("undecided", unchecked=error.unchecked)
    except Exception as error:
        # Both have just run, so the error is not theirs.
        unchecked = Unchecked("the comparison", could_not_follow(error))
        report = DivergenceReport("undecided", unchecked=(unchecked,))
    closed = [
        Unchecked(f"{item.what}, in the {side.name}", item.reason)
        for side in sides
        for item in side.unchecked
    ]
    notes = dict.fromkeys([*report.notes, *sides.reference.notes, *sides.candidate.notes])
    verdict = (
        "undecided" if report.verdict == "same" and (closed or report.unchecked) else report.verdict
    )
    return replace(
        report, verdict=verdict, unchecked=(*report.unchecked, *closed), notes=tuple(notes)
    )


def _record(sides: Sides) -> None:
    for each in live(sides):
        each.require_float64()
    for each in live(sides):
        each.record = each.in_float64(each.recorder(Recorder))
    for side, other in (sides, sides[::-1]):
        # Two live programs that both sample should each do so by their exact probabilities.
        is_alone = not isinstance(other, LiveSide) or not choices_in(other.record)
        if isinstance(side, LiveSide) and sides.on_any_rank(is_alone):
            keep_choices(side)


def _with_settings(
    report: DivergenceReport, trace: SavedSide, candidate: LiveSide
) -> DivergenceReport:
    then, now = trace.setting, setting_of(candidate)
    note = f"{trace.path.name} was saved {described(then)}. The candidate ran {described(now)}."
    found = report.patterns
    if then["precision"] != now["precision"]:
        dtypes = f"computes in {now['precision']}, but the trace was saved in {then['precision']}"
        found = (f"The candidate {dtypes}.", *found)
    return replace(report, patterns=found, notes=(*report.notes, f"The trace {note}"))
