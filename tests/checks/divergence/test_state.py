"""What a call changes in place is compared too: arguments, objects, weights and optimizers."""

import itertools
import time
import types
from collections import OrderedDict

import pytest
import torch
from torch import nn

from edgewise import find_divergence
from tests.checks.divergence.answers import assert_different, assert_same, normal

X = normal(6, 8)


def changing(change):
    box = types.SimpleNamespace(count=0, misses=0, limit=1, cache=X + 1, other=X + 2, queue=[4, 5])
    box.train, box.valid, box.recent = torch.zeros(8), torch.zeros(8), OrderedDict(a=X, b=X)
    return lambda x: (change(box), x.sin())[1]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda box: box.train.add_(X[0]), lambda box: box.valid.add_(X[0])),
        (lambda box: setattr(box, "count", 7), lambda box: setattr(box, "misses", 7)),
        (lambda box: box.recent.update({5: X + 1}), lambda box: box.recent.update({6: X + 1})),
        (lambda box: box.recent.pop("a"), lambda box: box.recent.pop("b")),
        (
            lambda box: setattr(box, "pair", (box.cache, box.other)),
            lambda box: setattr(box, "pair", (box.other, box.cache)),
        ),
    ],
    ids=["array", "counter", "key", "removed key", "order"],
)
def test_the_same_change_in_another_place_is_not_ok(first, second):
    assert not find_divergence(changing(first), changing(second), X).ok


def test_two_models_that_one_object_holds_are_the_same():
    norms = types.SimpleNamespace(first=nn.BatchNorm1d(8), second=nn.BatchNorm1d(8))
    assert_same(find_divergence(lambda x: norms.first(x), lambda x: norms.second(x), X))


def test_gradients_that_one_side_does_not_clear():
    def training(clears):
        weight = X.clone().requires_grad_()
        weight.grad = X.clone()
        optimizer = torch.optim.SGD([weight], 0.1)
        return lambda: (optimizer.step(), clears and optimizer.zero_grad())[0]

    assert_same(find_divergence(training(True), training(True)))
    assert not find_divergence(training(True), training(False)).ok


def test_adams_step_on_a_gradient_that_is_only_noise_is_the_same():
    def training(order):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters())

        def step(x):
            model(order(x)).sin().mean().backward()
            optimizer.step()

        return step

    report = find_divergence(training(torch.clone), training(torch.flipud), X)
    assert_same(report)
    assert report.gap.rtol < 1e-4
    assert any("model.0.bias" in note for note in report.notes), str(report)


def test_a_scheduler_that_one_side_does_not_step():
    def training(steps_the_scheduler):
        torch.manual_seed(0)
        model = nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)

        def step(x):
            model(x).sum().backward()
            optimizer.step()
            if steps_the_scheduler:
                scheduler.step()

        return step

    assert_same(find_divergence(training(True), training(True), X))
    report = find_divergence(training(True), training(False), X)
    assert (report.verdict, report.gap.output) == ("different", "scheduler.last_epoch")


@pytest.mark.parametrize(
    "change",
    [
        lambda box: setattr(box, "count", 1),
        lambda box: setattr(box, "cache", None),
        lambda box: setattr(box, "cache", box.other),
        lambda box: setattr(box, "fresh", X * 2),
        lambda box: box.queue.pop(),
        lambda box: setattr(box, "queue", []),
        lambda box: box.recent.move_to_end("a"),
    ],
    ids=["a value that it holds", "cleared", "rebound", "new", "popped", "emptied", "reordered"],
)
def test_a_change_that_one_side_makes_is_not_ok(change):
    assert_same(find_divergence(changing(change), changing(change), X))
    assert not find_divergence(changing(change), changing(id), X).ok


def test_a_timer_on_one_side_is_noted():
    ticks, log = itertools.count(), {}

    def timed(x):
        log["nanoseconds"] = next(ticks)
        return x.sin()

    report = find_divergence(torch.sin, timed, X)
    assert_same(report)
    assert any("timer" in note for note in report.notes)


def test_an_argument_that_one_side_overwrites_is_a_difference():
    report = find_divergence(torch.sin, torch.sin_, normal(9))
    assert (report.verdict, report.gap.output) == ("different", "argument 0")


def adamw_step(frozen=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    optimizer = torch.optim.AdamW(list(model.parameters())[frozen:], **options)
    log = {"seconds": 0.0}

    def step(x):
        model.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        log["seconds"] = time.perf_counter() % 1e-4
        return loss

    return step


def test_steps_are_compared_by_what_they_change():
    x = normal(8, 4)
    assert_same(find_divergence(adamw_step(), adamw_step(foreach=True), x))
    report = find_divergence(adamw_step(), adamw_step(weight_decay=0.1), x)
    assert_different(report)
    assert report.suspects[0].source == "optimizer.step()"


def test_a_weight_that_one_side_does_not_update_is_a_difference():
    report = find_divergence(adamw_step(), adamw_step(frozen=True), normal(8, 4))
    assert (report.verdict, report.gap.output) == ("different", "model.0.weight"), str(report)
