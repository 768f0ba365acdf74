"""Points with no derivative: corners, jumps, edges of a domain, and ties."""

import math

import numpy as np
import pytest

from tests.frameworks import both_modes, check, normal


def leaky(fw, at_zero, below=0.25):
    xp = fw.xp
    return fw.with_slope(
        lambda x: xp.where(x > 0, x, 0.25 * x),
        lambda x: xp.where(x == 0, at_zero, xp.where(x > 0, 1.0, below)),
    )


def padded(size):
    return normal(size) * (np.arange(size) % 2)


@pytest.mark.sweep("fw", "size", "mode")
@both_modes
@pytest.mark.parametrize("size", [4, 2000])
@pytest.mark.parametrize(
    ("at_zero", "verdict"), [(0.25, "kink"), (0.6, "kink"), (1.02, "wrong"), (0.0, "wrong")]
)
def test_the_choice_must_lie_between_the_one_sided_derivatives(fw, at_zero, verdict, size, mode):
    report = check(leaky(fw, at_zero), fw.array(padded(size)), mode=mode)
    assert report.verdict == verdict
    (entry,) = report.mismatches or report.kinks
    sides = entry.sides if report.mismatches else (entry.left, entry.right)
    assert entry.index[0] % 2 == 0
    assert (entry.claimed, *sides) == pytest.approx((at_zero, 0.25, 1), rel=1e-4)


@pytest.mark.sweep("fw", "mode")
@both_modes
def test_kinks_hide_neither_a_bug_elsewhere_nor_one_bad_choice(fw, mode):
    x = fw.array(padded(2000))
    assert check(leaky(fw, 1.0, below=0.26), x, mode=mode).verdict == "wrong"
    choices = np.ones(2000)
    choices[1400] = 1.5
    assert check(leaky(fw, fw.constant(choices)), x, mode=mode).mismatches[0].index == (1400,)


@pytest.mark.sweep("fw")
def test_a_kink_hides_no_special_point(fw):
    xp = fw.xp

    def loss(x):
        softplus = xp.where(x > 1, x - 1, 0) + xp.log1p(xp.exp(-xp.abs(x - 1)))
        return (softplus + xp.abs(x)).sum()

    assert check(loss, fw.array([0.0, 0.0, 1.0, 2.0])).mismatches[0].index == (2,)


@pytest.mark.sweep("fw", "size")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [3, 300])
def test_a_bound_that_the_dtype_rounds(fw, dtype, size):
    x = fw.array(np.clip(normal(size), -0.1, 0.3), dtype)
    assert check(lambda x: fw.xp.clip(x, -0.1, 0.3), x).verdict == "kink"


@pytest.mark.sweep("fw")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_on_a_bound(fw, dtype):
    def clipped(std):
        x = fw.array(np.clip(std * normal(300), -0.1, 0.3), dtype)
        return check(lambda x: fw.xp.clip(x, -0.1, 0.3), x)

    assert clipped(0.08).ok
    # Most values are then on a bound, which the dtype rounds to their other side.
    assert clipped(1).verdict != "wrong"
    assert check(lambda x: fw.xp.clip(x, -0.0625, 0.25), fw.array([0.25], dtype)).verdict == "kink"


def test_a_comparison_with_a_bound_that_float16_rounds_onto_the_values(fw):
    x = fw.array(np.maximum(0.08 * normal(300), -0.1), "float16")
    assert check(lambda x: fw.xp.where(x > -0.1, x, -0.1), x).ok


def test_a_corner_that_rounding_moves_a_little(fw):
    gate = fw.with_slope(
        lambda x: fw.xp.clip(x * (1 / 6) + 0.5, 0, 1),
        lambda x: fw.xp.where(abs(x) == 3, 1 / 12, (abs(x) < 3) / 6),
    )
    assert check(gate, fw.array([3.0, 1.0, -3.0])).verdict == "kink"


def test_close_to_a_corner_is_not_on_it(fw):
    x = fw.array([1 + 1e-5, 1 - 1e-5, 1e-12, 2.0])
    assert check(lambda x: fw.relu(x - 1) + abs(x), x).verdict == "ok"


