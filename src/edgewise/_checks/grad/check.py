"""The steps of a gradient check, from the call to the verdict."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from edgewise._checks.grad import kinks, thresholds
from edgewise._checks.grad.faint import doubt_faint_derivatives
from edgewise._checks.grad.interfaces import Mode, Subject
from edgewise._checks.grad.isolation import CheckRule, IsolatedRules
from edgewise._checks.grad.masks import excuse_filled_rows, excuse_masked_rows
from edgewise._checks.grad.native import compare_with_native
from edgewise._checks.grad.precision import same_results, start_survey
from edgewise._checks.grad.probes import Inputs, random_factors, random_weights
from edgewise._checks.grad.report import GradientReport
from edgewise._checks.grad.rule_calls import RuleCall
from edgewise._checks.grad.rules import Rules
from edgewise._checks.grad.summary import Names, summarize
from edgewise._checks.grad.survey import Survey
from edgewise._checks.grad.vectors import Leaf, total_size
from edgewise._core.backend import backend_for, framework_module
from edgewise._core.call import Call, describe_call
from edgewise._core.dtypes import FLOAT64
from edgewise._core.gpu import without_float64
from edgewise._core.places import place_name
from edgewise._core.repeats import not_repeatable
from edgewise._core.report import Unchecked, listed
from edgewise._core.undo.journal import WouldCommunicate


def check_grad(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] | None = None,
    order: int = 1,
    mode: Mode = "reverse",
    raise_exception: bool = True,
    kwargs: Mapping[str, Any] | None = None,
    framework: str | None = None,
) -> GradientReport:
    """Check the JAX or PyTorch gradient of ``fn(*args)`` against finite differences.

    In JAX, the gradient is checked for each floating-point array in the arguments, and in `fn`
    itself if it is a model. In PyTorch, it is checked for each tensor that requires a gradient,
    including tensors that `fn` captures. `fn` runs many times with the same RNG state, and any
    state that it changes is restored.

    Args:
        fn: A function or a model. It may be compiled, and may return nested containers.
        *args: The arguments of `fn`, in the dtypes and sizes that you really use. They may be
            nested containers.
        argnums: Differentiate only with respect to these positional arguments.
        order: 1, or 2 to check the second derivative as well.
        mode: ``"reverse"`` or ``"forward"``. With ``order=2``, the same mode is applied twice.
        raise_exception: Whether to raise if the verdict is ``"wrong"`` or ``"undecided"``. Pass
            False to always get the report back.
        kwargs: Keyword arguments for `fn`.
        framework: ``"jax"`` or ``"torch"``. Needed only if it cannot be inferred from the
            arguments.

    Raises:
        GradientError: The derivative is wrong, or could not be checked completely.
        MemoryError: The check would not fit in memory. The message says how to check one part at a
            time.

    In PyTorch, a stray ``detach`` halves the derivative of ``x * x``:

    >>> import torch
    >>> from edgewise import check_grad
    >>> x = torch.tensor([0.5, 2.0], requires_grad=True)
    >>> check_grad(torch.sin, x).verdict
    'ok'
    >>> report = check_grad(lambda x: x * x.detach(), x, raise_exception=False)
    >>> [(m.index, round(m.claimed, 3), round(m.measured, 3)) for m in report.mismatches]
    [((1,), 2.0, 4.0)]

    In JAX, this custom rule has the wrong sign:

    >>> import jax
    >>> import jax.numpy as jnp
    >>> from edgewise import check_grad
    >>> @jax.custom_jvp
    ... def cos(x):
    ...     return jnp.cos(x)
    >>> cos.defjvps(lambda dx, y, x: jnp.sin(x) * dx)
    >>> x = jnp.array([0.5, 2.0])
    >>> check_grad(jnp.cos, x).verdict
    'ok'
    >>> report = check_grad(cos, x, raise_exception=False)
    >>> report.verdict, report.mismatches[0].pattern
    ('wrong', 'sign')
    """
    if mode not in ("reverse", "forward"):
        raise ValueError(f"mode must be 'reverse' or 'forward', got {mode!r}")
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, got {order!r}")
    call = describe_call(fn, args, kwargs, argnums)
    try:
        derivatives = framework_module(__package__, backend_for(call, framework), "derivatives")
        # Steps that leave a function's domain are expected, and are dealt with.
        with derivatives.subject(call, mode) as subject, np.errstate(all="ignore"):
            if not subject.outputs and not subject.unchecked:
                raise TypeError(
                    "fn must return at least one floating-point JAX array or PyTorch tensor, and "
                    "its result has none. A Python or NumPy number has no derivative"
                )
            check_rule = partial(
                _check_rule, partial(derivatives.subject, mode=mode), subject, mode
            )
            report = _check_orders(Names(subject), mode, order, check_rule)
            report = replace(report, notes=(*subject.journal.notes, *report.notes))
    except WouldCommunicate as error:
        report = GradientReport(verdict="undecided", mode=mode, order=1, unchecked=error.unchecked)
    if raise_exception:
        report.raise_if_failed()
    return report


def _check_rule(
    subject_of: Callable[[Call], AbstractContextManager[Subject]],
    caller: Subject,
    mode: Mode,
    call: RuleCall,
    order: int,
) -> GradientReport:
    """The same check, with one call of a rule as its function."""
    with subject_of(Call(call.used_results, tuple(call.args), {}, tuple(call.operands))) as subject:
        subject.journal.progress = caller.journal.progress
        if caller.journal.leaves_changes:
            caller.journal.note(
                "The custom rules in fn were also run on their own, many more times."
            )
        names = Names(subject, of_operands=call.operands)
        return _check_orders(names, mode, order, None)


def _check_orders(names: Names, mode: Mode, order: int, check_rule: CheckRule) -> GradientReport:
    report = _check(names, mode, check_rule)
    if order == 2 and report.ok:
        return _with_second_order(report, names, mode, check_rule)
    return report


def _with_second_order(
    first: GradientReport, names: Names, mode: Mode, check_rule: CheckRule
) -> GradientReport:
    subject = names.subject
    seed = random_factors(total_size(subject.outputs if mode == "reverse" else subject.inputs), 6)
    if len(seed) == 1:
        seed[0] = 1
    elif mode == "reverse":
        seed[~np.isfinite(subject.results[0])] = 0
    derivative = subject.derivative(seed)
    second = _check(replace(names, subject=derivative, of=subject), mode, check_rule)
    if second.mismatches and len(seed) > 1:
        seeded = "of a randomly weighted sum" if mode == "reverse" else "along a random direction"
        second = replace(second, notes=(*second.notes, f"The first derivative was taken {seeded}."))
    is_kink = second.ok and bool(first.kinks)
    return replace(
        second,
        verdict="kink" if is_kink else second.verdict,
        kinks=first.kinks or second.kinks,
        checked=second.checked if second.resolution or not second.ok else first.checked,
        notes=tuple(dict.fromkeys(first.notes + second.notes)),
    )


def _check(names: Names, mode: Mode, check_rule: CheckRule) -> GradientReport:
    subject = names.subject
    y = subject.results[0]
    left_out = {item.what for item in subject.unchecked}
    leaves = [i for i in subject.inputs if i.size and place_name(i.argnum, i.path) not in left_out]
    if not len(y) or not leaves:
        return summarize(names, mode, None, [], [])
    if obstacle := _obstacle(subject):
        return summarize(names, mode, None, [obstacle], [])

    ignored = np.flatnonzero(np.isinf(y)) if not np.isfinite(y.sum()) else np.array([], int)
    weights = random_weights(
        subject.outputs, np.nan_to_num(y, posinf=0, neginf=0) if len(ignored) else y, ignored
    )
    only_stops = cache(lambda: not subject.custom_rules() and bool(subject.cuts()))
    inputs = Inputs(leaves, subject.space, subject.space.read, subject.iterates, only_stops)
    survey, no_shadow = start_survey(subject, inputs, mode, ignored, weights)
    rules = Rules(IsolatedRules(names.of or subject, names.order, survey, check_rule))
    rules.look_first()
    survey.run(leaves, rules.explain)
    if survey.kinks or survey.unexplained:
        kinks.settle(survey)
    notes = []
    if survey.point.program is not subject.native:
        passed_in_shadow = [leaf for leaf in survey.not_wrong if leaf not in survey.doubts]
        notes = compare_with_native(subject, survey)
        excuse_filled_rows(subject, survey, passed_in_shadow)
        doubt_faint_derivatives(subject, survey)
    rules.excuse_rounding_kernels()
    rules.excuse_built_in_rounding()
    excuse_masked_rows(subject, survey, rules.explained)

    unchecked = [
        Unchecked(place_name(*names.of_input(leaf)), _why_unchecked(survey, leaf))
        for leaf in survey.not_wrong
        if not survey.is_settled(leaf)
    ]
    unchecked += [
        Unchecked(place_name(*names.of_input(leaf)), rules.why_set_aside(leaf))
        for leaf in leaves
        if leaf in survey.set_aside
    ]
    if not same_results(subject, y, subject.differentiated_value()):
        reason = (
            "it returns different values when it is differentiated. Make the forward pass of each "
            "custom rule compute the same values as the function itself"
        )
        unchecked.append(Unchecked("fn", reason))
    if no_shadow and survey.point.program.precision is not FLOAT64:
        notes.append(f"The function could not be run in higher precision: {no_shadow}.")
    if not subject.has_float64:
        how = without_float64(subject.journal.framework)
        notes.append(f"Only large errors could be detected, because {how} to detect small ones.")
    if negligible := [leaf for leaf in survey.not_wrong if leaf in survey.negligible]:
        arrays = listed([place_name(*names.of_input(leaf)) for leaf in negligible])
        notes.append(
            f"The derivative for {arrays} is correct in {survey.point.program.precision.name}. In "
            f"{subject.native.precision.name} it is smaller than the rounding error of the whole "
            "gradient, so it counts as zero."
        )
    if inputs.iterates:
        share = f"{thresholds.SOLVER_ERROR:.1%}"
        notes.append(f"fn iterates until a tolerance is met, so an error of {share} was allowed.")
    if len(ignored):
        notes.append(
            f"Infinite elements of the result ({len(ignored):,} in all) were treated as constants."
        )
    survey.progress.stage = "diagnosing the mismatches"
    return summarize(names, mode, rules, unchecked, notes)


def _obstacle(subject: Subject) -> Unchecked | None:
    first, second = subject.results
    if not np.isfinite(first.sum()) and (np.isnan(first).any() or np.isinf(first).all()):
        reason = (
            "its result is not finite, so it has no derivative. Use inputs that give a finite "
            "result, or run `find_nonfinite` to find the cause"
        )
        return Unchecked("fn", reason)
    return None if same_results(subject, first, second) else not_repeatable(subject.journal, "fn")


def _why_unchecked(survey: Survey, leaf: Leaf) -> str:
    if leaf in survey.doubts:
        return survey.doubts[leaf]
    if leaf in survey.unexplained:
        return (
            "autodiff and finite differences disagree for this array, but the error could not be "
            "traced to a single element. Try other inputs, or check a smaller part of the function"
        )
    if resolution := survey.resolution(leaf):
        return (
            f"the measurement was so imprecise that an error of {resolution[0]:.0%} could have "
            "passed. Run the check in a higher-precision dtype"
        )
    if leaf in survey.findings:
        return (
            "the function is not smooth at this input (a kink), and no nearby point could be "
            "measured. Move the input away from the kink"
        )
    reading = survey.unresolved.get(leaf)
    if reading is None or np.isnan(reading.measured.derivative):
        return (
            "fn raises or returns a non-finite value after any small change to this array. Check a "
            "function of unconstrained values instead, or exclude the array with `argnums`"
        )
    precision = survey.point.program.precision
    fix = "Let fn run in float64, or return" if precision is not FLOAT64 else "Return"
    return (
        f"the effect of this array is lost in the noise of the result in {precision.name}. "
        f"{fix} the terms before they are summed, tighten a solver's tolerance, or exclude the "
        "array with `argnums`"
    )
