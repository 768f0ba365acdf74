"""In JAX, the loss and the training state are alarms. Metrics and skipped steps are not."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from edgewise import watch
from tests.checks.watch.runs import caught
from tests.core.diagnostics import Cases, each
from tests.stacks.states import bits


def data():
    x = jnp.asarray(np.random.default_rng(0).standard_normal((8, 4), np.float32))
    return x, x.sum(1)


def sgd(w, x, y):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(w)
    return w - 0.01 * gradient, loss


def mean_of_empty_class(y):
    return (y * (y > 100)).sum() / (y > 100).sum()


# Each returns the first state beside the weights, and a step that returns the new state first.
HEALTHY = Cases()


@HEALTHY.add
def a_metric_in_a_dict():
    def step(w, extra, x, y):
        w, loss = sgd(w, x, y)
        return w, extra, {"loss": loss, "rare": mean_of_empty_class(y)}

    return (), step


@HEALTHY.add
def a_metric_that_comes_before_the_loss():
    def step(w, extra, x, y):
        w, loss = sgd(w, x, y)
        return w, extra, mean_of_empty_class(y), loss

    return (), step


@HEALTHY.add
def a_running_total_of_a_metric():
    def step(w, totals, x, y):
        w, loss = sgd(w, x, y)
        return w, {"rare": totals["rare"] + mean_of_empty_class(y), "n": totals["n"] + 1}, loss

    return {"rare": jnp.zeros(()), "n": jnp.zeros(())}, step


@HEALTHY.add
def a_metric_in_the_shape_of_the_targets():
    def step(w, extra, x, y):
        return sgd(w, x, y)[0], extra, y / (y > 0)

    return (), step


@HEALTHY.add
def a_running_accuracy_in_the_shape_of_the_weights():
    def step(w, totals, x, y):
        return sgd(w, x, y)[0], {"class_acc": totals["class_acc"] + mean_of_empty_class(y)}

    return {"class_acc": jnp.zeros(4)}, step


@HEALTHY.add
def a_history_that_starts_as_nan():
    def step(w, extra, x, y):
        (w, loss), (history, i) = sgd(w, x, y), extra
        return w, (history.at[i].set(loss), i + 1)

    return (jnp.full(4, jnp.nan), jnp.array(0)), step


@HEALTHY.add
def best_losses_that_start_at_infinity():
    def step(w, best, x, y):
        w, loss = sgd(w, x, y)
        return w, best.at[0].min(loss)

    return jnp.full(3, jnp.inf), step


@HEALTHY.add
def a_step_that_optax_skips():
    optimizer = optax.apply_if_finite(optax.sgd(0.1), 100)

    def step(w, state, x, y):
        loss, gradient = jax.value_and_grad(lambda w: jnp.sqrt(0 * w).sum())(w)
        updates, state = optimizer.update(gradient, state)
        return w + updates, state, loss, jnp.linalg.norm(gradient)

    return optimizer.init(jnp.ones(4)), step


@pytest.mark.sweep("donates")
@pytest.mark.parametrize("donates", [False, True])
@each(HEALTHY)
def test_a_healthy_jax_run_matches_an_unwatched_run(case, donates):
    def train(wrap):
        (extra, step), w, seen = case(), jnp.ones(4), []
        step = wrap(jax.jit(step, donate_argnums=(0, 1) if donates else ()))
        for _ in range(4):
            w, extra, *rest = step(w, extra, *data())
            seen.append(bits([w, extra, rest]))
        return seen

    assert train(watch) == train(lambda step: step)


def test_a_metric_is_investigated_once_and_the_loss_beside_it_is_still_caught(capsys):
    calls, step = [], jax.jit(a_metric_that_comes_before_the_loss()[1])

    @watch
    def counted(w, x, y):
        # An extra run is undone, apart from what it prints.
        print("run")
        calls.append(len(calls))
        return step(w, (), x, y)

    w, (x, y) = jnp.ones(4), data()
    for _ in range(5):
        w, *_ = counted(w, x, y)
    assert calls == [0, 1, 2, 3, 4]
    assert capsys.readouterr().out.count("run") == 5 + 1
    error = caught(counted, w, x, y * 1e20)
    assert error.report.origin.reaches == "result [3]"


def test_an_infinite_loss_is_caught_beside_an_infinite_best_loss():
    @watch
    @jax.jit
    def step(state, x, y):
        w, loss = sgd(state["w"], x, y)
        return {"w": w, "best": state["best"]}, loss

    x, y = data()
    state, _ = step({"w": jnp.ones(4), "best": jnp.array(jnp.inf)}, x, y)
    assert caught(step, state, x, y * 1e20).report.origin.reaches == "result [1]"


def test_an_overflow_of_adams_second_moment_is_caught():
    adam = optax.adam(0.1)

    @watch
    @jax.jit
    def step(w, state, scale):
        loss, gradient = jax.value_and_grad(lambda w: (w * scale).sum())(w)
        updates, state = adam.update(gradient, state)
        return w + updates, state, {"loss": loss}

    w, state, _ = step(jnp.ones(4), adam.init(jnp.ones(4)), 1.0)
    assert "nu" in caught(step, w, state, 1e25).report.origin.reaches


def test_a_baseline_that_would_corrupt_the_next_step_is_caught():
    @watch
    @jax.jit
    def step(state, x, y, reward):
        w, loss = sgd(state["w"], x, y - state["baseline"])
        return {"w": w, "baseline": state["baseline"] + jnp.log(reward)}, loss

    state, _ = step({"w": jnp.ones(4), "baseline": jnp.zeros(())}, *data(), 1.0)
    assert caught(step, state, *data(), -1.0).report.origin.op == "log"


def test_a_jax_step_that_gets_its_batch_from_pytorch_is_watched():
    state, y = {"w": jnp.ones(4)}, data()[1]

    @watch
    def step(x):
        state["w"], _ = sgd(state["w"], jnp.asarray(x.tolist()), y)

    step(torch.ones(8, 4))
    caught(step, torch.full((8, 4), math.nan))
    assert jnp.isfinite(state["w"]).all()


@pytest.mark.parametrize("name", ["v", "running_var"])
def test_a_statistic_that_overflows_in_numpy_or_python_is_caught(name):
    state = {"w": np.ones(4), name: np.ones(4) if name == "v" else 1.0}

    def step(x, factor):
        state["w"] = np.asarray(sgd(jnp.asarray(state["w"]), x, x.sum(1))[0])
        state[name] = state[name] * factor

    caught(watch(step), data()[0], math.inf)
    assert np.isfinite(state[name]).all()


def test_a_weight_that_is_named_like_a_metric_is_caught_by_what_it_does_to_the_next_step():
    state, (x, y) = {"class_head": np.ones(4, "f4")}, data()

    def step(x, change):
        sgd(jnp.array(state["class_head"]), x, y)
        state["class_head"] -= change

    caught(watch(step), x, math.inf)
    assert state["class_head"].tolist() == [1] * 4


def test_weights_in_numpy_are_tested_and_restored():
    w, (x, y) = np.ones(4, "f4"), data()

    @watch
    def step(x):
        w[:] = sgd(jnp.array(w), x, y)[0]

    step(x)
    before = w.tolist()
    caught(step, x * jnp.nan)
    assert w.tolist() == before


@pytest.mark.parametrize(("name", "shape"), [("log_std", (2,)), ("temperature", ())])
def test_a_moment_of_optax_is_state_whatever_its_name_or_shape(name, shape):
    adam, weights = optax.adam(0.1), {"w": jnp.ones(3), name: jnp.ones(shape)}

    def step(weights, state):
        gradients = jax.grad(lambda p: p["w"].sum() + 1e25 * p[name].sum())(weights)
        updates, state = adam.update(gradients, state)
        return optax.apply_updates(weights, updates), state

    assert name in caught(watch(jax.jit(step)), weights, adam.init(weights)).report.origin.reaches


def test_a_second_loss_is_caught_whatever_its_name():
    def step(w, x, y, offset):
        critic, _ = jax.value_and_grad(lambda w: w.sum() + jnp.log(offset))(w)
        w, loss = sgd(w, x, y)
        return w, {"loss": loss, "critic": critic}

    assert caught(watch(jax.jit(step)), jnp.ones(4), *data(), -1.0).report.origin.op == "log"
