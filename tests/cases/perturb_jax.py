"""JAX programs whose jitted result a debug print does, or does not, change."""

from tests.cases.casebook import case


@case("jax", "changes", source="jax-ml/jax#26370", mechanism="fma")
def product_rounded_before_add():
    """Printing a product rounds it, where a fused multiply-add would not: 1.5e-08 becomes 0."""
    import jax
    import jax.numpy as jnp

    def fn(a, b, c):
        product = a * b
        jax.debug.print("product {}", product)  # <- here
        return product + c

    def plain(a, b, c):
        return a * b + c

    fn.plain = plain
    return fn, (jnp.float32(0.1), jnp.float32(10.0), jnp.float32(-1.0))


@case("jax", "changes", mechanism="fma")
def row_sums_of_products():
    """Short row sums accumulate unrounded products until a callback asks to see them."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    def fn(a, b):
        terms = a * b
        jax.debug.callback(lambda value: print("terms", value.shape), terms)  # <- here
        return terms.sum(axis=1)

    def plain(a, b):
        return (a * b).sum(axis=1)

    fn.plain = plain
    a, b = np.random.default_rng(0).normal(size=(2, 8, 24))
    return fn, (jnp.asarray(a, jnp.float32), jnp.asarray(b, jnp.float32))


@case("jax", "changes", mechanism="reciprocal")
def inf_appears_when_printed():
    """41 * (1 / 41) is just under 1 but 41 / 41 is 1, so the print makes a logarithm infinite."""
    import jax
    import jax.numpy as jnp

    def fn(x):
        peak = x.max()
        jax.debug.print("peak {}", peak)  # <- here
        return jnp.log1p(-(x / peak))

    def plain(x):
        return jnp.log1p(-(x / x.max()))

    fn.plain = plain
    return fn, (jnp.array([41.0, 7.0, 3.0], jnp.float32),)


@case("jax", "changes", mechanism="reciprocal")
def bin_index_flips():
    """Printing a scalar argument restores a true division and moves values to the next bin."""
    import jax
    import jax.numpy as jnp

    def fn(x, width):
        jax.debug.print("x {}", x)
        jax.debug.print("width {}", width)  # <- here
        return jnp.floor(x / width).astype(jnp.int32)

    def plain(x, width):
        return jnp.floor(x / width).astype(jnp.int32)

    fn.plain = plain
    return fn, (jnp.array([41.0, 82.0, 100.0], jnp.float32), jnp.float32(41.0))


@case("jax", "changes", mechanism="reciprocal")
def half_precision_inf_vanishes():
    """The reciprocal of a tiny float16 total overflows; with the print it is never formed."""
    import jax
    import jax.numpy as jnp

    def fn(weights):
        total = weights.sum()
        jax.debug.print("total {}", total)  # <- here
        return weights / total

    def plain(weights):
        return weights / weights.sum()

    fn.plain = plain
    return fn, (jnp.array([2e-6, 3e-6, 5e-6], jnp.float16),)


@case("jax", "changes", mechanism="rsqrt")
def either_print_is_enough():
    """Two prints read the same square root: each alone changes the result, so removing one is no
    cure."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    def fn(x, variance):
        scale = jnp.sqrt(variance)
        jax.debug.print("smallest {}", scale.min())  # <- here
        jax.debug.print("largest {}", scale.max())  # <- here
        return x / scale

    def plain(x, variance):
        return x / jnp.sqrt(variance)

    fn.plain = plain
    x, variance = np.random.default_rng(2).uniform(0.5, 2.0, size=(2, 32))
    return fn, (jnp.asarray(x, jnp.float32), jnp.asarray(variance, jnp.float32))


@case("jax", "changes", mechanism="loop_inlining")
def message_keeps_a_loop_alive():
    """A print of no value keeps a one-step scan from being inlined, so log(exp(x)) overflows."""
    import jax
    import jax.numpy as jnp

    def fn(x):
        def layer(h, _):
            jax.debug.print("in the layer")  # <- here
            return jnp.exp(h), None

        return jnp.log(jax.lax.scan(layer, x, length=1)[0])

    def plain(x):
        return jnp.log(jax.lax.scan(lambda h, _: (jnp.exp(h), None), x, length=1)[0])

    fn.plain = plain
    return fn, (jnp.array([1.0, 100.0], jnp.float32),)


