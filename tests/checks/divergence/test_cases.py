"""Pairs with known answers."""

import numpy as np
import pytest

from edgewise import find_divergence
from tests.cases.casebook import cases_about
from tests.checks.divergence.answers import (
    assert_same,
    is_right,
)

QUICK_WITH_JAX = ("logarithm_of", "square_kernel")


def is_quick(case):
    """Op by op, JAX compiles for seconds, and so does Inductor."""
    is_eager_torch = case.framework == "torch" and case.truth != "compiler"
    return is_eager_torch or case.build.__name__.startswith(QUICK_WITH_JAX)


CASES = [
    pytest.param(case, marks=() if is_quick(case) else pytest.mark.sweep("case"))
    for case in cases_about("diverge", ("torch", "jax", "both"))
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_verdict_and_the_line_are_correct(case):
    reference, candidate, args, own = case.build()
    if case.truth == "compiler" and np.allclose(reference(*args), candidate(*args)):
        # This release of the compiler has fixed the bug.
        assert_same(find_divergence(reference, candidate, *args))
        return
    report = find_divergence(reference, candidate, *args, candidate_args=own, grad=case.grad)
    assert is_right(case, report), str(report)
    assert report.ok == (case.truth == "same")
