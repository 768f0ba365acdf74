"""The programs with known answers."""

import jax
import pytest

from edgewise import check_grad
from tests.cases.casebook import cases_about

PATTERNS = {
    "conjugate": "conjugate",
    "cotangent-layout": "layout",
    "duplicates": "unsummed",
    "one-percent": "factor",
    "sign": "sign",
    "special-point": "special point",
    "swapped": "swapped",
    "transposed": "transposed",
    "upstream": "ignored cotangent",
}


@pytest.mark.parametrize("case", cases_about("grad"), ids=lambda case: case.name)
def test_a_known_case_gets_its_verdict_culprit_and_pattern(case):
    with jax.enable_x64(case.x64):
        fn, args = case.build()
        report = check_grad(fn, *args, order=case.order, mode=case.mode, raise_exception=False)
    assert report.verdict == case.truth, str(report)
    assert {mismatch.argnum for mismatch in report.mismatches} == case.culprits
    assert report.measured_in == "float64"
    if case.kind in PATTERNS:
        assert {mismatch.pattern for mismatch in report.mismatches} == {PATTERNS[case.kind]}
