"""Smooth functions: correct rules pass and wrong ones fail, at any dtype, size and scale."""

import numpy as np
import pytest
import torch

from tests.checks.grad.small_functions import FLOATS, assert_ok_unless_lost, doubled, sine
from tests.frameworks import both_modes, check, normal


@pytest.mark.sweep("mode")
@both_modes
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_correct_rule_passes_and_one_percent_fails(fw, dtype, mode):
    x = fw.array(normal(5, 20), dtype)
    assert check(sine(fw), x, mode=mode).verdict == "ok"
    (mismatch,) = check(sine(fw, 1.01), x, mode=mode).mismatches
    assert mismatch.measured == pytest.approx(np.cos(x[mismatch.index].item()), rel=1e-4)
    assert mismatch.claimed == pytest.approx(1.01 * mismatch.measured, rel=1e-4)


@pytest.mark.sweep("dtype", "mode")
@both_modes
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_functions_that_are_not_holomorphic(fw, dtype, mode):
    z = fw.array(normal(5) + 1j * normal(5, seed=1), dtype)
    assert check(lambda z: (z * z * z.conj(), abs(z)), z, mode=mode, order=2).verdict == "ok"
    (mismatch,) = check(lambda z: z.real + 1j * fw.stop(z.imag), z, mode=mode).mismatches
    assert (mismatch.part, mismatch.claimed) == ("imag", 0)
    assert mismatch.measured == pytest.approx(1)


@pytest.mark.sweep("fw")
def test_a_million_elements(fw):
    x = fw.array(normal(1000, 1000))
    assert check(sine(fw), x).verdict == "ok"
    assert check(sine(fw, 2), x).mismatches[0].pattern == "factor"
    flaw = np.ones((1000, 1000))
    flaw[617, 283] = 0
    assert check(sine(fw, fw.constant(flaw)), x).mismatches[0].index == (617, 283)


@pytest.mark.sweep("mode", "is_summed")
@both_modes
@pytest.mark.parametrize("is_summed", [False, True])
@pytest.mark.parametrize("is_opaque", [False, True])
def test_a_bug_as_large_as_the_stated_resolution_is_seen(fw, mode, is_summed, is_opaque):
    x = fw.array(normal(2000))
    forward = fw.in_numpy(np.sin, "float32") if is_opaque else fw.xp.sin

    def report(factor=1.0, offset=0.0):
        rule = fw.with_slope(forward, lambda x: factor * fw.xp.cos(x) + offset)
        return check(lambda x: rule(x).sum() if is_summed else rule(x), x, mode=mode)

    correct = report()
    assert (correct.verdict, correct.measured_in) == ("ok", "float32" if is_opaque else "float64")
    assert report(factor=1 + correct.resolution).verdict == "wrong"
    offset = np.zeros(2000)
    offset[1234] = correct.element_resolution * np.cos(normal(2000)).std(mean=0)
    assert report(offset=fw.constant(offset)).mismatches[0].index == (1234,)


