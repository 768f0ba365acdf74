"""Data parallelism over two CPU devices, with `shard_map` and with `pmap`."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from edgewise import find_nonfinite, find_perturbation
from tests.core.diagnostics import assert_ok
from tests.processes import isolated
from tests.stacks.networks import examples
from tests.stacks.promises import JAX_PROMISES, Run, assert_born_in


def initial_weights():
    shapes = {"first": (3, 4), "layers": (2, 4, 4), "last": (4, 2)}
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return {n: jax.random.normal(key, shapes[n]) / 2 for n, key in zip(shapes, keys, strict=True)}


def predict(bug, weights, x):
    def layer(hidden, matrix):
        return jnp.tanh(bug(hidden) @ matrix), None

    hidden, _ = jax.lax.scan(layer, x @ weights["first"], weights["layers"])
    return hidden @ weights["last"]


def descend(weights, gradients):
    return jax.tree.map(lambda w, g: w - 0.01 * g, weights, gradients)


class Parallel(Run):
    # The bug is in the scan, so only the last matrix comes after it.
    upstream = "first|layers"
    # A rule that sums over the devices in its backward pass is right only in its context.
    checks_rules_alone = False

    def train(self):
        self.weights, loss = super().train()
        return loss

    def step(self):
        return self.train_step, self.weights, self.x, self.y

    def forward(self):
        return self.predict, self.weights, self.x

    def state(self):
        return self.weights, self.x, self.y


@cache
def mesh():
    return jax.make_mesh((2,), ("batch",))


class ShardMapped(Parallel):
    def __init__(self, bug):
        rows, whole = P("batch"), P()

        @jax.shard_map(mesh=mesh(), in_specs=(whole, rows, rows), out_specs=whole)
        def loss_of(weights, x, y):
            return jax.lax.psum(jnp.sum((predict(bug, weights, x) - y) ** 2), "batch")

        @jax.jit(donate_argnums=0)
        def train_step(weights, x, y):
            loss, gradients = jax.value_and_grad(loss_of)(weights, x, y)
            return descend(weights, gradients), loss

        self.train_step = train_step
        self.predict = jax.jit(
            jax.shard_map(
                partial(predict, bug), mesh=mesh(), in_specs=(whole, rows), out_specs=rows
            )
        )
        self.weights = jax.device_put(initial_weights(), NamedSharding(mesh(), whole))
        self.x, self.y = jax.device_put(examples(jnp.asarray), NamedSharding(mesh(), rows))


class Pmapped(Parallel):
    def __init__(self, bug):
        def train_step(weights, x, y):
            local = jax.value_and_grad(lambda w: jnp.mean((predict(bug, w, x) - y) ** 2))(weights)
            loss, gradients = jax.lax.pmean(local, "batch")
            return descend(weights, gradients), loss

        self.train_step = jax.pmap(train_step, axis_name="batch")
        self.predict = jax.pmap(partial(predict, bug))
        self.weights = jax.tree.map(lambda w: jnp.stack([w, w]), initial_weights())
        self.x, self.y = (array.reshape(2, 4, -1) for array in examples(jnp.asarray))


def total_of_logs(x):
    logs = jnp.log(x)  # <- here
    return jax.lax.psum(logs, "batch")


def assert_a_nan_on_the_second_device_is_traced(fn, put=jnp.asarray):
    assert_ok(find_nonfinite(fn, put(jnp.array([1.0, 2.0]))))
    x = put(jnp.array([1.0, -2.0]))
    assert jnp.isnan(fn(x)).all()
    report = find_nonfinite(fn, x)
    assert_born_in(report, total_of_logs)
    assert report.origin.operands == (-2.0,), str(report)


@pytest.mark.sweep("build")
@pytest.mark.parametrize("build", [ShardMapped, Pmapped])
@isolated(devices=2)
def test_a_parallel_step_is_diagnosed(build):
    for assert_promise in JAX_PROMISES:
        assert_promise(build)


@isolated(devices=2)
def test_a_nan_on_the_second_device_is_traced():
    fn = jax.shard_map(total_of_logs, mesh=mesh(), in_specs=P("batch"), out_specs=P())
    put = partial(jax.device_put, device=NamedSharding(mesh(), P("batch")))
    assert_a_nan_on_the_second_device_is_traced(fn, put)
    assert_a_nan_on_the_second_device_is_traced(jax.pmap(total_of_logs, axis_name="batch"))


@isolated(devices=2)
def test_what_a_mesh_caches_on_first_use_is_not_compared():
    def printing(x):
        jax.debug.print("{}", x.max())
        return 2 * x

    fresh = jax.make_mesh((2,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
    fn = jax.jit(jax.shard_map(printing, mesh=fresh, in_specs=P("batch"), out_specs=P("batch")))
    report = find_perturbation(fn, jnp.ones((2, 2)))
    assert report.statements
    assert not report.changed, str(report)