@pytest.mark.sweep("fw", "mode")
@both_modes
@pytest.mark.parametrize(
    ("function", "at", "kind", "sides"),
    [
        (lambda xp, x: xp.floor(x) + x, 2.0, "jump", (1, 1)),
        (lambda xp, x: xp.sign(x), 0.0, "jump", (0, 0)),
        (lambda xp, x: xp.sqrt(x), 0.0, "edge", (math.nan, math.inf)),
        (lambda xp, x: xp.arccos(x / 4), 4.0, "edge", (-math.inf, math.nan)),
        (lambda xp, x: x**1.5, 0.0, "edge", (math.nan, 0)),
    ],
    ids=["floor", "sign", "sqrt", "arccos", "power"],
)
def test_other_ways_to_have_no_derivative(fw, function, at, kind, sides, mode):
    report = check(lambda x: function(fw.xp, x), fw.array([1.3, at, 0.7]), mode=mode)
    assert report.verdict == "kink", str(report)
    (kink,) = report.kinks
    assert (kink.index, kink.kind) == ((1,), kind)
    assert (kink.left, kink.right) == pytest.approx(sides, abs=1e-2, nan_ok=True)


@both_modes
def test_nan_is_never_defensible(fw, mode):
    report = check(lambda x: fw.xp.sqrt((x * x).sum(1)), fw.array([[1, 2], [0, 0]]), mode=mode)
    (mismatch,) = report.mismatches
    assert (mismatch.index[0], mismatch.pattern) == (1, "nonfinite")


def test_a_nan_from_the_branch_not_taken(fw):
    report = check(lambda x: fw.xp.where(x > 0, fw.xp.sqrt(x), 0.0), fw.array([4.0, -1.0]))
    assert (report.mismatches[0].index, report.mismatches[0].measured) == ((1,), 0)


@pytest.mark.sweep("ties", "mode")
@both_modes
@pytest.mark.parametrize("ties", [2, 3, 7, 99])
@pytest.mark.parametrize("name", ["sort", "middle", "max"])
def test_ties(fw, name, ties, mode):
    functions = {"sort": fw.sort, "middle": lambda x: fw.sort(x)[ties // 2], "max": fw.xp.max}
    report = check(functions[name], fw.array([0.5] * ties), mode=mode)
    assert report.verdict == "kink", str(report)


@pytest.mark.parametrize("share", [0.0, 1.0])
@pytest.mark.parametrize("weight", [1.0, 2.0])
def test_tied_arguments_must_share_the_whole_gradient(fw, share, weight):
    def backward(g, a, b):
        return tuple(g * ((p > q) + share * (p == q)) for p, q in [(a, b), (b, a)])

    larger = fw.with_backward(fw.xp.maximum, backward)
    a, b = fw.array([0.5, 2.0, 3.0]), fw.array([1.0, 2.0 / weight, 1.0])
    report = check(lambda a, b: larger(a, weight * b), a, b)
    assert [(m.argnum, m.index, m.pattern) for m in report.mismatches] == [
        (0, (1,), "tie"),
        (1, (1,), "tie"),
    ]


def test_every_maximum_given_the_whole_gradient(fw):
    greedy = fw.with_backward(fw.xp.max, lambda g, x: g * (x == x.max()))
    assert check(greedy, fw.array([0.0] * 50 + [-1.0] * 50)).mismatches[0].pattern == "tie"


@pytest.mark.sweep("fw", "seed")
@pytest.mark.parametrize("seed", range(3))
def test_a_network_on_padding_with_zero_biases(fw, seed):
    def network(layers, x):
        for weight, bias in layers:
            x = fw.relu(x @ weight + bias)
        return x.sum()

    layers = [(fw.array(normal(8, 8, seed=seed + i)), fw.array(np.zeros(8))) for i in range(6)]
    x = normal(4, 8, seed=seed)
    x[2:] = 0
    report = check(network, layers, fw.array(x))
    assert report.verdict == "kink", str(report)


@pytest.mark.sweep("fw")
def test_a_kink_in_the_first_derivative_shows_at_the_second_order(fw):
    x = fw.array([0.0, 1.0])
    assert check(lambda x: fw.relu(x) ** 2, x).verdict == "ok"
    assert check(lambda x: fw.relu(x) ** 2, x, order=2).verdict == "kink"
    assert check(fw.relu, x, order=2).verdict == "kink"
