"""In PyTorch, the loss and the training state are alarms. Metrics and placeholders are not."""

import copy
import math
import queue
import re

import numpy as np
import pytest
import torch
from torch import nn

from edgewise import watch
from edgewise._checks.watch import roles
from tests.checks.watch.runs import Run, batches, caught, trained
from tests.stacks.states import assert_same_bits, bits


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


def test_metrics_and_placeholders_are_no_alarm_and_change_nothing():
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


def test_a_baseline_that_would_corrupt_the_next_step_is_caught():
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
