"""What is particular to JAX: tracing, keys, donation, Equinox and Flax Linen."""

import dataclasses
import os
import queue
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from tests.frameworks import Jax, both_modes, check, normal

array = Jax().array
doubled = Jax().with_slope(lambda x: x, lambda x: 2.0)


def test_an_equinox_model():
    model = eqx.nn.MLP(3, 2, 8, 2, activation=jnp.tanh, key=jax.random.key(0))
    x = array(normal(3))
    assert check(model, x).verdict == "ok"

    def loss(model, x):
        model = eqx.tree_at(lambda m: m.layers[1].weight, model, replace_fn=doubled)
        return model(x).sum()

    report = check(eqx.filter_jit(loss), model, x)
    assert [(m.argnum, m.path) for m in report.mismatches] == [(0, "layers.1.weight")]


def test_a_flax_linen_model_that_computes_in_bfloat16():
    model, x = linen.MultiHeadDotProductAttention(2, dtype=jnp.bfloat16), array(normal(2, 5, 4))
    report = check(model.apply, model.init(jax.random.key(0), x), x)
    assert report.verdict == "ok", str(report)
    assert "['params']['key']['kernel']" in [checked.path for checked in report.checked]


def float32_scan(x):
    return jax.lax.scan(lambda h, x: (jnp.tanh(h + x),) * 2, jnp.zeros((), jnp.float32), x)


@pytest.mark.sweep("mode")
@both_modes
@pytest.mark.parametrize(
    "fn",
    [
        float32_scan,
        lambda x: jax.lax.cond(x[0] > 0, jnp.sin, lambda x: jnp.ones(4, jnp.float32), x),
        lambda x: jax.checkpoint(jnp.sin)(x.astype(jnp.float32)),
        lambda x: jnp.linalg.solve(jnp.outer(x, x) + jnp.eye(4), x),
        lambda x: jnp.zeros(3).at[jnp.array([0, 2, 0, 1])].add(x**2),
        lambda x: jax.grad(lambda x: jnp.sin(x).prod())(x),
        lambda x: x * jax.random.bernoulli(jax.random.PRNGKey(0), 0.5, (4,)),
        lambda x: x * jax.random.gamma(jax.random.key(0), 2.0, (4,)),
        lambda x: jnp.sin(x) if x[0] > 0 else jnp.cos(x),
    ],
    ids=["scan", "cond", "remat", "solve", "scatter", "grad", "dropout", "gamma", "python if"],
)
def test_the_float64_run_reaches_into(fn, mode):
    x = array(normal(4))
    report = check(fn, x, mode=mode)
    assert (report.verdict, report.measured_in) == ("ok", "float64"), str(report)
    assert not jax.config.jax_enable_x64


def test_a_numpy_rule_that_cannot_be_traced():
    def rule(factor):
        return Jax().with_backward(
            lambda x: jnp.asarray(np.sin(np.asarray(x))), lambda g, x: factor * g * np.cos(x)
        )

    assert check(rule(1), array(normal(5))).verdict == "ok"
    assert check(rule(2), array(normal(5))).mismatches[0].pattern == "factor"


def test_random_numbers_in_bfloat16_are_the_same_in_the_float64_run():
    def fn(x, key):
        return (jnp.tanh(x) * jax.random.normal(key, x.shape, x.dtype)).sum()

    assert check(fn, array(normal(200), "bfloat16"), jax.random.key(1)).verdict == "ok"


def test_donated_and_static_arguments_and_edited_containers():
    def step(state, key, power):
        state["w"] = state["w"] ** power * jax.random.uniform(key)
        return state, jax.random.split(key)[0]

    state, key = {"w": array(normal(3)), "count": jnp.arange(3)}, jax.random.key(0)
    weights = state["w"]
    for fn in (step, jax.jit(step, donate_argnums=(0, 1), static_argnums=2)):
        assert check(fn, state, key, 2).verdict == "ok"
    assert state["w"] is weights
    assert not any(leaf.is_deleted() for leaf in (key, *state.values()))


def test_python_scalars_and_weak_types_reach_fn_as_they_are():
    seen = queue.SimpleQueue()

    def fn(x, weak, rate):
        seen.put((type(rate), str((x * weak).dtype == x.dtype)))
        return x * weak * rate

    assert check(fn, array(normal(3), "bfloat16"), jnp.asarray(1.5), 0.5).verdict == "ok"
    assert {seen.get() for _ in range(seen.qsize())} == {(float, "True")}


def test_a_forward_half_that_differs_from_the_function():
    fn = jax.custom_vjp(lambda x: 2 * x + 1)
    fn.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    report = check(fn, array(normal(3)))
    assert report.verdict == "undecided"
    assert "different values when it is differentiated" in str(report)


def test_arrays_in_an_unregistered_class_are_listed():
    box = dataclasses.make_dataclass("Box", ["w"])(array([1.0]))
    report = check(lambda box, x: box.w * x, box, array([2.0]))
    assert (report.verdict, report.unchecked[0].what) == ("undecided", "argument 0")
    assert check(lambda box, x: box.w * x, box, array([2.0]), argnums=1).verdict == "ok"


def test_a_missing_rule_raises_as_it_does_without_the_check():
    with pytest.raises(TypeError, match="forward-mode"):
        check(Jax().with_backward(jnp.sin, lambda g, x: g), array([1.0]), mode="forward")


def test_tracers_are_refused():
    with pytest.raises(TypeError, match="outside of jit"):
        jax.jit(lambda x: check(jnp.sin, x))(1.0)


def test_fn_runs_on_the_device_of_its_arguments(pytestconfig):
    code = """
import jax, edgewise, queue
x, seen = jax.device_put(jax.numpy.ones(3), jax.devices()[1]), queue.SimpleQueue()
def fn(x):
    if not isinstance(x, jax.core.Tracer):
        seen.put(x.device.id)
    return jax.numpy.sin(x) if x[0] > 0 else x
print(edgewise.check_grad(fn, x).verdict, edgewise.check_grad(jax.numpy.sin, x).verdict)
print({seen.get() for _ in range(seen.qsize())})
"""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command, source = [sys.executable, "-c", code], pytestconfig.rootpath / "src"
    result = subprocess.run(command, cwd=source, env=environment, capture_output=True, text=True)
    assert result.stdout == "ok ok\n{1}\n", result.stderr
