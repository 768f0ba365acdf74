"""JAX programs that promote a dtype by accident, and look-alikes that do not."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from tests.cases.casebook import case


@case("jax", "promotes", source="jax-ml/jax#2259", before="bfloat16", after="float32")
def numpy_scalar_scales_scores():
    """np.sqrt returns a NumPy scalar, which has a dtype of its own."""

    def fn(q, k):
        scores = q @ k.T
        scaled = scores / np.sqrt(q.shape[-1])  # <- here
        return jnp.tanh(scaled)

    return fn, (jnp.ones((3, 4), jnp.bfloat16), jnp.ones((5, 4), jnp.bfloat16))


@case("jax", "promotes", before="bfloat16", after="float32")
def default_dtype_causal_mask():
    """jnp.ones without a dtype makes a float32 mask."""

    def fn(scores):
        keep = jnp.tril(jnp.ones((3, 3)))
        penalty = (keep - 1.0) * 1e4
        masked = scores + penalty  # <- here
        return jax.nn.softmax(masked)

    return fn, (jnp.ones((3, 3), jnp.bfloat16),)


@case("jax", "promotes", before="float16", after="float32")
def where_with_numpy_fill():
    """The fill value of a where is a np.float32 rather than a Python float."""

    def fn(x):
        positive = x > 0
        filled = jnp.where(positive, x, np.float32(-1.0))  # <- here
        return filled.sum()

    return fn, (jnp.array([1.0, -2.0, 3.0], jnp.float16),)


@case("jax", "promotes", source="jax-ml/jax#11031", before="float32", after="float64", x64=True)
def numpy_float64_rate_under_x64():
    """With 64-bit types on, a rate computed by NumPy doubles the width of the step."""

    def fn(weights, grads):
        rate = 0.1 * np.cos(0.3)
        step = grads * rate  # <- here
        return weights - step.astype(weights.dtype)

    return fn, (jnp.ones(3, jnp.float32), jnp.ones(3, jnp.float32))


@case("jax", "promotes", source="jax-ml/jax#1815", before="int32", after="float16")
def token_count_becomes_half():
    """An int32 count is converted to float16, where 70000 is infinite."""

    def fn(losses, counts):
        total = losses.sum()
        tokens = counts.sum()
        return total / tokens  # <- here

    return fn, (jnp.array([3.0, 5.0], jnp.float16), jnp.array([30000, 40000], jnp.int32))


@case("jax", "promotes", before="int32", after="float32")
def true_division_of_ids():
    """Writing / for // turns ids into floats, which cannot hold 2**24 + 1."""

    def fn(ids):
        shifted = ids + 2
        halved = shifted / 2  # <- here
        return halved.astype(jnp.int32)

    return fn, (jnp.array([4, 2**25], jnp.int32),)


@case("jax", "promotes", source="google/flax#1776", before="bfloat16", after="float32")
def float32_weights_in_jitted_layer():
    """A matrix product with float32 weights lifts the activations inside a jitted layer."""

    @jax.jit
    def layer(params, x):
        hidden = x @ params["kernel"]  # <- here
        return jax.nn.relu(hidden)

    def fn(params, x):
        scaled = x * 2.0
        return layer(params, scaled)

    return fn, ({"kernel": jnp.ones((4, 2), jnp.float32)}, jnp.ones((3, 4), jnp.bfloat16))


@case("jax", "promotes", before="float32", after="bfloat16")
def weak_array_is_narrowed():
    """An array filled with a Python float is weakly typed, so it loses its float32 precision."""

    def fn(x):
        decay = jnp.full((3,), 0.999)
        squared = decay * decay
        return x * squared  # <- here

    return fn, (jnp.ones(3, jnp.bfloat16),)


@case("jax", "clean")
def python_scalars_adopt_bfloat16():
    """Python numbers take the dtype of the array, in arithmetic, where and clip."""

    def fn(x):
        scaled = x / math.sqrt(8)
        shifted = 1 + scaled**2
        gated = jnp.where(x > 0, shifted, 0.0)
        return jnp.clip(gated, 0, 6.0)

    return fn, (jnp.array([1.0, -2.0, 3.0], jnp.bfloat16),)


@case("jax", "clean")
def reductions_accumulate_in_float32():
    """mean, var and sum widen bfloat16 inside the library and narrow it again."""

    def fn(x):
        centre = jnp.mean(x, axis=-1, keepdims=True)
        spread = jnp.var(x, axis=-1, keepdims=True)
        normal = (x - centre) * jax.lax.rsqrt(spread + 1e-3)
        return jnp.sum(jax.nn.softmax(normal))

    return fn, (jnp.array([[1.0, 2.0, 4.0]], jnp.bfloat16),)


@case("jax", "clean")
def python_float_passed_through_jit():
    """A Python float stays weakly typed as an argument of jit and as a scan's first carry."""

    @jax.jit
    def shrink(x, rate):
        return x * (1 - rate)

    def fn(xs, rate):
        shrunk = shrink(xs, rate)
        total, _ = jax.lax.scan(lambda carry, x: (carry + x, None), 0.0, shrunk)
        return total

    return fn, (jnp.ones(3, jnp.bfloat16), 0.25)
