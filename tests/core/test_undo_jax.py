"""What JAX can change or destroy is restored: donated arrays, Refs and NNX objects."""

import functools
import types

import jax
import jax.numpy as jnp
import optax
import pytest

from tests.core.diagnostics import HAS_NNX, Cases, assert_ok, each, each_diagnostic, needs_nnx
from tests.core.snapshots import assert_harmless

if HAS_NNX:
    from flax import nnx

# Each returns a function, its arguments and its state.
CASES = Cases()


@functools.partial(jax.jit, donate_argnums=0)
def update(params, x):
    return params + jnp.sin(x)


def accumulate(total, x):
    total[...] += jax.lax.stop_gradient(x)
    return jnp.sin(x)


@CASES.add
def weights_on_self_that_are_donated():
    class Trainer:
        def step(self, x):
            self.params = update(self.params, x)
            return self.params.sum()

    trainer = Trainer()
    trainer.params = jnp.ones(4)
    return trainer.step, [jnp.ones(4)], trainer


@CASES.add
def weights_in_a_captured_dict_that_are_donated():
    state = {"layers": [jnp.ones(4)]}

    def step(x):
        state["layers"] = [update(layer, x) for layer in state["layers"]]
        return state["layers"]

    return step, [jnp.ones(4)], state


@CASES.add
def a_key_on_an_object_that_is_split():
    def sample(streams, x):
        streams.key, own = jax.random.split(streams.key)
        return x * jax.random.normal(own, x.shape, jnp.float32)

    streams = types.SimpleNamespace(key=jax.random.key(0))
    return sample, [streams, jnp.ones(4)], streams


@CASES.add
def a_ref_as_an_argument():
    total = jax.new_ref(jnp.zeros(2))
    return accumulate, [total, jnp.ones(2)], total


@CASES.add
def a_captured_ref():
    total = jax.new_ref(jnp.zeros(2))
    return lambda x: accumulate(total, x), [jnp.ones(2)], total


@CASES.add
def a_ref_that_a_jitted_function_captures():
    total = jax.new_ref(jnp.zeros(2))
    return jax.jit(lambda x: accumulate(total, x)), [jnp.ones(2)], total


@pytest.mark.sweep("diagnose")
@each_diagnostic
@each(CASES)
def test_a_healthy_step_is_ok_and_undone(case, diagnose):
    assert_ok(assert_harmless(case, diagnose))


@each_diagnostic
@pytest.mark.parametrize("is_captured", [False, True], ids=["argument", "captured"])
def test_an_array_that_is_donated_and_not_replaced_is_still_there(is_captured, diagnose):
    params, x = jnp.ones(4), jnp.ones(4)
    assert_ok(
        diagnose(lambda x: update(params, x), x) if is_captured else diagnose(update, params, x)
    )
    # Compared on the device: JAX 0.11 does not donate an array that was read to the host.
    assert (params == 1).all()
    update(params, x)
    assert params.is_deleted()


@pytest.mark.sweep("diagnose")
@needs_nnx
@each_diagnostic
def test_an_nnx_model_bound_by_cached_partial_is_ok_and_restored(diagnose):
    @nnx.jit
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.sin(model(x)).sum())(model)
        optimizer.update(model, gradients)
        return loss

    def build():
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        state = model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        return nnx.cached_partial(step, *state), [jnp.ones((3, 2))], state

    assert_ok(assert_harmless(build, diagnose))
