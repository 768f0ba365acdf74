"""Runs both programs as they are and in float64, and hands them over to be compared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from edgewise._checks.divergence.record import Recorder
from edgewise._checks.divergence.report import DivergenceReport
from edgewise._checks.divergence.results import pair_results
from edgewise._checks.divergence.sides import Side, Sides
from edgewise._checks.divergence.verdicts import Judge
from edgewise._core.backend import backend_for
from edgewise._core.call import Misuse, describe_call
from edgewise._core.gpu import NoFloat64
from edgewise._core.loss import loss_for
from edgewise._core.memory import require_float64, require_room_for_results
from edgewise._core.report import Unchecked, could_not_follow
from edgewise._core.sizing import footprint_of


def find_divergence(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    *args: Any,
    candidate_args: Sequence[Any] | None = None,
    grad: bool | Callable[[Any], Any] = False,
    kwargs: Mapping[str, Any] | None = None,
    candidate_kwargs: Mapping[str, Any] | None = None,
    framework: str | tuple[str | None, str | None] | None = None,
) -> DivergenceReport:
    """Find whether two programs that should agree do, and if not, the line where they part.

    Both run op by op in float64, where rounding hides nothing. The two may have other names,
    layouts, fusions, loops, dtypes and frameworks, and there is no tolerance to choose. Every value
    that they return or change is compared, or is listed in ``unchecked``. Changes are restored.

    Args:
        reference: The function, model or training step that you trust. It may be compiled.
        candidate: The one that should agree with it.
        *args: The arguments of both, which may be nested.
        candidate_args: The candidate's positional arguments, if it takes others.
        grad: True to compare gradients too. They are those of the result, or of a randomly
            weighted sum if it is an array. If there are several results, pass a function that
            picks the loss from them.
        kwargs: Keyword arguments for both.
        candidate_kwargs: The candidate's keyword arguments, if it takes others.
        framework: ``"jax"`` or ``"torch"``, for when the arguments do not show it. For a port, a
            pair of them: the reference's and the candidate's.

    >>> import torch
    >>> from edgewise import find_divergence
    >>> def plain(x):
    ...     return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()
    >>> def fused(x):
    ...     return torch.layer_norm(x, x.shape)
    >>> def slipped(x):
    ...     return (x - x.mean()) / (x.var() + 1e-5).sqrt()
    >>> x = torch.linspace(0.1, 2, 50).exp()
    >>> find_divergence(plain, fused, x).verdict
    'same'
    >>> report = find_divergence(plain, slipped, x)
    >>> report.verdict, report.suspects[0].op
    ('different', 'var')
    """
    for name, function in (("reference", reference), ("candidate", candidate)):
        if not callable(function):
            raise TypeError(f"{name} must be callable, got {type(function).__name__}")
    loss = loss_for(grad, is_random=True)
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
    calls = [describe_call(reference, args, kwargs, None)]
    calls.append(describe_call(candidate, own_args, own_kwargs, None))
    backends = list(map(backend_for, calls, frameworks))

    first = Side("reference", backends[0], calls[0], loss)
    first.native = first.run()
    # Both sides' results are kept on the host, from two runs in float64 each.
    require_room_for_results(sum(value.item.size for value in first.native.values()), None, 4)
    second = Side("candidate", backends[1], calls[1], loss)
    second.journal.share_iterators_with(first.journal)
    second.journal.progress = first.journal.progress
    second.native = second.run()
    sides = Sides(first, second)
    pair_results(sides.natives)
    try:
        for side in sides:
            require_float64(
                side.backend.name, footprint_of(side.backend, side.journal, loss), False
            )
        for side in sides:
            side.record = side.in_float64(side.recorder(Recorder))
        report = Judge(sides).report()
    except (Misuse, MemoryError):
        raise
    except NoFloat64 as error:
        report = DivergenceReport("undecided", unchecked=error.unchecked)
    except Exception as error:
        # Both have just run, so this is no fault of theirs.
        unchecked = Unchecked("the comparison", could_not_follow(error))
        report = DivergenceReport("undecided", unchecked=(unchecked,))
    closed = [Unchecked(f"{x.what} of the {s.name}", x.reason) for s in sides for x in s.unchecked]
    notes = dict.fromkeys([*report.notes, *first.journal.notes, *second.journal.notes])
    verdict = (
        "undecided" if report.verdict == "same" and (closed or report.unchecked) else report.verdict
    )
    return replace(
        report, verdict=verdict, unchecked=(*report.unchecked, *closed), notes=tuple(notes)
    )
