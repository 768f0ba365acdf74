"""Each threshold catches a bug that it would let through if it were looser."""

import numpy as np
import pytest
import torch

from edgewise._checks.grad import thresholds
from tests.checks.grad import witnesses as w
from tests.frameworks import check

# The threshold, a factor that loosens it, a program, the size of its bug, and its verdict.
WITNESSES = [
    ("RULE_ERROR", 3, w.a_factor, 8e-5, "wrong"),
    ("SOLVER_ERROR", 3, w.a_factor_after_a_solver, 3e-3, "wrong"),
    ("NARROW_KERNEL", 3, w.an_erratic_rule, 0.079, "wrong"),
    ("NEGLIGIBLE", 3, w.a_derivative_of_a_constant, 2e-12, "wrong"),
    ("GRAIN", 8, w.a_derivative_borrowed_from_a_distance, 1e-5, "wrong"),
    ("STAIRS", 1 / 3, w.a_straight_through_rounding, 0.16, "wrong"),
    ("MARGIN", 3, w.a_factor_under_noise, 3e-4, "wrong"),
    ("SHARP", 3, w.a_ripple_that_the_rule_has_not, 5.6e-5, "wrong"),
    ("AGREEMENT", 3, w.one_element_of_many, 2.3e-4, "wrong"),
    ("SMOOTH_GAP", 3, w.one_corner_among_many, 1.6e-4, "kink"),
    ("SHARED_DIRECTION", 3, w.a_factor_in_one_of_two_arrays, 8e6, "wrong"),
    ("COARSEST", 3, w.noise, 1.3e-5, "undecided"),
    ("LIKE_THE_REST", 3, w.one_element_beside_an_inexact_array, 3e-3, "wrong"),
    ("FEW_ELEMENTS", 1 / 3, w.a_tiny_element_of_few, 1e-7, "wrong"),
    ("KINK_SLACK", 3, w.a_derivative_outside_a_corner, 1.8e-3, "wrong"),
    ("TIE_SHARES", 3, w.shares_of_a_tie, 8e-3, "wrong"),
    ("SAME_VALUES", 3, w.another_value_after_an_upcast, 0.37, "undecided"),
    ("DTYPE_ERROR", 3, w.a_factor_in_float32, 8e-4, "wrong"),
    ("ROUNDING_MARGIN", 3, w.a_factor_in_bfloat16, 0.055, "wrong"),
    ("UNSTABLE_RULE", 3, w.a_rule_that_cancels, 0.032, "wrong"),
    ("UNSTABLE_BUILT_IN", 3, w.a_built_in_rule_that_cancels, 1.0, "wrong"),
    ("CONDITIONING", 3, w.a_rule_that_cancels_in_a_steep_function, 7e-5, "wrong"),
    ("INVISIBLE", 3, w.a_rule_that_cancels_beside_a_large_result, 8e-5, "wrong"),
]


@pytest.mark.parametrize(
    ("name", "factor", "program", "size", "verdict"), WITNESSES, ids=[row[0] for row in WITNESSES]
)
def test_a_looser_threshold_misses_a_bug(monkeypatch, name, factor, program, size, verdict):
    assert program(size).verdict == verdict
    monkeypatch.setattr(thresholds, name, getattr(thresholds, name) * factor)
    assert program(size).verdict != verdict


def test_bugs_that_slip_through_noise_are_far_below_the_resolution(monkeypatch):
    """Each is 0.5% of one element in a hundred, so 0.05% of the array."""

    def room():
        bugs = [w.scaled(1 + 0.005 * (np.arange(100) == place)) for place in range(0, 100, 20)]
        reports = [check(lambda x, f=f: f(w.jittery(1e-6)(x)), w.between(100)) for f in bugs]
        return min(report.resolution for report in reports if report.ok) / 5e-4

    assert room() > 24
    monkeypatch.setattr(thresholds, "BAD_LUCK", thresholds.BAD_LUCK / 3)
    assert room() < 24


def test_errors_that_cancel_along_one_tangent_show_along_another(monkeypatch):
    """The result is one number, so a tangent sees only a random sum of the errors."""

    def summed(factors):
        bug = w.scaled(factors, torch.float32)
        return check(lambda x: bug(x).sum(), w.between(100, "float32"), mode="forward")

    def passed():
        return sum(summed(1 + 1.2e-3 * (np.arange(100) // 10 == row)).ok for row in range(10))

    assert passed() == 0
    monkeypatch.setattr(thresholds, "TANGENTS", thresholds.TANGENTS // 3)
    assert passed() > 0


def test_the_limit_for_a_lost_derivative_keeps_every_resolution_below_one(monkeypatch):
    assert w.an_underflow(4.5e-8).verdict == "undecided"
    assert 0.5 < w.an_underflow(1.5e-7).resolution < 1
    monkeypatch.setattr(thresholds, "LOST", thresholds.LOST * 1.9)
    assert "so imprecise" in str(w.an_underflow(1.5e-7))


def test_every_threshold_has_a_test():
    tested = {row[0] for row in WITNESSES} | {"BAD_LUCK", "TANGENTS", "LOST"}
    assert tested == set(thresholds.__annotations__)


def test_fine_stairs_in_decimal_steps_leave_a_rule_undecided():
    assert w.a_straight_through_rounding(1e-4).verdict == "undecided"


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("size", [1e-6, 1e-5])
def test_a_fine_ripple_is_not_blamed_on_its_rule(size, count):
    report = check(lambda x: x + size * (x / size).sin() / 2, w.between(count, low=1.3))
    assert report.verdict == "undecided"
    assert "oscillates" in str(report)


def test_a_wrong_rule_is_found_on_a_fine_ripple():
    rippled = w.fw.with_slope(
        lambda x: x + 1e-5 * (1e5 * x).sin() / 2, lambda x: 0.9 + (1e5 * x).cos() / 2
    )
    assert check(rippled, w.between(1, low=1.3)).verdict == "wrong"
