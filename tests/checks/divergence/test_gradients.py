"""How the gradients of two programs are paired and compared."""

import jax.numpy as jnp
import pytest
import torch

from edgewise import find_divergence
from tests.checks.divergence.answers import (
    assert_different,
    assert_pattern,
    assert_same,
    assert_unchecked,
    normal,
)

X = normal(6, 8)


def test_a_softmax_backward_that_a_plain_sum_would_not_show(fw):
    def softmax(x):
        return fw.xp.exp(x) / fw.xp.exp(x).sum(-1)[:, None]

    too_large = fw.with_backward(lambda x: x * 1, lambda g, x: 5 * g)
    x = fw.array(X.tolist())
    report = find_divergence(softmax, lambda x: softmax(too_large(x)), x, grad=True)
    assert_pattern(report, "5 times the reference")


def test_a_port_gets_the_same_cotangent():
    x = X.clone().requires_grad_()
    own = [jnp.asarray(X.tolist())]
    assert_same(
        find_divergence(torch.sin, lambda x: jnp.sin(x).T, x, candidate_args=own, grad=True)
    )


def test_the_wrong_one_of_two_equal_arrays_is_detached():
    a, b = X.clone().requires_grad_(), X.clone().requires_grad_()
    pair = lambda a, b: a * b.detach(), lambda a, b: a.detach() * b
    assert_different(find_divergence(*pair, a, b, grad=True))
    assert_different(find_divergence(torch.sin, lambda x: x.sin().detach(), a, grad=True))


def affine(gain, bias, is_swapped):
    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gain, bias):
            return X * gain + bias

        @staticmethod
        def backward(ctx, g):
            return ((g * X).sum(0), g.sum(0))[:: -1 if is_swapped else 1]

    return Affine.apply(gain, bias).tanh().sum()


@pytest.mark.parametrize("is_fresh", [False, True])
def test_gradients_are_paired_by_their_weights_and_not_by_their_values(is_fresh):
    values = (torch.ones(8), torch.zeros(8)) if is_fresh else X[:2]
    weight, bias, gamma, beta = (x.clone().requires_grad_() for x in (*values, *values))

    def compare(is_swapped):
        pair = lambda: affine(weight, bias, False), lambda: affine(gamma, beta, is_swapped)
        return find_divergence(*pair, grad=True)

    assert_same(compare(False))
    assert_different(compare(True))


def test_weights_that_are_all_alike_cannot_be_told_apart():
    first, second, one, other = (torch.zeros(8, requires_grad=True) for _ in range(4))

    def reference():
        return (X + first).sin() * (X + second).exp()

    assert_same(find_divergence(reference, lambda: (X + one).sin() * (X + other).exp(), grad=True))
    report = find_divergence(reference, lambda: (X + other).exp() * (X + one).sin(), grad=True)
    assert_unchecked(report, "paired in order")


def test_a_fused_gradient_in_the_wrong_order_is_a_difference():
    class Halves(torch.autograd.Function):
        forward = staticmethod(lambda ctx, w: w * 1)
        backward = staticmethod(lambda ctx, grad: grad.roll(3, 0))

    parts = [part.clone().requires_grad_() for part in X.chunk(2)]

    def fused(w):
        a, b = Halves.apply(w).chunk(2)
        return a.sin() * b

    own = [X.clone().requires_grad_()]
    report = find_divergence(
        lambda w: w[0].sin() * w[1], fused, parts, candidate_args=own, grad=True
    )
    assert_different(report)


def test_a_gradient_that_one_side_does_not_compute():
    w, x = X.clone().requires_grad_(), normal(6, 8, seed=1)
    own = [jnp.asarray(array.tolist()) for array in (w, x)]
    # Nobody asked for that of the input, which JAX computes all the same.
    assert_same(find_divergence(torch.mul, jnp.multiply, w, x, candidate_args=own, grad=True))
    x.requires_grad_()
    report = find_divergence(
        torch.mul, lambda x: own[0] * x, w, x, candidate_args=own[1:], grad=True
    )
    assert_unchecked(report, "the gradient of argument 0: only the reference computes it")


def test_a_gradient_that_should_be_zero_is_no_difference():
    x, shift = normal(4, 9).requires_grad_(), normal(4, 1, seed=1).requires_grad_()

    def by_hand(x, shift):
        raised = (x + shift).exp()
        return (raised / raised.sum(-1, True)).square()

    pair = lambda x, shift: (x + shift).softmax(-1) ** 2, by_hand
    assert_same(find_divergence(*pair, x, shift, grad=True))


def test_a_gradient_that_one_side_does_not_get_is_a_difference():
    x, w = normal(9).requires_grad_(), normal(9, seed=1).requires_grad_()
    report = find_divergence(lambda x, w: x * w, lambda x, w: x * w.detach(), x, w, grad=True)
    assert (report.verdict, report.gap.output) == ("different", "the gradient of argument 1")


def test_a_transposed_gradient_is_not_taken_for_another_layout():
    class Transposed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, w: w * 1)
        backward = staticmethod(lambda ctx, grad: grad.T)

    x, w = normal(5, 5), normal(5, 5, seed=1).requires_grad_()
    report = find_divergence(
        lambda w: (x @ w).sin(), lambda w: (x @ Transposed.apply(w)).sin(), w, grad=True
    )
    assert_different(report)


def test_the_gradients_of_fused_and_of_separate_weights_are_compared():
    x, parts = normal(5, 4), [normal(3, 4, seed=i).requires_grad_() for i in (1, 2)]
    fused = [torch.cat(parts).detach().requires_grad_()]

    def separate(parts):
        return (x @ parts[0].T) * (x @ parts[1].T)

    def joined(w, cut=lambda b: b):
        a, b = (x @ w.T).chunk(2, 1)
        return a * cut(b)

    assert_same(find_divergence(separate, joined, parts, candidate_args=fused, grad=True))
    report = find_divergence(
        separate, joined, parts, candidate_args=[*fused, torch.detach], grad=True
    )
    assert_different(report)
