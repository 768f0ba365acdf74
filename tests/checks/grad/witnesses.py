"""For each threshold, a program with a bug whose size can be set just beyond that threshold."""

import numpy as np
import torch

from tests.frameworks import FRAMEWORKS, check, normal

fw = FRAMEWORKS["torch"]


def scaled(factors, only_in=None):
    """The identity, whose rule multiplies by `factors`."""
    factors = torch.as_tensor(factors, dtype=torch.float64)
    return fw.with_slope(torch.clone, lambda x: factors if only_in in (None, x.dtype) else 1)


def jittery(size):
    """The identity with noise in its value, and a correct rule."""
    return fw.with_slope(lambda x: x + size * (1e15 * x).sin(), lambda x: 1)


def between(count, dtype="float64", low=1, high=2):
    return fw.array(np.linspace(low, high, count), dtype)


def a_factor(size):
    return check(scaled(1 + size), between(3))


def a_factor_after_a_solver(size):
    def square_root(x):
        y = x
        while (y * y - x).abs().max() > 1e-13:
            y = (y + x / y) / 2
        return scaled(1 + size)(y)

    return check(square_root, between(100, high=50))


def an_erratic_rule(size):
    return check(fw.with_slope(torch.clone, lambda x: 1 + size * (1e4 * x).sin()), between(100))


def a_derivative_of_a_constant(size):
    return check(fw.with_slope(torch.ones_like, lambda x: size), between(1))


def a_ripple_that_the_rule_has_not(size):
    rippled = fw.with_slope(lambda x: x + size * (x / size).sin() / 2, lambda x: 1)
    return check(rippled, between(1, low=1.3))


def a_derivative_borrowed_from_a_distance(size):
    """At the corner the rule claims 3, as it also does this far away."""

    def derivative(x):
        return (x > 1) + 2 * ((x - 1 - size).abs() < size / 2) + 3 * (x == 1)

    return check(fw.with_slope(lambda x: (x - 1).relu(), derivative), between(1))


def a_straight_through_rounding(size):
    return check(fw.with_slope(lambda x: (x / size).round() * size, lambda x: 1), between(1))


def a_factor_under_noise(size):
    return check(lambda x: scaled(1 + size)(jittery(1e-6)(x)), between(100))


def one_element_of_many(size):
    return check(scaled(1 + size * (np.arange(10_000) == 77)), between(10_000))


def one_element_beside_an_inexact_array(size):
    inexact, buggy = scaled(1 + 1e-5), scaled(1 + size * (np.arange(10_000) == 77))

    def solver(a, b):
        residual = a.detach().max()
        while residual > 1e-3:
            residual = residual / 2
        return inexact(a), buggy(b)

    return check(solver, between(10_000), between(10_000))


def one_corner_among_many(size):
    bend = torch.as_tensor(size * (np.arange(100) == 0))
    return check(lambda x: x + bend * (x - 1).abs(), between(100))


def a_factor_in_one_of_two_arrays(size):
    return check(lambda a, b: scaled(1 + 1.5e-4)(a) + b / 256 + size, between(100), between(100))


def noise(size):
    return check(jittery(size), between(100))


def a_tiny_element_of_few(size):
    derivatives = torch.as_tensor(np.where(np.arange(64) == 5, size, 1))
    return check(lambda x: scaled(1 + (derivatives < 1))(x) * derivatives, between(64))


def a_derivative_outside_a_corner(size):
    relu = fw.with_slope(torch.relu, lambda x: (x > 0) + (1 + size) * (x == 0).double())
    return check(relu, fw.array([0.0, 1.0], "float64"))


def shares_of_a_tie(size):
    def backward(grad, x):
        is_top = (x == x.max()).double()
        return grad * is_top / is_top.sum() * (1 + size * (is_top.sum() > 1))

    return check(fw.with_backward(torch.max, backward), fw.array([1.0, 1.0, 0.5], "float64"))


def another_value_after_an_upcast(size):
    def fn(x):
        return x * (1 + size * (x.dtype != torch.bfloat16))

    return check(fn, between(100, "bfloat16"))


def a_factor_in_float32(size):
    return check(scaled(1 + size, torch.float32), between(100, "float32"))


def a_factor_in_bfloat16(size):
    def fn(x):
        x = scaled(1 + size, torch.bfloat16)(x)
        for _ in range(6):
            x = x + x.sin() / 3
        return x

    return check(fn, fw.array(normal(1000), "bfloat16"))


def an_underflow(size):
    """The derivatives go up to `size`, and float16 has nothing between zero and 6e-8."""
    derivatives = torch.linspace(0, size, 100)
    return check(lambda x: (x.float() * derivatives).sum(), between(100, "float16"))


def a_rule_that_cancels(size):
    """The derivative is x, to which it adds a large number and takes it off again."""
    square = fw.with_slope(lambda x: x * x / 2, lambda x: (x + 2**24 * size) - 2**24 * size)
    return check(square, between(100, "float32"))


def a_built_in_rule_that_cancels(size):
    def fn(x):
        # Detached, the two terms cancel exactly. In the derivative they cancel after rounding.
        return (x - x) * (2**24 * size) + x

    return check(fn, between(100, "float32"))


def a_rule_that_cancels_in_a_steep_function(size):
    sine = fw.with_slope(lambda x: x.sin(), lambda x: (x.cos() + 2**20) - 2**20)
    return check(sine, between(100, "float32", 1 / size, 2 / size))


def a_rule_that_cancels_beside_a_large_result(size):
    fn = fw.with_slope(lambda x: x * x / 2 + 1 / size, lambda x: (x + 2**20) - 2**20)
    return check(fn, between(100, "float32"))
