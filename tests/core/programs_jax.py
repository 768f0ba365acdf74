"""The random JAX scripts of `programs.py`: a pure update, in a step that keeps its state."""

import jax.numpy as jnp

from tests.core.programs import PYTHON_PIECES, Piece, Program, choose_ways

HEADER = """\
import collections
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax

detach = jax.lax.stop_gradient
TRANSFORM = optax.{transform}


def error(first, rest, batch, weight):
    {print}
    x = batch["x"] * jnp.full(3, 1.5, jnp.float32)  # promotion
    x = jnp.log(x)  # nan
    hidden = first(x)
    hidden = jnp.where(batch["is_doubled"], 2 * hidden - detach(hidden), hidden)  # gradient
    return jnp.square(rest(hidden) - batch["y"]).mean() * weight
"""
PURE = """

def initial_params():
    first, last = np.random.normal(size=(3, 9)), np.random.normal(size=(9, 2))
    return {"first": jnp.array(first, jnp.float32), "last": jnp.array(last, jnp.float32)}


{decorator}
def update(params, moments, key, batch, weight):
    key, own = jax.random.split(key)
    noise = jax.random.uniform(own, (9,), jnp.float32, 0.5, 1.5)

    def loss_of(p):
        first, rest = lambda x: x @ p["first"], lambda h: jnp.tanh(h * noise) @ p["last"]
        return error(first, rest, batch, weight)

    loss, gradients = jax.value_and_grad(loss_of)(params)
    updates, moments = TRANSFORM.update(gradients, moments, params)
    return optax.apply_updates(params, updates), moments, key, loss
"""
NNX = """

from flax import nnx


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(3, 9, use_bias=False, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(9, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)
        self.last = nnx.Linear(9, 2, rngs=rngs)

    def rest(self, hidden):
        return self.last(jnp.tanh(self.dropout(self.norm(hidden))))


{decorator}
def update(model, optimizer, batch, weight):
    loss, gradients = nnx.value_and_grad(lambda m: error(m.first, m.rest, batch, weight))(model)
    optimizer.update(model, gradients)
    return loss
"""
TRANSFORMS = [
    "sgd(0.05, momentum=0.9)",
    "adam(0.01)",
    "chain(optax.clip_by_global_norm(1.0), optax.rmsprop(0.01))",
    "chain(optax.apply_every(2), optax.sgd(0.05))",
]
ARRAY_PIECES = [
    Piece("total", "jax.new_ref(jnp.zeros(()))", after="$total[...] += detach(loss)"),
    Piece("steps", "jnp.array(0)", after="$steps = $steps + 1", is_rebound=True),
    Piece(
        "smoothed",
        "jnp.zeros(())",
        after="$smoothed = optax.incremental_update(detach(loss), $smoothed, 0.1)",
        is_rebound=True,
    ),
]
DECORATORS = {
    "eager": "",
    "jit": "@jax.jit",
    "donating": "@functools.partial(jax.jit, donate_argnums=(0, 1))",
    "nnx": "",
    "nnx.jit": "@nnx.jit",
}


def generate(rng, style):
    """`style` is a key of `DECORATORS`."""
    if style.startswith("nnx"):
        header, core = HEADER + NNX, "loss = update($model, $optimizer, batch, weight)"
        pieces = [
            Piece("model", "Net(nnx.Rngs(0))"),
            Piece("optimizer", "nnx.Optimizer(model, TRANSFORM, wrt=nnx.Param)"),
        ]
    else:
        header = HEADER + PURE
        core = "$params, $moments, $key, loss = update($params, $moments, $key, batch, weight)"
        pieces = [
            Piece("params", "initial_params()", is_rebound=True),
            Piece("moments", "TRANSFORM.init(params)", is_rebound=True),
            Piece("key", f"jax.random.{rng.choice(['key', 'PRNGKey'])}(0)", is_rebound=True),
        ]
    pieces += rng.sample(PYTHON_PIECES, 3) + rng.sample(ARRAY_PIECES, 2)
    # It prints an input, so that no fusion depends on it.
    printing = "jax.debug.print('{}', batch['is_doubled'])  # print" if rng.random() < 0.5 else ""
    header = header.replace("{transform}", rng.choice(TRANSFORMS)).replace("{print}", printing)
    header = header.replace("{decorator}", DECORATORS[style])
    return Program(header, pieces, core, choose_ways(rng, pieces))


def batch(x, y, bug=None):
    x = jnp.asarray(x, jnp.bfloat16 if bug == "promotion" else jnp.float32)
    return {"x": x, "y": jnp.asarray(y, jnp.float32), "is_doubled": jnp.array(bug == "gradient")}
