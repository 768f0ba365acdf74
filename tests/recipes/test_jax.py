import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

from edgewise.recipes.jax import (
    batch_norm,
    clip,
    linear,
    map_by_name,
    scale_by_distance_over_gradients,
)

FLOATS = [jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64]


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.sweep("batch")
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("batch", [(), (3,), (2, 1, 3)])
def test_linear_derivatives(x64, rng, batch, bias):
    inputs = [rng.normal(size=shape) for shape in [(*batch, 4), (5, 4), (5,)][: 2 + bias]]
    assert_allclose(linear(*inputs), inputs[0] @ inputs[1].T + (inputs[2] if bias else 0))
    check_grads(jax.jit(linear), inputs, order=2, modes=["fwd", "rev"])


def test_linear_forward_over_forward():
    square = lambda s: linear(s[None], s[None, None]).sum()  # noqa: E731
    assert jax.jacfwd(jax.jacfwd(square))(jnp.float32(3)) == 2


@pytest.mark.parametrize("x_dtype", [jnp.int32, jnp.bfloat16, jnp.float32])
def test_linear_with_mixed_dtypes(x_dtype):
    x, weight, bias = jnp.ones((2, 4), x_dtype), jnp.ones((5, 4), jnp.bfloat16), jnp.ones(5)
    per_example = jax.vmap(jax.grad(lambda *a: linear(*a).sum(), (1, 2)), (0, None, None))
    grad_weight, grad_bias = per_example(x, weight, bias)
    assert_array_equal(grad_weight, jnp.ones((2, 5, 4), jnp.bfloat16), strict=True)
    assert_array_equal(grad_bias, jnp.ones((2, 5)), strict=True)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [([(2, 4), (4, 5)], r"\(2, 4\) and \(4, 5\)"), ([(2, 4), (5, 4), (2, 5)], "bias must")],
)
def test_linear_names_a_wrong_shape(shapes, message):
    with pytest.raises(ValueError, match=message):
        linear(*map(jnp.ones, shapes))


@pytest.mark.sweep("dtype", "jacobian")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("at_bounds", [0.0, 0.25, 1.0])
@pytest.mark.parametrize("jacobian", [jax.jacrev, jax.jacfwd])
def test_clip_derivative(x64, jacobian, at_bounds, dtype):
    # Neither bound is exact in binary, so each must be rounded as x was.
    x = jnp.array([-1.0, 0.1, 0.5, 0.7, 2.0], dtype)
    assert_array_equal(clip(x, 0.1, 0.7, at_bounds=at_bounds), x.clip(0.1, 0.7), strict=True)
    derivatives = jax.jit(jacobian(clip))(x, 0.1, 0.7, at_bounds=at_bounds).diagonal()
    assert derivatives.tolist() == [0, at_bounds, 1, at_bounds, 0]


def test_clip_gives_the_rest_of_the_gradient_to_the_bound():
    x = jnp.array([-1.0, 0.0, 0.5, 1.0, 1.0, 2.0])
    gradient = jax.grad(lambda bounds: clip(x, *bounds, at_bounds=0.25).sum())((0.0, 1.0))
    assert gradient == (1.75, 2.5)


def test_clip_keeps_special_values():
    x = jnp.array([math.nan, math.inf, -math.inf, 0.0])
    assert_array_equal(clip(x, 0.0, math.inf, at_bounds=0.0), jnp.maximum(x, 0.0))
    assert jnp.isnan(clip(x, math.nan, 0.0)).all()
    assert clip(0.0, jnp.array(0.0), jnp.array(-1.0)) == -1
    assert_array_equal(clip(jnp.arange(4), 1, 2), jnp.array([1, 1, 2, 2]), strict=True)


def test_clip_refuses_bad_arguments():
    with pytest.raises(ValueError, match="low must not exceed high"):
        clip(1.0, 1.0, 0.0)
    with pytest.raises(ValueError, match="at_bounds"):
        clip(1.0, 0.0, 1.0, at_bounds=2.0)
    with pytest.raises(TypeError, match=r"math\.inf"):
        clip(1.0, 0.0, None)


