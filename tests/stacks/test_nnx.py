"""Flax NNX, whose objects change in place."""

import jax
import jax.numpy as jnp
import optax
import pytest

from tests.core.diagnostics import HAS_NNX
from tests.stacks.networks import examples
from tests.stacks.promises import JAX_STEP_PROMISES, Run, each_jax_promise

if not HAS_NNX:
    pytest.skip("this flax.nnx cannot be imported on this JAX", allow_module_level=True)

from flax import nnx


class NnxNetwork(nnx.Module):
    def __init__(self, bug, rngs):
        self.bug = bug
        self.first = nnx.Linear(3, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.last = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        hidden = jnp.tanh(self.bug(self.first(x)))
        return self.last(self.dropout(self.norm(hidden)))


ADAM = optax.adam(0.01)


@nnx.jit
def nnx_predict(model, x):
    return model(x)


@nnx.jit
def nnx_step(model, optimizer, metrics, x, y):
    loss, gradients = nnx.value_and_grad(lambda model: optax.l2_loss(model(x), y).mean())(model)
    optimizer.update(model, gradients)
    metrics.update(loss=loss)
    return loss


class NnxArguments(Run):
    def __init__(self, bug):
        self.model = NnxNetwork(bug, nnx.Rngs(0))
        optimizer = nnx.Optimizer(self.model, ADAM, wrt=nnx.Param)
        self.objects = self.model, optimizer, nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
        self.x, self.y = examples(jnp.asarray)

    def step(self):
        return nnx_step, *self.objects, self.x, self.y

    def forward(self):
        return nnx_predict, self.model, self.x

    def state(self):
        return jax.tree.leaves([nnx.state(part) for part in self.objects])


class NnxClosure(NnxArguments):
    def step(self):
        model, optimizer, metrics = self.objects
        return lambda x, y: nnx_step(model, optimizer, metrics, x, y), self.x, self.y


class NnxCachedPartial(NnxArguments):
    def __init__(self, bug):
        super().__init__(bug)
        self.cached_step = nnx.cached_partial(nnx_step, *self.objects)

    def step(self):
        return self.cached_step, self.x, self.y


@each_jax_promise
def test_nnx_objects_among_the_arguments_are_diagnosed(assert_promise):
    assert_promise(NnxArguments)


@pytest.mark.sweep("build")
@pytest.mark.parametrize("assert_promise", JAX_STEP_PROMISES)
@pytest.mark.parametrize("build", [NnxClosure, NnxCachedPartial])
def test_nnx_objects_that_the_step_holds_are_diagnosed(build, assert_promise):
    assert_promise(build)
