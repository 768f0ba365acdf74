"""Tells a derivative that is zero from one that is too faint beside the result to be measured."""

from edgewise._checks.grad import thresholds
from edgewise._checks.grad.directions import norm
from edgewise._checks.grad.interfaces import Subject
from edgewise._checks.grad.survey import Survey


def doubt_faint_derivatives(subject: Subject, survey: Survey) -> None:
    """Rounding noise differs between two dtypes, and a real derivative is the same in both."""
    flat = [x for x in survey.not_wrong if survey.is_settled(x) and not any(survey.tolerances[x])]
    # Built-in derivatives need no proof where they are that small.
    if not flat or survey.point.mode != "reverse" or not (subject.custom_rules() or subject.cuts()):
        return
    shadow = survey.autodiffs[0]
    native = shadow.run_by(subject.native)
    for leaf in flat:
        exact = subject.space.to_float64(shadow.gradient(leaf))
        if not (size := norm(exact)):
            continue
        error = norm(subject.space.to_float64(native.gradient(leaf)) - exact)
        if error < thresholds.LOST / 4 * size:
            survey.doubts[leaf] = (
                f"its derivative has a norm of {size:.2g}, which is too small to measure in a "
                f"result of size {shadow.magnitude:.2g}. Remove large constants and masks from the "
                "result, or return the terms before they are summed"
            )
