"""Turns what a survey found into a report in the user's terms."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from edgewise._checks.grad.directions import leaf_at
from edgewise._checks.grad.elements import Finding
from edgewise._checks.grad.interfaces import Mode, Subject
from edgewise._checks.grad.patterns import Diagnosis, Pattern
from edgewise._checks.grad.report import CheckedArray, GradientReport, Kink, Mismatch
from edgewise._checks.grad.survey import Survey
from edgewise._checks.grad.vectors import Leaf, total_size
from edgewise._core.places import place_name, result_name
from edgewise._core.report import Unchecked

# Naming a pattern takes more runs than finding the fault, so later arrays get none.
_DIAGNOSED = 4
_BESIDE = "These slopes are of a point close by, since none could be measured at the one given."


@dataclass(frozen=True)
class Names:
    """What to call a subject's inputs and outputs, also if it is the derivative `of` another."""

    subject: Subject
    of: Subject | None = None

    def is_seed(self, leaf: Leaf) -> bool:
        return self.of is not None and leaf.start >= total_size(self.of.inputs)

    def of_input(self, leaf: Leaf) -> tuple[int | None, str]:
        return (
            (None, "the seed of the first derivative")
            if self.is_seed(leaf)
            else (leaf.argnum, leaf.path)
        )

    def of_output(self, place: int) -> str:
        leaf = leaf_at(self.subject.outputs, place)
        index, part = _element(leaf, place)
        if self.of is None:
            name = result_name(leaf.path)
        elif self.subject.outputs is self.of.inputs:
            name = f"the gradient of {place_name(leaf.argnum, leaf.path)}"
        else:
            name = f"the tangent of result {leaf.path}".strip()
        name = f"element {list(index)} of {name}" if index else name
        return f"the {part} part of {name}" if part else name


def summarize(
    subject: Subject,
    mode: Mode,
    names: Names,
    survey: Survey | None,
    unchecked: list[Unchecked],
    notes: list[str],
) -> GradientReport:
    findings = sorted(survey.findings.values(), key=lambda f: f.leaf.start) if survey else []
    wrong = [finding for finding in findings if finding.is_wrong]
    # A fault in how the first derivative uses its seed matters if the rest is right.
    wrong = [finding for finding in wrong if not names.is_seed(finding.leaf)] or wrong[:1]
    mismatches = tuple(
        _mismatch(names, finding, survey if rank < _DIAGNOSED else None)
        for rank, finding in enumerate(wrong)
    )
    kinks = tuple(_kink(names, finding) for finding in findings if not finding.is_wrong)
    unchecked = [*subject.unchecked, *unchecked]
    verdict: Literal["ok", "kink", "wrong", "undecided"] = (
        "wrong" if mismatches else "undecided" if unchecked else "kink" if kinks else "ok"
    )
    return GradientReport(
        verdict=verdict,
        mode=mode,
        order=1 if names.of is None else 2,
        mismatches=mismatches,
        kinks=kinks,
        unchecked=tuple(unchecked),
        checked=_checked(names, survey) if survey else (),
        measured_in=survey.point.program.precision.name if survey else None,
        rules=tuple((names.of or subject).custom_rules()) if mismatches else (),
        notes=(*subject.notes, *notes),
    )


def _checked(names: Names, survey: Survey) -> tuple[CheckedArray, ...]:
    arrays = []
    for leaf in survey.not_wrong:
        if survey.is_settled(leaf) and not names.is_seed(leaf):
            whole, element = survey.resolution(leaf) or (None, None)
            arrays.append(CheckedArray(leaf.argnum, leaf.path, leaf.shape, whole, element))
    return tuple(arrays)


def _entry(names: Names, finding: Finding) -> dict[str, Any]:
    leaf, place = finding.leaf, finding.place
    index, part = (None, None) if place is None else _element(leaf, place)
    return {
        **dict(zip(("argnum", "path"), names.of_input(leaf), strict=True)),
        "index": index,
        "part": part,
        "output": None if finding.output is None else names.of_output(finding.output),
        "claimed": float(finding.claimed),
    }


def _mismatch(names: Names, finding: Finding, survey: Survey | None) -> Mismatch:
    entry, pattern = _entry(names, finding), Pattern(None, "")
    if names.is_seed(finding.leaf):
        advice = (
            "The rule is not differentiable in its incoming cotangent or tangent, as it must be."
        )
        pattern = Pattern("seed", advice)
    elif survey:
        pattern = Diagnosis(names.subject, survey.inputs, finding).pattern()
    return Mismatch(
        **entry,
        measured=float(finding.measured),
        sides=finding.sides,
        pattern=pattern.name,
        advice=" ".join(filter(None, [_BESIDE * finding.is_beside, pattern.advice])),
        cuts=pattern.cuts,
    )


def _kink(names: Names, finding: Finding) -> Kink:
    assert finding.kink is not None
    assert finding.sides is not None
    left, right = finding.sides
    return Kink(**_entry(names, finding), kind=finding.kink, left=left, right=right)


def _element(leaf: Leaf, place: int) -> tuple[tuple[int, ...], Literal["real", "imag"] | None]:
    offset, is_imaginary = divmod(place - leaf.start, 1 + leaf.is_complex)
    index = tuple(map(int, np.unravel_index(offset, leaf.shape)))
    return index, ("imag" if is_imaginary else "real") if leaf.is_complex else None
