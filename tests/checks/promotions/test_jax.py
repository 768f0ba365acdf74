"""What is particular to JAX: transformations, custom rules, Flax Linen and callbacks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from edgewise import find_promotions
from tests.cases.casebook import marked_lines
from tests.checks.promotions.answers import DOWNCAST, UPCAST, found_in
from tests.core.diagnostics import lines_of


def test_a_join_that_is_given_a_dtype():
    def fn(h, w):
        return jnp.array([h, w], jnp.float32), jnp.stack([h, w], dtype=jnp.float32)

    assert found_in(fn, jnp.ones(2, "bfloat16"), jnp.ones(2)) == []


def test_a_scatter_that_rounds_its_update():
    h, w = jnp.ones((2, 3), "bfloat16"), jnp.ones(3)
    with pytest.warns(FutureWarning):
        assert found_in(lambda h, w: h.at[0].set(w), h, w) == DOWNCAST


def upcasting(x):
    return (x * jnp.ones(())).astype(x.dtype)  # <- here


def with_jvp(x):
    rule = jax.custom_jvp(lambda x: x)
    rule.defjvps(lambda tangent, y, x: tangent * upcasting(x))
    return jax.grad(lambda x: rule(x).sum())(x)


def with_vjp(x, backward=upcasting):
    rule = jax.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (x, None), lambda _, grad: (backward(grad),))
    return jax.grad(lambda x: rule(x).sum())(x)


JAX_WRAPPERS = {
    "jit": jax.jit(jax.jit(upcasting)),
    "scan": lambda x: jax.lax.scan(lambda h, _: (upcasting(h), None), x, length=3),
    "while": lambda x: jax.lax.while_loop(lambda h: h[0] < 0, upcasting, x),
    "branch not taken": lambda x: jax.lax.cond(x[0] < 0, upcasting, abs, x),
    "vmap": jax.vmap(upcasting),
    "checkpoint": jax.grad(lambda x: jax.checkpoint(upcasting)(x).sum()),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "custom_vjp in jit": jax.jit(with_vjp),
    "jit in custom_vjp": partial(with_vjp, backward=jax.jit(upcasting)),
    "custom_vjp in scan": lambda x: jax.lax.scan(lambda h, _: (with_vjp(h), None), x, length=2),
    "python if": lambda x: upcasting(x) if x[0] > 0 else x,
    "donated": jax.jit(upcasting, donate_argnums=0),
}


@pytest.mark.parametrize("name", JAX_WRAPPERS)
def test_jax_sees_through(name):
    x = jnp.ones(2, "bfloat16")
    assert lines_of(*find_promotions(JAX_WRAPPERS[name], x).promotions) == marked_lines(upcasting)
    assert not x.is_deleted()


def test_a_backward_rule_may_cast_and_call_a_built_in_derivative():
    backward = jax.grad(lambda x: jnp.sin(x.astype("float32")).sum())
    assert find_promotions(partial(with_vjp, backward=backward), jnp.ones(2, "bfloat16")).ok


@pytest.mark.parametrize("dtype", [None, "bfloat16", "float32"])
@pytest.mark.parametrize("build", [linen.LayerNorm, partial(linen.Dense, 2)])
def test_a_linen_layer_is_found_only_if_it_was_given_no_dtype(build, dtype):
    layer, x = build(dtype=dtype), jnp.ones((2, 3), "bfloat16")
    assert found_in(layer.apply, layer.init(jax.random.key(0), x), x) == ([] if dtype else UPCAST)


def test_a_callback_is_listed_as_unchecked():
    report = find_promotions(lambda x: jax.pure_callback(np.sin, x, x), jnp.ones(2))
    assert (report.ok, report.promotions) == (False, ())
    assert "pure_callback" in report.unchecked[0].what


@pytest.mark.parametrize("name", ["erfcx", "fresnel", "hyp1f1", "wofz"])
def test_what_a_function_of_jax_converts_for_itself_is_no_promotion(name):
    function, x = getattr(jax.scipy.special, name), jnp.array([0.5, 1.5], "bfloat16")
    args = [x] * (3 if name == "hyp1f1" else 1)
    assert found_in(function, *args) == found_in(lambda *args: function(*args), *args) == []


@pytest.mark.parametrize("function", [jnp.add, jax.scipy.special.xlogy, jax.nn.leaky_relu])
def test_a_function_of_jax_given_directly_is_found_at_the_line_that_asked(function):
    report = find_promotions(function, jnp.ones(2, "bfloat16"), jnp.ones(2))
    (promotion,) = report.promotions
    assert promotion.source.startswith("report = find_promotions(function")
