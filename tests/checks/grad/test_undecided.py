"""What cannot be measured is undecided, and the report says why."""

import numpy as np
import torch

from tests.frameworks import check, normal


def assert_undecided(report, words):
    assert (report.verdict, report.ok, report.mismatches) == ("undecided", False, ()), str(report)
    assert words in report.unchecked[0].reason


def test_a_nan_result(fw):
    report = check(fw.xp.log, fw.array([-1.0, 1.0]))
    assert_undecided(report, "not finite")


def test_state_that_cannot_be_replayed(fw):
    counter = iter(range(1, 10_000))
    report = check(lambda x: x * next(counter), fw.array([1.0]))
    assert_undecided(report, "two calls gave different results")


def test_a_term_that_is_lost_in_the_result(fw):
    kernel = fw.with_slope(fw.in_numpy(np.sin, "float32"), fw.xp.cos)
    a, b = fw.array([1.0, 2.0]), fw.array([3.0, 4.0])
    report = check(lambda a, b: (kernel(a) + 1e-8 * b).sum(), a, b)
    assert [item.what for item in report.unchecked] == ["argument 1"]
    assert_undecided(report, "lost in the noise")


def test_a_frequency_too_high_for_the_dtype(fw):
    kernel = fw.in_numpy(lambda x: np.sin(3e7 * x), "float32")
    rule = fw.with_slope(kernel, lambda x: 3e7 * fw.xp.cos(3e7 * x))
    assert check(rule, fw.array(normal(5))).verdict == "undecided"


def test_a_function_that_refuses_every_other_point():
    def strict(p):
        if p.sum() != 1:
            raise ValueError("not a distribution")
        return p.log()

    report = check(strict, torch.tensor([0.25, 0.75], requires_grad=True))
    assert_undecided(report, "raises or returns a non-finite")