@pytest.mark.sweep("fw", "x_scale", "y_scale", keep=2)
@pytest.mark.parametrize("x_scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("y_scale", [1e-22, 1e10])
def test_units_do_not_matter(fw, x_scale, y_scale):
    x = fw.array(normal(6) * x_scale, "float64")
    for factor, verdict in [(1, "ok"), (1.01, "wrong"), (0, "wrong")]:
        report = check(lambda x, f=factor: y_scale * sine(fw, f)(x / x_scale), x)
        assert report.verdict == verdict


@pytest.mark.sweep("fw")
@pytest.mark.parametrize("values", [[0.0] * 80, [1e-20] * 80, [1e-20, 1.0], [1e8 + 0.5] * 3])
def test_inputs_whose_size_says_nothing_of_the_function(fw, values):
    x = fw.array(values, "float64")
    assert check(lambda x: 1 + sine(fw)(x), x).verdict == "ok"
    first_is_wrong = fw.constant([0.0] + [1.0] * (len(values) - 1), "float64")
    assert check(lambda x: 1 + sine(fw, first_is_wrong)(x), x).mismatches[0].index == (0,)


def test_a_small_result_beside_a_large_one(fw):
    report = check(lambda x: (1e6 * x, 1e-6 * sine(fw, 2)(x)), fw.array(normal(100)))
    assert "result [1]" in report.mismatches[0].output


def test_a_small_element_beside_a_large_one(fw):
    weights = fw.constant([1e4, 1e-4, 1e4])
    rule = sine(fw, fw.constant([1, 2, 1]))
    report = check(lambda x: (weights * rule(x)).sum(), fw.array([0.3, 0.4, 0.5]))
    assert report.mismatches[0].index == (1,)


@pytest.mark.sweep("fw", "dtype")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: (x - x.mean()).sum(),
        lambda xp, x: (xp.exp(x) / xp.exp(x).sum()).sum(),
        lambda xp, x: xp.tanh(3 * x + 12),
        lambda xp, x: xp.tanh(x / 8 + 3),
        lambda xp, x: (0 * x) ** 3,
    ],
    ids=["centred", "softmax summed", "saturated", "nearly saturated", "zero"],
)
def test_a_derivative_that_rounds_to_zero_is_no_bug(fw, function, dtype):
    report = check(lambda x: function(fw.xp, x), fw.array(normal(9), dtype))
    assert_ok_unless_lost(report)


def saturated_logits(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(3, 4)) + 22 * np.eye(4)[rng.integers(4, size=3)]


def softmax(fw):
    def forward(x):
        return fw.xp.exp(x) / fw.xp.exp(x).sum(1)[:, None]

    def backward(grad, x):
        p = forward(x)
        return p * (grad - (grad * p).sum(1)[:, None])

    return fw.with_backward(forward, backward)


@pytest.mark.sweep("fw")
def test_a_derivative_that_saturation_cancels_is_no_bug(fw, pytestconfig):
    reports = [check(softmax(fw), fw.array(saturated_logits(seed))) for seed in range(6)]
    verdicts = {report.verdict for report in reports}
    if pytestconfig.getoption("--device") == "gpu":
        # A GPU rounds differently, and may keep enough of the derivative for some logits.
        for report in reports:
            assert_ok_unless_lost(report)
        verdicts.discard("ok")
    assert verdicts == {"undecided"}


def test_saturation_excuses_no_bug_that_every_dtype_has(fw):
    report = check(lambda x: softmax(fw)(doubled(fw)(x)), fw.array(saturated_logits(0)))
    assert report.mismatches[0].pattern == "factor"


def test_a_tiny_derivative_that_does_not_cancel_keeps_its_digits(fw):
    rule = fw.with_slope(fw.xp.sin, lambda x: fw.xp.cos(x) * (1 + 0.01 * (x.dtype.itemsize == 4)))
    (mismatch,) = check(lambda x: 1 + 1e-8 * rule(x), fw.array(normal(9))).mismatches
    assert mismatch.pattern == "dtype"


def test_a_stationary_point(fw):
    x = fw.array(np.zeros(3))
    assert check(lambda x: (x**2, x**3, fw.xp.cos(x)), x).verdict == "ok"
    assert check(fw.with_slope(lambda x: x**3, lambda x: 3 * x**2 + 1e-3), x).verdict == "wrong"


def test_constants_of_a_few_digits_are_no_bug(fw):
    rule = fw.with_slope(lambda x: np.sqrt(2 / np.pi).item() * x, lambda x: 0.7979 + 0 * x)
    assert check(rule, fw.array(normal(200))).verdict == "ok"


