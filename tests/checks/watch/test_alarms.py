"""The loss and the training state are alarms. Metrics, placeholders and skipped steps are not."""

import copy
import math
import queue
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn

from edgewise import watch
from edgewise._checks.watch import roles
from tests.checks.watch.runs import Run, batches, caught, trained
from tests.core.diagnostics import Cases, each
from tests.stacks.states import assert_same_bits, bits

# JAX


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


def test_a_metric_is_investigated_once_and_the_loss_beside_it_is_still_caught():
    calls, step = [], jax.jit(a_metric_that_comes_before_the_loss()[1])

    @watch
    def counted(w, x, y):
        calls.append(len(calls))
        return step(w, (), x, y)

    w, (x, y) = jnp.ones(4), data()
    for _ in range(5):
        w, *_ = counted(w, x, y)
    assert calls == [0, 1, 2, 3, 4]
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


def test_an_overflow_of_adams_second_moment_is_caught_in_jax():
    adam = optax.adam(0.1)

    @watch
    @jax.jit
    def step(w, state, scale):
        loss, gradient = jax.value_and_grad(lambda w: (w * scale).sum())(w)
        updates, state = adam.update(gradient, state)
        return w + updates, state, {"loss": loss}

    w, state, _ = step(jnp.ones(4), adam.init(jnp.ones(4)), 1.0)
    assert "nu" in caught(step, w, state, 1e25).report.origin.reaches


def test_a_baseline_that_would_corrupt_the_next_step_is_caught_in_jax():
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


# PyTorch


class KeepsMetrics(Run):
    def __init__(self):
        super().__init__()
        self.model.register_buffer("recent", torch.full((8,), math.nan))
        self.model.register_buffer("lowest", torch.zeros(2))
        self.extra = [{"rare": 0.0}, torch.zeros(()), np.full(8, np.inf), []]

    def loss(self, x, y):
        loss, rare = super().loss(x, y), y[y > 100].mean()
        self.model.recent[self.count] = self.extra[2][self.count] = loss.item()
        self.model.lowest.fill_(math.inf)
        self.extra[0]["rare"] += rare.item()
        self.extra[1] += rare
        self.extra[3].append(rare)
        return loss

    def state(self):
        return {key: str(value) for key, value in super().state().items()}


def test_metrics_and_placeholders_in_pytorch_are_no_alarm_and_change_nothing():
    plain = KeepsMetrics()
    expected, _ = trained(plain, plain.step, batches())
    run = KeepsMetrics()
    state, errors = trained(run, watch(run.step), batches())
    assert not errors
    assert state == expected


@pytest.mark.parametrize("late", [0, 5])
def test_statistics_that_overflow_are_caught_and_the_whole_step_is_undone(late):
    run, data = Run(), batches(late + 1)
    step = watch(run.step)
    trained(run, step, data[:late])
    before, (x, y) = run.state(), data[late]
    error = caught(step, x * 1e20, y)
    assert error.report.origin.reaches.endswith("running_var")
    assert "The step was rolled back. " in str(error)
    assert_same_bits(run.state(), before)


def test_an_overflow_of_adams_second_moment_is_caught_and_undone():
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.Adam([weight])

    @watch
    def step(scale):
        optimizer.zero_grad()
        (weight * scale).sum().backward()
        optimizer.step()

    step(1.0)
    before = bits([weight, copy.deepcopy(optimizer.state_dict())])
    assert "exp_avg_sq" in caught(step, 1e25).report.origin.reaches
    assert_same_bits(bits([weight, optimizer.state_dict()]), before)


@pytest.mark.parametrize("way", ["data", "replaced"])
def test_an_ema_that_goes_bad_after_the_update_is_caught(way):
    run = Run()
    averages = {name: x.detach().clone() for name, x in run.model.named_parameters()}

    @watch
    def step(x, y, rate):
        run.step(x, y)
        for name, weight in run.model.named_parameters():
            if way == "data":
                averages[name].data.lerp_(weight.data, rate)
            else:
                averages[name] = averages[name].lerp(weight.data, rate)

    for batch in batches(5):
        step(*batch, 0.1)
    assert "averages['0.weight']" in str(caught(step, *batch, math.nan))


def test_a_baseline_that_would_corrupt_the_next_step_is_caught_in_pytorch():
    class WithBaseline(Run):
        baseline = 0.0

        def rewarded(self, x, y, reward):
            self.step(x, y + self.baseline)
            self.baseline = 0.9 * self.baseline + reward

    run = WithBaseline()
    step, batch = watch(run.rewarded), batches(1)[0]
    run.baseline = 0.0
    step(*batch, 1.0)
    assert caught(step, *batch, math.nan).step == 1
    assert run.baseline == 1


def test_a_baseline_that_the_caller_feeds_back_is_caught():
    run, batch, baseline = Run(), batches(1)[0], 0.0

    @watch
    def step(x, y, baseline, reward):
        run.step(x, y + baseline)
        return 0.9 * baseline + reward

    for _ in range(2):
        baseline = step(*batch, baseline, 1.0)
    assert caught(step, *batch, baseline, math.nan).step == 2


def test_a_normalizer_that_overflows_is_caught_though_the_loss_stays_finite():
    run, squares = Run(), [torch.ones(3)]

    @watch
    def step(x, y):
        squares[0] = 0.9 * squares[0] + 0.1 * x.square().mean(0)
        run.step(x / squares[0].sqrt(), y)

    x, y = batches(1)[0]
    step(x, y)
    caught(step, x * 1e21, y)
    assert squares[0].isfinite().all()


def test_what_a_metric_class_holds_is_no_alarm():
    class Metric(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("value", torch.zeros(2))

    run, metric = Run(), Metric()
    step = watch(lambda x, y: (metric.value.add_(math.nan), run.step(x, y))[1])
    assert not trained(run, step, batches(2))[1]
    assert metric.value.isnan().all()


def test_a_bad_loss_is_caught_in_autograd_grad_too():
    run = Run()

    def step(x, y):
        loss, weights = run.loss(x, y) + math.nan, list(run.model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
        run.update()

    assert caught(watch(step), *batches(1)[0]).report.origin.reaches == "the loss"


def test_a_healthy_step_that_reaches_a_queue_is_not_run_again():
    run, totals, sent = Run(), {"recall": 0.0}, queue.Queue()

    @watch
    def step(x, y):
        totals["recall"] += math.nan
        sent.put(run.step(x, y))

    assert not trained(run, step, batches(3))[1]
    assert sent.qsize() == 3


def test_the_reference_lists_the_words_that_decide(pytestconfig):
    page = (pytestconfig.rootpath / "docs/reference/watch.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\| (?:a metric|otherwise state).*\| (.*) \|$", page, re.MULTILINE)
    assert [set(x.split(", ")) for x in listed] == [roles.METRIC_WORDS, roles.STATE_WORDS]
