"""Correct derivatives that are hard to measure are not called wrong."""

import jax
import pytest

from tests.checks.grad.small_functions import (
    FLOATS,
    assert_ok_unless_lost,
)
from tests.frameworks import FRAMEWORKS, check, normal


@pytest.mark.sweep("fw", "margin")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("margin", [7, 15, 30])
def test_a_loss_that_is_mostly_rounding(fw, dtype, margin):
    def cross_entropy(logits):
        return fw.xp.log(fw.xp.exp(logits - logits[0]).sum())

    report = check(cross_entropy, fw.array([margin, 0, 1], dtype))
    assert_ok_unless_lost(report)


@pytest.mark.sweep("fw", "at")
@pytest.mark.parametrize("at", [[0.0] * 3, [0.0, 0.3, 0.7]], ids=["all zero", "one zero"])
@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: x / xp.sqrt((x * x).sum() + 1e-24),
        lambda xp, x: xp.log(x + 1e-12),
        lambda xp, x: x / xp.clip(abs(x).max(), min=1e-12),
    ],
    ids=["norm", "log", "clamped norm"],
)
def test_a_tiny_epsilon_at_zero(fw, function, at):
    report = check(lambda x: function(fw.xp, x), fw.array(at))
    assert report.verdict == "ok", str(report)


@pytest.mark.parametrize("at", [[0.0] * 3, [0.0, 0.3, 0.7]], ids=["all zero", "one zero"])
def test_the_epsilon_of_the_dtype_at_zero(fw, at):
    def normalized(x):
        return x / fw.xp.sqrt((x[0] * x[0]) + float(fw.xp.finfo(x.dtype).eps))

    assert_ok_unless_lost(check(normalized, fw.array(at)))


@pytest.mark.sweep("fw")
def test_an_ill_conditioned_determinant(fw):
    a = normal(6, 6)
    a[5] = a[4] + 0.01 * a[5]
    # In TF32 this derivative is really a third off.
    with jax.default_matmul_precision("highest"):
        report = check(lambda a: fw.xp.linalg.slogdet(a @ a.T)[1], fw.array(a))
    assert report.verdict == "ok", str(report)


def test_rounding_in_an_ill_conditioned_function_is_a_note(fw):
    # Any device rounds this sum alike, and by more than the 6% that a GPU is allowed for TF32.
    report = check(lambda x: fw.xp.log(x[0] + x[1] - x[2]), fw.array([2**20, 0.44, 2**20]))
    assert report.verdict == "ok", str(report)
    assert "differs by 12.0% from the exact one" in report.notes[0]


def test_a_solver_that_stops_at_a_tolerance():
    def solve(a, b):
        def product(v):
            return (2 + a) * v - jax.numpy.roll(v, 1) - jax.numpy.roll(v, -1)

        return jax.scipy.sparse.linalg.cg(product, b)[0]

    a, b = (jax.numpy.asarray(x, "float32") for x in (0.1 + abs(normal(200)), normal(200)))
    assert check(solve, a, b).verdict == "ok"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "ok"), (1.01, "wrong")])
def test_a_python_loop_that_stops_at_a_tolerance(factor, verdict):
    def solve(a):
        x = 0 * a
        while (a + x / 2 - x).abs().max() > 1e-4:
            x = a + x / 2
        return x

    fw = FRAMEWORKS["torch"]
    assert check(fw.with_slope(solve, lambda a: 2 * factor), fw.array([1.1])).verdict == verdict
