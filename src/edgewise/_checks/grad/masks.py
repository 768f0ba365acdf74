"""Keeps a row that is fully masked from being taken for a wrong rule.

In ``scores + mask``, a mask such as ``finfo.min`` rounds the scores away, even in float64. A
softmax of a row that is all masked is then constant, while its derivative is that of the exact sum.
No rule is wrong, so the function is surveyed again with masks that are too small to do that.
"""

from dataclasses import replace

import numpy as np

from edgewise._checks.grad.directions import norm
from edgewise._checks.grad.interfaces import Subject
from edgewise._checks.grad.survey import Survey
from edgewise._checks.grad.vectors import Leaf, Vector
from edgewise._core.memory import tolerating_failure

# A finite term below this is taken for a mask. The mildest in use is -1e4, rounded to bfloat16.
MASKED = -9e3
# The exponential of either is zero, but float64 keeps a score that is added to the mild one.
_MILD, _ABSORBING = -(2.0**10), -(2.0**100)
# Well above what float64 loses of a score beside a mild mask.
_SAME = 1e-10

_REASON = (
    "a row is fully masked by adding a huge negative number, so its scores are lost to rounding. "
    "Autodiff ignores that rounding, so the derivative does not match the result in that row. With "
    "a smaller mask value it does match. Mask with `where`, `masked_fill` or a boolean mask, or "
    "leave one element of each row unmasked"
)
_FILLED_BY_KERNEL = (
    "the result depends on an attention row that is fully masked. This GPU's kernel returns "
    "arbitrary values for such a row and float64 returns zeros, so their gradients differ. Leave "
    "the row out of the loss. With left padding, set the label of the first real token to -100"
)


def excuse_filled_rows(subject: Subject, survey: Survey, passed_in_shadow: list[Leaf]) -> None:
    """An error in the own dtype shows nothing if the shadow computes another function."""
    failed = survey.wrong | survey.doubts.keys()
    blamed = [leaf for leaf in passed_in_shadow if leaf in failed]
    if blamed and subject.reads_masked_row(survey.weights[0].values):
        for leaf in blamed:
            survey.findings.pop(leaf, None)
            survey.doubts[leaf] = _FILLED_BY_KERNEL


def excuse_masked_rows(subject: Subject, survey: Survey, behind_wrong_rules: set[Leaf]) -> None:
    """Turns the bugs that a milder mask removes into doubts."""
    wrong = sorted(survey.wrong, key=lambda leaf: leaf.start)
    mild = _mild_survey(subject, survey) if wrong and subject.has_float64 else None
    if mild is None:
        return
    for leaf in behind_wrong_rules.intersection(wrong):
        mild.add_expected_error(leaf)
    mild.run(wrong)
    for leaf in wrong:
        finding = mild.findings.get(leaf) or mild.unexplained.get(leaf)
        if finding and finding.is_wrong:
            survey.findings[leaf] = finding
        else:
            survey.withdraw(leaf, _REASON)


def _mild_survey(subject: Subject, survey: Survey) -> Survey | None:
    """None unless the results depend on a mask rounding the scores away."""
    with tolerating_failure():
        mild = replace(survey.point, program=subject.with_masks_at(_MILD))

        def is_same_at(value: float) -> bool:
            other = replace(survey.point, program=subject.with_masks_at(value))
            first, second = _without_masks(mild.y), _without_masks(other.y)
            return norm(first - second) <= _SAME * norm(first)

        # The size of a mask has no effect until it rounds the scores, unlike that of another term.
        if not is_same_at(_ABSORBING) and is_same_at(2 * _MILD):
            return Survey(survey.inputs, mild, survey.weights, survey.progress)
    return None


def _without_masks(y: Vector) -> Vector:
    return np.where((y < _MILD / 2) | np.isinf(y), 0.0, y)
