"""An Equinox model with state, in a step that donates it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from tests.stacks.networks import examples
from tests.stacks.promises import Run, each_jax_promise

ADAM = optax.adam(0.01)


class Network(eqx.Module):
    first: eqx.nn.Linear
    bug: object
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    last: eqx.nn.Linear

    def __init__(self, bug, key):
        first_key, last_key = jax.random.split(key)
        self.first = eqx.nn.Linear(3, 4, key=first_key)
        self.bug = bug
        self.norm = eqx.nn.BatchNorm(4, axis_name="batch", mode="batch")
        self.dropout = eqx.nn.Dropout(0.25)
        self.last = eqx.nn.Linear(4, 2, key=last_key)

    def __call__(self, x, state, key):
        hidden, state = self.norm(jnp.tanh(self.bug(self.first(x))), state)
        return self.last(self.dropout(hidden, key=key)), state


def apply(model, state, x, key):
    batched = jax.vmap(model, in_axes=(0, None, 0), out_axes=(0, None), axis_name="batch")
    return batched(x, state, jax.random.split(key, len(x)))


@eqx.filter_jit
def predict(model, state, x, key):
    return apply(model, state, x, key)[0]


@eqx.filter_jit(donate="all-except-first")
def train_step(batch, model, state, optimizer_state, key):
    x, y = batch
    key, dropout_key = jax.random.split(key)

    def loss_of(model):
        predictions, new_state = apply(model, state, x, dropout_key)
        return optax.l2_loss(predictions, y).mean(), new_state

    (loss, state), gradients = eqx.filter_value_and_grad(loss_of, has_aux=True)(model)
    updates, optimizer_state = ADAM.update(gradients, optimizer_state)
    return loss, eqx.apply_updates(model, updates), state, optimizer_state, key


class Donating(Run):
    def __init__(self, bug):
        model, state = eqx.nn.make_with_state(Network)(bug, jax.random.key(0))
        optimizer_state = ADAM.init(eqx.filter(model, eqx.is_inexact_array))
        self.carried = [model, state, optimizer_state, jax.random.key(1)]
        self.batch = examples(jnp.asarray)

    def train(self):
        donated = self.carried[0].first.weight
        loss, *self.carried = super().train()
        assert donated.is_deleted()
        return loss

    def step(self):
        return train_step, self.batch, *self.carried

    def forward(self):
        model, state, _, key = self.carried
        return predict, model, state, self.batch[0], key

    def state(self):
        return self.carried


@each_jax_promise
def test_a_donated_model_with_state_is_diagnosed(assert_promise):
    assert_promise(Donating)
