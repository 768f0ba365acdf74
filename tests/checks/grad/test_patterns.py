"""The pattern and the advice that a wrong derivative gets."""

import jax
import numpy as np
import pytest
import torch

from tests.frameworks import both_modes, check, normal


def add_bias(fw, reduce):
    return fw.with_backward(lambda x, bias: x + bias, lambda g, x, bias: (g, reduce(g)))


@pytest.mark.sweep("fw")
@pytest.mark.parametrize(
    ("reduce", "pattern", "words"),
    [
        (lambda g: g[0], "unsummed", "used in 5 elements"),
        (lambda g: g.mean(0), "factor", "broadcast 5 times"),
        (lambda g: 3 * g.sum(0), "factor", "3 times the true one"),
        (lambda g: -g.sum(0), "sign", "wrong sign"),
        (lambda g: 0 * g[0], "zeros", "zero for every element"),
        (lambda g: 5 + 0 * g[0], "ignored cotangent", "any cotangent"),
        (lambda g: g.clip(-1, 1).sum(0), "nonlinear", "clipping"),
    ],
)
def test_ways_to_get_a_bias_wrong(fw, reduce, pattern, words):
    report = check(add_bias(fw, reduce), fw.array(normal(5, 3)), fw.array(normal(3)))
    (mismatch,) = report.mismatches
    assert (mismatch.argnum, mismatch.pattern) == (1, pattern)
    assert words in mismatch.advice
    assert [array.argnum for array in report.checked] == [0]


def test_a_bug_with_no_pattern_is_given_none(fw):
    report = check(fw.with_slope(fw.xp.sin, fw.xp.tanh), fw.array(normal(9)))
    assert report.mismatches[0].pattern is None
    assert "def " in report.rules[0].source or "lambda" in report.rules[0].source


@pytest.mark.sweep("mode", "size")
@both_modes
@pytest.mark.parametrize("levels", [1, 256])
@pytest.mark.parametrize("size", [3, 3000])
def test_a_straight_through_estimator_points_to_its_line(fw, mode, levels, size):
    def quantized(x):
        shifted = x - fw.stop(x.max())
        weights = fw.xp.exp(shifted) / fw.xp.exp(shifted).sum()
        return x + fw.stop(fw.xp.round(x * levels) / levels - x), weights

    (mismatch,) = check(quantized, fw.array(normal(size)), mode=mode).mismatches
    assert (mismatch.pattern, mismatch.measured) == ("stop gradient", 0)
    assert mismatch.claimed == pytest.approx(1)
    assert [(line.filename, "round" in line.source) for line in mismatch.cuts] == [(__file__, True)]


def test_a_cut_inside_jit_and_scan():
    @jax.jit
    def fn(xs):
        return jax.lax.scan(lambda h, x: (x * jax.lax.stop_gradient(h), h), 1.5, xs)

    (mismatch,) = check(fn, jax.numpy.array([1.1, 1.2, 1.3])).mismatches
    assert "stop_gradient(h)" in mismatch.cuts[0].source


def test_a_cut_through_data():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    assert "x.data" in check(lambda x: x * x.data, x).mismatches[0].cuts[0].source


@pytest.mark.sweep("mode", "is_summed")
@both_modes
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("is_summed", [False, True])
def test_a_rule_with_a_wrong_path_for_one_dtype(fw, dtype, mode, is_summed):
    def derivative(x):
        return fw.xp.cos(x) * (2 if str(x.dtype).removeprefix("torch.") == dtype else 1)

    rule = fw.with_slope(fw.xp.sin, derivative)
    x = fw.array(normal(100), dtype)
    (mismatch,) = check(lambda x: rule(x).mean() if is_summed else rule(x), x, mode=mode).mismatches
    assert mismatch.pattern == "dtype"
    assert dtype in mismatch.advice
    assert mismatch.claimed == pytest.approx(2 * mismatch.measured, rel=0.02)


def test_a_rule_that_overflows_in_float16(fw):
    length = fw.with_slope(fw.xp.log, lambda x: x / (x * x))
    values = [3.0, 400.0, 2.0]
    assert check(length, fw.array(values)).verdict == "ok"
    (mismatch,) = check(length, fw.array(values, "float16")).mismatches
    assert (mismatch.pattern, mismatch.index, mismatch.claimed) == ("dtype", (1,), 0)


def test_one_element_that_is_wrong_in_float32_only(fw):
    flaw = np.ones(5000)
    flaw[-1] = 0

    def derivative(x):
        return fw.xp.cos(x) * (fw.constant(flaw) if "float32" in str(x.dtype) else 1)

    (mismatch,) = check(fw.with_slope(fw.xp.sin, derivative), fw.array(normal(5000))).mismatches
    assert (mismatch.pattern, mismatch.index) == ("dtype", (4999,))
