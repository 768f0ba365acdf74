"""JAX programs whose finite result is spoilt by rounding, and look-alikes where it is not."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.cases.casebook import case


def normal(seed, *shape, scale=1.0, offset=0.0, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).normal(offset, scale, shape), dtype)


def integers(seed, low, high, *shape):
    return jnp.asarray(np.random.default_rng(seed).integers(low, high, shape), jnp.int32)


@case("jax", "lossy", source="EleutherAI/gpt-neox#1003", grad=False)
def positions_counted_in_bfloat16():
    """Above 256 neighbouring positions share a number, although the angles are float32."""

    def fn(table, tokens, weight):
        embedded = table[tokens] * 0.5
        rates = jnp.exp(-jnp.arange(4, dtype=jnp.float32))
        positions = jnp.arange(len(tokens), dtype=embedded.dtype)  # <- here
        angles = positions[:, None].astype(jnp.float32) * rates
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)  # <- here
        hidden = embedded + waves.astype(embedded.dtype)
        return jax.nn.gelu(hidden @ weight)

    table, weight = (
        normal(0, 50, 8, dtype=jnp.bfloat16),
        normal(2, 8, 8, scale=0.35, dtype=jnp.bfloat16),
    )
    return fn, (table, integers(1, 0, 50, 2048), weight)


@case("jax", "lossy", source="pytorch/pytorch#40302", grad=False)
def variance_in_one_pass():
    """The mean square and the squared mean of air pressures agree in their first five digits."""

    def fn(pressures, gusts, weight):
        windiness = jnp.log1p(jnp.abs(gusts)).mean(-1)
        mean_square = jnp.mean(pressures**2, -1)  # <- here
        squared_mean = jnp.mean(pressures, -1) ** 2  # <- here
        variance = mean_square - squared_mean  # <- here
        spread = jnp.sqrt(jnp.maximum(variance, 0) + 1e-5)
        features = jnp.stack([spread, windiness], -1)
        return jax.nn.softplus(features @ weight)

    return fn, (
        normal(0, 12, 32, scale=2.0, offset=1013.0),
        normal(1, 12, 32),
        normal(2, 2, 4, scale=0.5),
    )


@case("jax", "lossy", grad=False)
def scan_carries_a_bfloat16_total():
    """The denominator of a linear attention stops growing once it is 256 times a term."""

    def fn(queries, keys, weight):
        query_features = jax.nn.sigmoid(queries @ weight)
        key_features = jax.nn.sigmoid(keys @ weight)

        def step(total, features):
            query, key = features
            total = total + key  # <- here
            return total, jnp.dot(query, total)

        _, denominators = jax.lax.scan(
            step, jnp.zeros_like(key_features[0]), (query_features, key_features)
        )
        counts = jnp.arange(1, len(keys) + 1)
        return denominators.astype(jnp.float32) / counts

    queries, keys = (normal(seed, 900, 4, dtype=jnp.bfloat16) for seed in (0, 1))
    return fn, (queries, keys, normal(2, 4, 4, scale=0.3, dtype=jnp.bfloat16))


@case("jax", "lossy", grad=False)
def state_space_gain_subtracts_one():
    """A zero-order hold takes exp(x) - 1 of a very short step."""

    def fn(log_rates, raw_steps, inputs, readout):
        rates = -jnp.exp(log_rates)
        steps = 1e-4 * jax.nn.softplus(raw_steps)
        exponents = steps[:, None] * rates
        decay = jnp.exp(exponents)  # <- here
        gain = (decay - 1) / rates  # <- here
        states = gain * inputs[:, None]
        return states @ readout

    return fn, (normal(0, 6, scale=0.5), normal(1, 20), normal(2, 20), normal(3, 6, 4))


@case("jax", "lossy", grad=False)
def ids_pass_through_a_float32_batch():
    """Ids above 2**24 are packed beside the float features, and come back as their neighbours."""

    def fn(ids, amounts, table, weight):
        scaled = jnp.log1p(jnp.abs(amounts))
        batch = jnp.concatenate([ids[:, None].astype(jnp.float32), scaled], -1)  # <- here
        buckets = batch[:, 0].astype(jnp.int32) % len(table)  # <- here
        dense = batch[:, 1:] @ weight
        hidden = table[buckets] + dense
        return jax.nn.silu(hidden)

    return fn, (
        integers(0, 2**25, 2**26, 24),
        normal(1, 24, 3),
        normal(2, 31, 6),
        normal(3, 3, 6, scale=0.5),
    )


@case("jax", "lossy", source="jax-ml/jax#34139", grad=True)
def slope_of_sinc_near_zero():
    """The value is right, but the two terms of the quotient rule all but cancel."""
    spacing, amplitudes = normal(1, 16, scale=0.1, offset=1.0), normal(2, 16, scale=0.2, offset=1.0)

    def fn(offsets):
        delays = offsets * spacing
        phases = jnp.pi * delays
        sines = jnp.sin(phases)  # <- here
        response = sines / phases  # <- here
        received = response * amplitudes
        return jnp.log1p(jnp.mean(received**2))

    return fn, (normal(0, 16, scale=3e-4, offset=1e-3),)


@case("jax", "lossy", grad=False)
def trend_by_normal_equations():
    """Calendar years are nearly parallel to the intercept, and the Gram matrix squares that."""

    def fn(years, rainfall, harvests):
        wetness = jnp.tanh(rainfall)
        targets = jnp.arcsinh(harvests)
        design = jnp.stack([jnp.ones_like(years), years, wetness], -1)
        gram = design.T @ design  # <- here
        moments = design.T @ targets  # <- here
        coefficients = jnp.linalg.solve(gram, moments)  # <- here
        per_decade = 10 * coefficients[1]
        return jnp.sinh(per_decade)

    years = normal(0, 40, scale=12.0, offset=2000.0)
    harvests = 0.05 * (years[:, None] - 2000) + normal(2, 40, 6, scale=0.3)
    return fn, (years, normal(1, 40), harvests)


@case("jax", "lossy", grad=False)
def log_of_one_minus_a_saturated_sigmoid():
    """A confident discriminator leaves only a few bits of 1 - p."""

    def fn(samples, w_hidden, w_out, importance):
        hidden = jnp.tanh(samples @ w_hidden)
        logits = hidden @ w_out + 13.0
        real = jax.nn.sigmoid(logits)  # <- here
        log_fake = jnp.log(1 - real)  # <- here
        shares = jax.nn.softmax(importance)
        return -log_fake * shares

    return fn, (
        normal(0, 24, 8),
        normal(1, 8, 8, scale=0.35),
        normal(2, 8, scale=0.4),
        normal(3, 24, scale=0.5),
    )


@case("jax", "sound", grad=True)
def eight_bfloat16_layers():
    """Every line rounds, forwards and backwards, and none of them matters much."""

    def fn(layers, inputs):
        hidden = inputs
        for weight, bias in layers:
            energy = jnp.mean(jnp.square(hidden.astype(jnp.float32)), -1, keepdims=True)
            normed = hidden * jax.lax.rsqrt(energy + 1e-6).astype(hidden.dtype)
            mixed = normed @ weight + bias
            hidden = hidden + jax.nn.gelu(mixed)
        return jnp.mean(jnp.square(hidden.astype(jnp.float32)))

    weights = normal(0, 8, 16, 16, scale=0.25, dtype=jnp.bfloat16)
    biases = normal(1, 8, 16, scale=0.1, dtype=jnp.bfloat16)
    return fn, (list(zip(weights, biases, strict=True)), normal(2, 8, 16, dtype=jnp.bfloat16))


@case("jax", "sound", grad=False)
def variance_in_two_passes():
    """The deviations carry the rounding of a large mean, but it drops out of their mean square."""

    def fn(pressures, gusts, weight):
        windiness = jnp.log1p(jnp.abs(gusts)).mean(-1)
        mean = jnp.mean(pressures, -1, keepdims=True)
        deviations = pressures - mean
        variance = jnp.mean(deviations**2, -1)
        spread = jnp.sqrt(variance + 1e-5)
        features = jnp.stack([spread, windiness], -1)
        return jax.nn.softplus(features @ weight)

    return fn, (
        normal(0, 12, 32, scale=2.0, offset=1013.0),
        normal(1, 12, 32),
        normal(2, 2, 4, scale=0.5),
    )


@case("jax", "sound", grad=False)
def dropout_with_a_fixed_key():
    """The mask is random, but it belongs to the key and not to the precision."""

    def fn(key, inputs, w_up, w_down):
        hidden = jax.nn.silu(inputs @ w_up)
        keep = jax.random.bernoulli(key, 0.75, hidden.shape)
        dropped = jnp.where(keep, hidden / 0.75, 0)
        projected = dropped @ w_down
        summed = inputs + projected
        return jnp.tanh(summed)

    w_up = normal(1, 8, 32, scale=0.35, dtype=jnp.float16)
    w_down = normal(2, 32, 8, scale=0.2, dtype=jnp.float16)
    return fn, (jax.random.key(0), normal(0, 12, 8, dtype=jnp.float16), w_up, w_down)


@case("jax", "sound", grad=False)
def edges_of_a_mostly_flat_signal():
    """Half the differences are next to zero and have no right digits; the edges outweigh them."""

    def fn(left, right, gain):
        mono = (left + right) * 0.5
        amplified = mono * gain
        squashed = jnp.tanh(amplified)
        differences = squashed[:, 1:] - squashed[:, :-1]
        energy = jnp.mean(differences**2, -1, keepdims=True)
        return differences * jax.lax.rsqrt(energy)

    left = jnp.repeat(normal(0, 4, 24), 2, -1)
    right = left + normal(1, 4, 48, scale=2e-7)
    return fn, (left, right, normal(2, 4, 1, scale=0.1, offset=0.8))


@case("jax", "sound", grad=False)
def scan_carries_a_float32_total():
    """The terms and the outputs of a long scan are bfloat16, but its carry is wide."""

    def fn(queries, keys, weight):
        query_features = jax.nn.sigmoid(queries @ weight)
        key_features = jax.nn.sigmoid(keys @ weight)

        def step(total, features):
            query, key = features
            total = total + key.astype(jnp.float32)
            return total, jnp.dot(query, total.astype(query.dtype))

        _, denominators = jax.lax.scan(
            step, jnp.zeros(4, jnp.float32), (query_features, key_features)
        )
        counts = jnp.arange(1, len(keys) + 1)
        return denominators.astype(jnp.float32) / counts

    queries, keys = (normal(seed, 900, 4, dtype=jnp.bfloat16) for seed in (0, 1))
    return fn, (queries, keys, normal(2, 4, 4, scale=0.3, dtype=jnp.bfloat16))
