"""Flax Linen, whose state is passed along and donated."""

import jax
import jax.numpy as jnp
import optax
from flax import linen
from flax.training import train_state

from tests.stacks.bugs import no_bug
from tests.stacks.networks import examples
from tests.stacks.promises import Run, each_jax_promise

ADAM = optax.adam(0.01)


class LinenNetwork(linen.Module):
    bug: object

    @linen.compact
    def __call__(self, x):
        hidden = jnp.tanh(self.bug(linen.Dense(4, name="first")(x)))
        hidden = linen.BatchNorm(use_running_average=False)(hidden)
        return linen.Dense(2)(linen.Dropout(0.25, deterministic=False)(hidden))


class TrainState(train_state.TrainState):
    batch_stats: dict
    key: jax.Array


def linen_apply(params, state, x):
    return state.apply_fn(
        {"params": params, "batch_stats": state.batch_stats},
        x,
        rngs={"dropout": jax.random.fold_in(state.key, state.step)},
        mutable=["batch_stats"],
    )


@jax.jit
def linen_predict(state, x):
    return linen_apply(state.params, state, x)[0]


@jax.jit(donate_argnums=0)
def linen_step(state, x, y):
    def loss_of(params):
        predictions, updates = linen_apply(params, state, x)
        return optax.l2_loss(predictions, y).mean(), updates

    (loss, updates), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients, batch_stats=updates["batch_stats"]), loss


class Linen(Run):
    def __init__(self, bug):
        self.x, self.y = examples(jnp.asarray)
        variables = LinenNetwork(no_bug).init(jax.random.key(0), self.x)
        self.train_state = TrainState.create(
            apply_fn=LinenNetwork(bug).apply, tx=ADAM, key=jax.random.key(1), **variables
        )

    def train(self):
        donated = self.train_state.params["first"]["kernel"]
        self.train_state, loss = super().train()
        assert donated.is_deleted()
        return loss

    def step(self):
        return linen_step, self.train_state, self.x, self.y

    def forward(self):
        return linen_predict, self.train_state, self.x

    def state(self):
        return self.train_state


@each_jax_promise
def test_a_donated_train_state_of_linen_is_diagnosed(assert_promise):
    assert_promise(Linen)
