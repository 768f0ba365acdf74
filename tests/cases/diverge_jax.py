"""Pairs of JAX programs that should agree: some do, some differ, and one only rounds badly."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from tests.cases.casebook import Pair, case


def sampler(seed):
    rng = np.random.default_rng(seed)
    return lambda *shape: jnp.asarray(rng.standard_normal(shape), jnp.float32)


def weights(draw, **shapes):
    """Weights laid out as (inputs, outputs), scaled to keep activations near one."""
    return {name: draw(*shape) / math.sqrt(shape[0]) for name, shape in shapes.items()}


def token_ids(seed, vocabulary, *shape):
    return jnp.asarray(np.random.default_rng(seed).integers(1, vocabulary, shape), jnp.int32)


@case("jax", "same", grad=False)
def online_softmax_in_blocks():
    """Keys come in blocks of four with a running maximum; the last block is padded and masked."""
    draw = sampler(0)
    w = weights(draw, q=(12, 8), k=(12, 8), v=(12, 8), out=(8, 12))

    def reference(w, x):
        normed = jax.nn.standardize(x, epsilon=1e-5)
        q, k, v = (normed @ w[name] for name in "qkv")
        scores = q @ k.T / math.sqrt(8)
        scores = jnp.where(jnp.tri(10, dtype=bool), scores, -jnp.inf)
        probs = jax.nn.softmax(scores)
        mixed = probs @ v
        update = mixed @ w["out"]
        return x + update

    def candidate(w, x):
        normed = (x - x.mean(1, keepdims=True)) / jnp.sqrt(x.var(1, keepdims=True) + 1e-5)
        q = normed @ (w["q"] * 8**-0.5)
        k, v = (jnp.pad(normed @ w[name], ((0, 2), (0, 0))).reshape(3, 4, 8) for name in "kv")

        def absorb(state, block):
            (peak, total, mixed), (keys, values, places) = state, block
            scores = jnp.where(places <= jnp.arange(10)[:, None], q @ keys.T, -1e30)
            higher = jnp.maximum(peak, scores.max(1, keepdims=True))
            raised, fade = jnp.exp(scores - higher), jnp.exp(peak - higher)
            return (
                higher,
                total * fade + raised.sum(1, keepdims=True),
                mixed * fade + raised @ values,
            ), None

        start = jnp.full((10, 1), -jnp.inf, q.dtype), jnp.zeros((10, 1), q.dtype), jnp.zeros_like(q)
        (_, total, mixed), _ = lax.scan(absorb, start, (k, v, jnp.arange(12).reshape(3, 4)))
        return (mixed / total) @ w["out"] + x

    return Pair(reference, candidate, (w, draw(10, 12)))


@case("jax", "same", grad=True)
def recurrent_loop_against_compiled_scan():
    """A gated recurrence as an eager Python loop, against jit of vmap of scan with the input
    product hoisted."""
    draw = sampler(1)
    w = weights(draw, inputs=(5, 16), state=(8, 16), bias=(16,), head=(8, 3))

    def reference(w, xs, targets):
        state, loss = jnp.zeros((4, 8), xs.dtype), 0.0
        for t in range(6):
            joined = jnp.concatenate([xs[:, t], state], 1)
            wide = joined @ jnp.concatenate([w["inputs"], w["state"]]) + w["bias"]
            keep = jax.nn.sigmoid(wide[:, :8])
            fresh = jnp.tanh(wide[:, 8:])
            state = keep * state + (1 - keep) * fresh
            loss += jnp.mean((state @ w["head"] - targets[:, t]) ** 2)
        return loss / 6

    @jax.jit
    def candidate(w, xs, targets):
        @jax.checkpoint
        def step(state, driven):
            gate, fresh = jnp.split(driven + state @ w["state"], 2)
            state = state + jax.nn.sigmoid(-gate) * (jnp.tanh(fresh) - state)
            return state, state

        driven = jnp.einsum("bti,io->bto", xs, w["inputs"]) + w["bias"]
        states = jax.vmap(lambda row: lax.scan(step, jnp.zeros(8, row.dtype), row)[1])(driven)
        errors = (states @ w["head"] - targets).ravel()
        return errors @ errors / errors.size

    return Pair(reference, candidate, (w, draw(4, 6, 5), draw(4, 6, 3)))


@case("jax", "same", grad=False)
def padded_batch_against_one_row_at_a_time():
    """The padded places hold live tokens and real activations, but masks keep them out of every
    result."""
    draw = sampler(2)
    w = weights(draw, q=(12, 12), k=(12, 12), v=(12, 12), up=(12, 20), head=(20, 4))
    table, lengths = draw(30, 12), (7, 3, 5)

    def reference(w, ids, mask):
        rows = []
        for row, length in zip(ids, lengths, strict=True):
            x = table[row[:length]]
            q, k, v = (x @ w[name] for name in "qkv")
            probs = jax.nn.softmax(q @ k.T / math.sqrt(12))
            stream = x + probs @ v
            hidden = jax.nn.silu(stream @ w["up"])
            pooled = hidden.mean(0) + hidden.max(0)
            rows.append(pooled @ w["head"])
        return jnp.stack(rows)

    def candidate(w, ids, mask):
        x = jax.nn.one_hot(ids, 30, dtype=table.dtype) @ table
        scores = jnp.einsum("bqi,ij,bkj->bqk", x, w["q"] @ w["k"].T, x) * 12**-0.5
        probs = jax.nn.softmax(scores + jnp.where(mask[:, None], 0.0, -1e9))
        stream = x + probs @ x @ w["v"]
        wide = stream @ w["up"]
        hidden = wide * lax.logistic(wide)
        mean = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
        peak = hidden.max(1, where=mask[..., None], initial=-jnp.inf)
        return mean @ w["head"] + peak @ w["head"]

    return Pair(
        reference,
        candidate,
        (w, token_ids(2, 30, 3, 7), jnp.arange(7) < jnp.array(lengths)[:, None]),
    )


@case("jax", "different", grad=False)
def cache_written_one_place_late():
    """Each key and value goes into the slot after its own, so a token sees an empty slot and not
    itself."""
    draw = sampler(3)
    w = weights(draw, q=(10, 8), kv=(10, 16), out=(8, 10), head=(10, 14))
    table, places = draw(14, 10), draw(6, 10)

    def reference(w, ids):
        x = table[ids] + places
        normed = x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
        q = normed @ w["q"]
        k, v = jnp.split(normed @ w["kv"], 2, -1)
        scores = q @ k.T / math.sqrt(8)
        probs = jax.nn.softmax(jnp.where(jnp.tri(6, dtype=bool), scores, -jnp.inf))
        stream = x + probs @ v @ w["out"]
        return jax.nn.log_softmax(stream @ w["head"])

    def candidate(w, ids):
        def decode(cache, t):
            x = table[ids[t]] + places[t]
            normed = x / jnp.sqrt(x @ x / 10 + 1e-6)
            query = normed @ w["q"] * 8**-0.5
            entry = normed @ w["kv"]
            cache = lax.dynamic_update_slice(cache, entry[None], (t + 1, 0))  # <- here
            scores = cache[:, :8] @ query  # <- here
            probs = jax.nn.softmax(scores, where=jnp.arange(8) <= t)
            logits = (x + probs @ cache[:, 8:] @ w["out"]) @ w["head"]
            return cache, logits - jax.nn.logsumexp(logits)

        return lax.scan(decode, jnp.zeros((8, 16), table.dtype), jnp.arange(6))[1]

    return Pair(reference, candidate, (w, token_ids(3, 14, 6)))


@case("jax", "different", grad=False)
def adam_epsilon_inside_the_root():
    """Three steps of a hand-written AdamW against optax's; only weights with small gradients
    feel the epsilon."""
    draw = sampler(4)
    w = weights(draw, hidden=(6, 10), head=(10, 2))

    def loss(w, x, y):
        hidden = jnp.tanh(x @ w["hidden"])
        return jnp.mean((hidden @ w["head"] - y) ** 2)

    def reference(w, xs, ys):
        adam = optax.scale_by_adam(b1=0.9, b2=0.99, eps=1e-8)
        state = adam.init(w)
        for x, y in zip(xs, ys, strict=True):
            grads = jax.grad(loss)(w, x, y)
            steps, state = adam.update(grads, state)  # <- here
            steps = jax.tree.map(lambda step, value: -0.05 * (step + 0.1 * value), steps, w)
            w = optax.apply_updates(w, steps)
        return w

    def candidate(w, xs, ys):
        w, first, second = dict(w), dict.fromkeys(w, 0.0), dict.fromkeys(w, 0.0)
        for t in range(3):
            for name, grad in jax.grad(loss)(w, xs[t], ys[t]).items():
                first[name] += 0.1 * (grad - first[name])
                second[name] += 0.01 * (grad * grad - second[name])
                mean = first[name] / (1 - 0.9 ** (t + 1))
                energy = second[name] / (1 - 0.99 ** (t + 1))
                size = jnp.sqrt(energy + 1e-8)  # <- here
                shrunk = w[name] * (1 - 0.05 * 0.1)
                w[name] = shrunk - 0.05 * mean / size
        return w

    return Pair(
        reference, candidate, (w, draw(3, 8, 6) * jnp.array([1, 1, 1, 1, 0.1, 0.01]), draw(3, 8, 2))
    )


@case("jax", "different", grad=False)
def padding_leaks_into_the_pooled_mean():
    """Padding embeds to zero, but a bias has made it nonzero by the time the tokens are summed."""
    draw = sampler(5)
    w = weights(draw, hidden=(10, 16), bias=(16,), project=(16, 8), shift=(8,))
    table, mask = draw(25, 10).at[0].set(0.0), jnp.arange(8) < jnp.array([8, 5, 7, 3])[:, None]

    def reference(w, ids):
        real = (ids != 0)[..., None]
        x = table[ids]
        hidden = jax.nn.silu(x @ w["hidden"] + w["bias"])
        total = jnp.sum(hidden, axis=1, where=real)  # <- here
        pooled = total / real.sum(1)
        vectors = jnp.tanh(pooled @ w["project"] + w["shift"])
        unit = vectors / jnp.linalg.norm(vectors, axis=1, keepdims=True)
        return unit @ unit.T

    def candidate(w, ids):
        counts = jnp.count_nonzero(ids, axis=1)
        wide = jnp.take(table @ w["hidden"], ids, axis=0) + w["bias"]
        hidden = wide / (1 + jnp.exp(-wide))
        total = hidden.sum(1)  # <- here
        projected = total @ w["project"] / counts[:, None]  # <- here
        vectors = jnp.tanh(projected + w["shift"])
        products = jnp.einsum("ad,bd->ab", vectors, vectors)
        inverse = lax.rsqrt(jnp.diag(products))
        return products * jnp.outer(inverse, inverse)

    return Pair(reference, candidate, (w, token_ids(5, 25, 4, 8) * mask))


@case("jax", "different", grad=False)
def cross_attention_without_its_scale():
    """The library's attention divides by the root of the head size; the hand-written one forgets
    to."""
    draw = sampler(6)
    w = weights(draw, q=(12, 16), k=(10, 16), v=(10, 16), out=(16, 12), up=(12, 24), down=(24, 12))

    def reference(w, x, memory):
        normed = jax.nn.standardize(x, epsilon=1e-6)
        q = (normed @ w["q"]).reshape(2, 5, 4, 4)
        k, v = ((memory @ w[name]).reshape(2, 7, 4, 4) for name in "kv")
        mixed = jax.nn.dot_product_attention(q, k, v)  # <- here
        x = x + mixed.reshape(2, 5, 16) @ w["out"]
        wide = jax.nn.relu(x @ w["up"])
        update = wide @ w["down"]
        return x + update

    def candidate(w, x, memory):
        centred = x - x.mean(-1, keepdims=True)
        normed = centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-6)
        q = jnp.einsum("bti,ihd->bhtd", normed, w["q"].reshape(12, 4, 4))
        k, v = (jnp.einsum("bsi,ihd->bhsd", memory, w[name].reshape(10, 4, 4)) for name in "kv")
        scores = q @ k.mT  # <- here
        probs = jax.nn.softmax(scores)  # <- here
        stream = x + jnp.einsum("bhtd,hdo->bto", probs @ v, w["out"].reshape(4, 4, 12))
        wide = jnp.maximum(stream @ w["up"], 0)
        return wide @ w["down"] + stream

    return Pair(reference, candidate, (w, draw(2, 5, 12), draw(2, 7, 10)))


@case("jax", "different", grad=False)
def sliding_window_one_too_wide():
    """A window of four should include the token itself; the first four rows cannot tell."""
    draw = sampler(7)
    w = weights(draw, qkv=(12, 24), out=(8, 12), head=(12, 5))

    def reference(w, x):
        normed = x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
        q, k, v = jnp.split(normed @ w["qkv"], 3, -1)
        scores = q @ k.T / math.sqrt(8)
        band = jnp.tri(9, dtype=bool) & ~jnp.tri(9, k=-4, dtype=bool)  # <- here
        masked = jnp.where(band, scores, -jnp.inf)  # <- here
        mixed = jax.nn.softmax(masked) @ v
        stream = x + mixed @ w["out"]
        return jnp.tanh(stream) @ w["head"]

    @jax.jit
    def candidate(w, x):
        inverse = lax.rsqrt(jnp.einsum("ti,ti->t", x, x) / 12 + 1e-6)
        q, k, v = jnp.einsum("ti,ipd->ptd", x, w["qkv"].reshape(12, 3, 8)) * inverse[:, None]
        scores = jnp.einsum("qd,kd->qk", q * 8**-0.5, k)
        age = jnp.arange(9)[:, None] - jnp.arange(9)
        visible = (age >= 0) & (age <= 4)  # <- here
        masked = scores + jnp.where(visible, 0.0, -1e30)  # <- here
        raised = jnp.exp(masked - masked.max(1, keepdims=True))
        update = raised @ (v @ w["out"]) / raised.sum(1, keepdims=True)
        return jnp.dot(jnp.tanh(update + x), w["head"])

    return Pair(reference, candidate, (w, draw(9, 12)))


@case("jax", "precision", source="pytorch/pytorch#51102", grad=False)
def one_pass_variance_of_readings_near_400():
    """The mean of squares and the square of the mean share five of their seven digits."""
    draw = sampler(8)
    w = weights(draw, style=(6, 12), film=(12, 64), project=(32, 10), head=(10, 3))

    def reference(w, readings, context):
        style = jax.nn.silu(context @ w["style"])
        gain, shift = jnp.split(style @ w["film"], 2, -1)
        centred = readings - readings.mean(-1, keepdims=True)
        variance = jnp.mean(centred**2, -1, keepdims=True)
        normed = centred / jnp.sqrt(variance + 1e-5)
        styled = normed * (1 + gain) + shift
        hidden = jnp.tanh(styled @ w["project"])
        return hidden @ w["head"]

    def candidate(w, readings, context):
        wide = jnp.dot(context, w["style"])
        style = wide * jax.nn.sigmoid(wide)
        gain, shift = style @ w["film"][:, :32], style @ w["film"][:, 32:]
        mean = readings.sum(-1, keepdims=True) / 32
        variance = jnp.square(readings).mean(-1, keepdims=True) - jnp.square(mean)  # <- here
        scale = (1 + gain) * lax.rsqrt(variance + 1e-5)
        styled = (readings - mean) * scale + shift
        hidden = jnp.tanh(jnp.einsum("bi,io->bo", styled, w["project"]))
        return jnp.dot(hidden, w["head"])

    return Pair(reference, candidate, (w, 400 + draw(5, 32), draw(5, 6)))


@case("jax", "compiler", source="jax-ml/jax#38097", grad=False)
def logarithm_of_an_exponential_is_rewritten():
    """Op by op the exponential underflows. The compiler of JAX 0.10.2 drops both operations."""
    draw = sampler(9)
    w = weights(draw, hidden=(6, 12), score=(12, 4))

    def log_likelihood(w, x):
        hidden = jnp.tanh(x @ w["hidden"])
        scores = hidden @ w["score"] - 120
        likelihood = jnp.exp(scores)  # <- here
        restored = jnp.log(likelihood)  # <- here
        floored = jnp.maximum(restored, -500)
        return floored.mean(-1)

    return Pair(log_likelihood, jax.jit(log_likelihood), (w, draw(5, 6)))
