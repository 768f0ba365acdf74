"""Wrong rules of JAX: under transformations, and behind the wrappers of libraries."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from tests.checks.grad.small_functions import network, paths, weights
from tests.frameworks import FRAMEWORKS, check

fw = FRAMEWORKS["jax"]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def scaled(factor, params, x):
    return factor * params["gain"] * x


def scaled_backward(factor, saved, grad):
    params, x = saved
    return {"gain": grad * x}, factor * grad * params["gain"]


scaled.defvjp(lambda factor, params, x: (scaled(factor, params, x), (params, x)), scaled_backward)


@jax.custom_jvp
def soft_sign(x):
    return x / (1 + abs(x))


@soft_sign.defjvp
def soft_sign_jvp(primals, tangents):
    return soft_sign(*primals), -tangents[0] / (1 + abs(primals[0])) ** 2


def in_a_scan(f):
    return lambda x: jax.lax.scan(lambda h, _: (h + f(h) / 40, None), x, length=40)[0]


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": jax.vmap,
    "scan": in_a_scan,
    "cond": lambda f: lambda x: jax.lax.cond(x.sum() < 1e9, f, jnp.sin, x),
}


SOFT_SIGN = [("def soft_sign_jvp(primals, tangents):", "x", "sign")]


def named(report):
    return [(own.rule.source, own.path, own.pattern) for own in report.rule_mismatches]


@pytest.mark.sweep("wrapper")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_custom_vjp_is_named_through_what_wraps_it(wrapper):
    layer = WRAPPERS[wrapper](lambda x: scaled(2.0, {"gain": jnp.cos(x)}, x))
    report = check(jax.jit(network(fw, {5: layer})), weights(fw))
    rule = "def scaled_backward(factor, saved, grad):"
    assert named(report) == [(rule, "params['gain']", "factor")]
    assert paths(report.checked) == [6, 7]


@pytest.mark.sweep("wrapper")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_custom_jvp_is_named_through_what_wraps_it(wrapper):
    report = check(jax.jit(network(fw, {5: WRAPPERS[wrapper](soft_sign)})), weights(fw))
    assert named(report) == SOFT_SIGN


def test_the_function_given_to_custom_gradient_is_named():
    @jax.custom_gradient
    def square(x):
        def square_backward(grad):
            return grad * x

        return x * x, square_backward

    (rule,) = check(network(fw, {5: square}), weights(fw)).wrong_rules
    assert rule.filename == __file__
    assert "square" in rule.source


def test_the_rule_given_to_equinox_is_named_and_not_its_wrapper():
    equinox = pytest.importorskip("equinox")

    @equinox.filter_custom_vjp
    def square(x):
        return x * x

    @square.def_bwd
    def square_backward(x, grad, *_):
        return grad * x

    square.def_fwd(lambda _, x: (x * x, x))
    (rule,) = check(network(fw, {5: square}), weights(fw)).wrong_rules
    assert rule.source.startswith("def square_backward")


def test_a_rule_inside_the_function_of_another_is_replaced_by_that():
    outer = fw.with_backward(soft_sign, lambda grad, x: grad)
    (rule,) = check(network(fw, {5: outer}), weights(fw)).wrong_rules
    assert "pull_back" in rule.source


def test_a_result_that_the_model_does_not_use_needs_no_derivative():
    with_total = jax.custom_vjp(lambda x: (x * 1, x.sum()))
    with_total.defvjp(lambda x: (with_total(x), None), lambda _, grads: grads[:1])
    at = {5: lambda x: with_total(x)[0], 6: soft_sign}
    assert named(check(network(fw, at), weights(fw))) == SOFT_SIGN


def test_a_correct_rule_is_not_named_for_the_rounding_of_its_constants_to_16_bits():
    cubic = fw.with_backward(lambda x: x + 0.044715 * x**3, lambda g, x: g + g * 0.134145 * x**2)
    at = {3: lambda x: cubic(9 * x) / 9, 4: soft_sign}
    report = check(jax.jit(network(fw, at, "float16")), weights(fw, "float16", count=5))
    assert named(report) == SOFT_SIGN


def test_a_function_that_branches_in_python():
    at = {5: lambda x: soft_sign(x) if x.sum() < 1e9 else x}
    report = check(network(fw, at), weights(fw))
    assert named(report) == SOFT_SIGN
