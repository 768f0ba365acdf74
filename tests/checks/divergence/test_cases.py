"""Pairs with known answers. Op by op, JAX compiles for seconds, so the benchmark has the others."""

import numpy as np
import pytest

from edgewise import find_divergence
from tests.cases.casebook import cases_about
from tests.checks.divergence.answers import assert_same, is_right

WITH_JAX = ("cache_written", "logarithm_of", "square_kernel")
CASES = [
    case
    for case in cases_about("diverge", ("torch", "jax", "both"))
    if case.build.__name__.startswith(WITH_JAX)
    or (case.framework == "torch" and case.truth != "compiler")
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_verdict_and_the_line_are_right(case):
    reference, candidate, args, own = case.build()
    if case.truth == "compiler" and np.allclose(reference(*args), candidate(*args)):
        # This release of the compiler has mended it.
        assert_same(find_divergence(reference, candidate, *args))
        return
    report = find_divergence(reference, candidate, *args, candidate_args=own, grad=case.grad)
    assert is_right(case, report), str(report)
    assert report.ok == (case.truth == "same")