@pytest.mark.sweep("fw", "size")
@pytest.mark.parametrize(("factor", "verdict"), [(1, "ok"), (0, "wrong"), (1.01, "wrong")])
@pytest.mark.parametrize("size", [1, 300])
def test_float32_code_inside_a_float64_function(fw, factor, verdict, size):
    kernel = fw.in_numpy(lambda x: np.sin(x.astype("float32")).astype("float64"), "float64")
    rule = fw.with_slope(kernel, lambda x: factor * fw.xp.cos(x))
    assert check(lambda x: rule(x) + x, fw.array(normal(size), "float64")).verdict == verdict


@pytest.mark.sweep("fw", "quantum")
@pytest.mark.parametrize("quantum", [1e-12, 1e-8, 1e-6])
def test_a_solver_with_a_tolerance(fw, quantum):
    def square_root(factor):
        return fw.with_slope(
            lambda a: fw.xp.round(fw.xp.sqrt(a) / quantum) * quantum,
            lambda a: factor / (2 * fw.xp.sqrt(a)),
        )

    a = fw.array(2 + normal(7) / 2, "float64")
    assert check(square_root(1), a).verdict == "ok"
    assert check(square_root(1.02), a).verdict == "wrong"


def test_steps_do_not_cross_zero_into_an_endless_iteration():
    def square_root(a):
        x = a + 1
        for _ in range(500):
            if (x * x / a - 1).abs().max() < 1e-14:
                return x
            x = (x + a / x) / 2
        pytest.fail("the iteration did not end")

    a = torch.tensor([1e-3, 2.0, 9.0], dtype=torch.float64, requires_grad=True)
    assert check(lambda a: square_root(a) + 0.1 * a.detach(), a).verdict == "wrong"


@pytest.mark.sweep("mode")
@both_modes
def test_second_order(fw, mode):
    x = fw.array(normal(4))
    assert check(lambda x: fw.xp.sin(x) * x.sum(), x, order=2, mode=mode).verdict == "ok"
    frozen = fw.with_slope(fw.xp.sin, lambda x: fw.stop(fw.xp.cos(x)))
    assert check(frozen, x, mode=mode).verdict == "ok"
    report = check(frozen, x, order=2, mode=mode)
    assert (report.verdict, report.order, report.mismatches[0].argnum) == ("wrong", 2, 0)


def test_a_second_derivative_is_reported_as_an_entry_of_the_hessian(fw):
    frozen = fw.with_slope(fw.xp.sin, lambda x: fw.stop(fw.xp.cos(x)))
    (mismatch,) = check(frozen, fw.array(0.5), order=2).mismatches
    assert (mismatch.claimed, mismatch.measured) == (0, pytest.approx(-np.sin(0.5), rel=1e-4))


def test_a_backward_that_cuts_its_cotangent_has_a_wrong_second_derivative(fw):
    rule = fw.with_backward(fw.xp.sin, lambda g, x: fw.stop(g) * fw.xp.cos(x))
    (mismatch,) = check(rule, fw.array(normal(3)), order=2).mismatches
    assert mismatch.pattern == "seed"


def test_a_bug_of_the_first_order_is_reported_as_such(fw):
    assert check(sine(fw, 2), fw.array(normal(3)), order=2).order == 1


@both_modes
def test_infinite_masks_are_constants(fw, mode):
    def scores(x, mask):
        return x + mask, fw.xp.exp(x + mask)

    report = check(scores, fw.array(normal(3)), fw.array([0, -np.inf, 0]), mode=mode)
    assert report.verdict == "ok", str(report)
    assert "Infinite elements" in str(report)


@pytest.mark.sweep("fw")
@pytest.mark.parametrize("x", [1.001, 1.005, 1.01, 1.02, 1.2])
def test_a_small_error_in_one_branch_is_found_next_to_a_correct_branch(fw, x):
    """The error comes and goes among the nearby points, which is not rounding noise."""
    square = fw.with_slope(lambda x: x * x, lambda x: 2 * x + 0.012 * (x > 1))
    assert check(square, fw.array([x], "float64")).verdict == "wrong"