@pytest.mark.sweep("axis", "statistics_dtype", keep=2)
@pytest.mark.parametrize("x_dtype", FLOATS)
@pytest.mark.parametrize("statistics_dtype", FLOATS)
@pytest.mark.parametrize("axis", [0, -1])
def test_batch_norm_rounds_once(x64, rng, axis, statistics_dtype, x_dtype):
    x = (100 + rng.normal(size=(3, 4, 5))).astype(x_dtype)
    statistics = [(s + rng.random(x.shape[axis])).astype(statistics_dtype) for s in (100, 1, 0, 1)]
    mean, variance, offset, scale = (s.astype(float) for s in statistics)
    exact = (np.moveaxis(x.astype(float), axis, -1) - mean) / np.sqrt(variance + 1e-3)
    exact = np.moveaxis(exact * scale + offset, -1, axis)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        y = batch_norm(x, *statistics[:2], axis, *statistics[2:])
    assert y.dtype == x_dtype
    tolerance = 1e-12 if x_dtype == jnp.float64 else 1e-6
    rtol = max(float(jnp.finfo(x_dtype).eps), tolerance)
    assert_allclose(y.astype(float), exact, rtol=rtol, atol=tolerance)


def test_batch_norm_does_not_overflow_in_float16():
    x, mean, variance = (jnp.array([value], jnp.float16) for value in (6e4, -6e4, 1e4))
    assert batch_norm(x, mean, variance, 0).item() == 1200


def test_batch_norm_refuses_bad_arguments():
    x, ones = jnp.ones((2, 3)), jnp.ones(3)
    with pytest.raises(TypeError, match="floating-point"):
        batch_norm(x.astype(int), ones, ones, 1)
    with pytest.raises(ValueError, match="axis 2"):
        batch_norm(x, ones, ones, 2)
    with pytest.raises(ValueError, match=r"scale must have shape \(3,\)"):
        batch_norm(x, ones, ones, 1, scale=jnp.ones(2))


def test_map_by_name_ignores_order():
    def subtract(a, b):
        return a - b

    assert map_by_name(subtract, a=[3], b=[1]) == map_by_name(subtract, b=[1], a=[3]) == [2]
    with pytest.raises(TypeError, match="positional"):
        map_by_name(subtract, [3], [1])
    with pytest.raises(TypeError, match="'c'"):
        map_by_name(subtract, a=[3], c=[1])
    with pytest.raises(TypeError, match="at least one tree"):
        map_by_name(subtract)


@pytest.mark.parametrize("trees", [{"a": [1], "b": [[1]]}, {"b": [[1]], "a": [1]}])
def test_map_by_name_refuses_a_prefix_in_either_order(trees):
    with pytest.raises(ValueError, match="b is PyTreeDef"):
        map_by_name(lambda a, b: a, **trees)


def random_tree(rng, dtype=jnp.float32):
    shapes = {"matrix": (3, 2), "vector": (4,), "scalar": ()}
    return {name: jnp.asarray(rng.normal(size=shape), dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize("options", [{}, {"reps_rel": 0.1, "eps": 0.5, "global_scale": -2.0}])
def test_distance_over_gradients_matches_optax(rng, options):
    ours, theirs = (
        optax.chain(optax.clip(1.0), make(**options), optax.scale(-1))
        for make in (scale_by_distance_over_gradients, optax.scale_by_distance_over_gradients)
    )
    params = random_tree(rng)
    our_state, their_state = ours.init(params), theirs.init(params)
    for _ in range(30):
        grads = random_tree(rng)
        updates, our_state = ours.update(grads, our_state, params)
        expected, their_state = theirs.update(grads, their_state, params)
        for name in params:
            assert_allclose(updates[name].ravel(), expected[name].ravel(), rtol=1e-6)
        params = optax.apply_updates(params, updates)


@pytest.mark.sweep("dtype", keep=2)
@pytest.mark.parametrize("dtype", [*FLOATS, jnp.complex64])
def test_distance_over_gradients_keeps_shapes_and_dtypes(x64, rng, dtype):
    optimizer = scale_by_distance_over_gradients(0.1)
    params = random_tree(rng, dtype)
    # Their squares overflow float16.
    grads = jax.tree.map(lambda p: 1000 * p, params)

    def step(state, _):
        return optimizer.update(grads, state, params)[::-1]

    _, updates = jax.lax.scan(step, optimizer.init(params), length=2)
    for name, leaf in params.items():
        assert (updates[name].shape[1:], updates[name].dtype) == (leaf.shape, leaf.dtype)
        assert (jnp.real(updates[name] / leaf) > 0).all()


def test_distance_over_gradients_survives_donation_and_zero_gradients():
    optimizer = scale_by_distance_over_gradients()
    params = jnp.ones(3)
    state = optimizer.init(params)
    params = jax.jit(lambda p: p + 1, donate_argnums=0)(params)
    assert optimizer.update(jnp.zeros(3), state, params)[0].tolist() == [0, 0, 0]


def test_distance_over_gradients_needs_params():
    optimizer = scale_by_distance_over_gradients()
    with pytest.raises(ValueError, match="params is needed"):
        optimizer.update(jnp.ones(1), optimizer.init(jnp.ones(1)))