@case("jax", "changes", mechanism="library_fusion")
def large_sum_of_tanh():
    """A large reduction takes tanh into a library kernel with it, unless the activations are
    watched."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    def fn(x):
        activations = jnp.tanh(x)
        jax.debug.print("first {}", activations[0, 0])  # <- here
        return activations.sum(axis=1)

    def plain(x):
        return jnp.tanh(x).sum(axis=1)

    fn.plain = plain
    return fn, (jnp.asarray(np.random.default_rng(3).normal(size=(200, 300)), jnp.float32),)


@case("jax", "changes", mechanism="rsqrt")
def argmax_flips_under_vmap():
    """Scores that tie exactly with the print do not tie without it, so argmax picks other
    winners."""
    import jax
    import jax.numpy as jnp

    def fn(dots, squared_norms):
        def best(dot, squared_norm):
            norm = jnp.sqrt(squared_norm)
            jax.debug.print("norm {}", norm)  # <- here
            return jnp.argmax(dot / norm)

        return jax.vmap(best)(dots, squared_norms)

    def plain(dots, squared_norms):
        return jax.vmap(lambda dot, squared: jnp.argmax(dot / jnp.sqrt(squared)))(
            dots, squared_norms
        )

    fn.plain = plain
    dots = jnp.arange(41.0, 65.0, dtype=jnp.float32).reshape(4, 6).T
    return fn, (dots, dots * dots)


@case("jax", "changes", mechanism="rsqrt")
def training_run_drifts():
    """Logging the loss of an RMSProp run is harmless; logging its denominator changes the final
    loss."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    def loss(weights, x, y):
        return ((jnp.tanh(x @ weights[0]) @ weights[1] - y) ** 2).mean()

    def fn(weights, x, y):
        def step(carry, _):
            weights, moments = carry
            value, grads = jax.value_and_grad(loss)(weights, x, y)
            jax.debug.callback(lambda value: None, value)
            moments = [0.9 * m + 0.1 * g * g for m, g in zip(moments, grads, strict=True)]
            scales = [jnp.sqrt(m + 1e-8) for m in moments]
            jax.debug.callback(lambda value: None, scales[0].min())  # <- here
            return (
                [w - 0.05 * g / s for w, g, s in zip(weights, grads, scales, strict=True)],
                moments,
            ), None

        start = (weights, [jnp.zeros_like(w) for w in weights])
        return loss(jax.lax.scan(step, start, length=500)[0][0], x, y)

    def plain(weights, x, y):
        def step(carry, _):
            weights, moments = carry
            _, grads = jax.value_and_grad(loss)(weights, x, y)
            moments = [0.9 * m + 0.1 * g * g for m, g in zip(moments, grads, strict=True)]
            scales = [jnp.sqrt(m + 1e-8) for m in moments]
            return (
                [w - 0.05 * g / s for w, g, s in zip(weights, grads, scales, strict=True)],
                moments,
            ), None

        start = (weights, [jnp.zeros_like(w) for w in weights])
        return loss(jax.lax.scan(step, start, length=500)[0][0], x, y)

    fn.plain = plain
    rng = np.random.default_rng(5)
    w1, w2, x, y = (
        jnp.asarray(rng.normal(size=s), jnp.float32) for s in [(4, 16), (16, 1), (32, 4), (32, 1)]
    )
    return fn, ([0.5 * w1, 0.5 * w2], x, y)


@case("jax", "unchanged", source="jax-ml/jax#38099", mechanism="algebraic")
def printed_inf_is_never_used():
    """The print shows inf, yet the result is 100 either way: log(exp(x)) is rewritten to x
    regardless."""
    import jax
    import jax.numpy as jnp

    def fn(x):
        grown = jnp.exp(x)
        jax.debug.print("grown {}", grown)
        return jnp.log(grown)

    def plain(x):
        return jnp.log(jnp.exp(x))

    fn.plain = plain
    return fn, (jnp.float32(100.0),)


@case("jax", "unchanged", source="jax-ml/jax#23007", mechanism="excess_precision")
def printed_bfloat16_is_a_rounded_copy():
    """The print shows 1.125 from a second multiply; the result keeps the unrounded 1.12890625."""
    import jax
    import jax.numpy as jnp

    def fn(a, b):
        product = a * b
        jax.debug.print("product {}", product)
        return product.astype(jnp.float32)

    def plain(a, b):
        return (a * b).astype(jnp.float32)

    fn.plain = plain
    return fn, (
        jnp.array([1.0625, 1.1875], jnp.bfloat16),
        jnp.array([1.0625, 1.3125], jnp.bfloat16),
    )


@case("jax", "unchanged", mechanism="none")
def prints_at_the_edges():
    """Printing an array argument and the result leaves the multiply-add between them fused."""
    import jax
    import jax.numpy as jnp

    def fn(a, b, c):
        jax.debug.print("a {}", a, ordered=True)
        out = a * b + c
        jax.debug.print("out {}", out, ordered=True)
        return out

    def plain(a, b, c):
        return a * b + c

    fn.plain = plain
    a = jnp.array([0.1, 0.3, 0.7], jnp.float32)
    return fn, (a, a, -(a * a))
