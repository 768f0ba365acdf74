"""Small training runs in PyTorch, and their comparison with an unwatched run."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from edgewise import NonfiniteError, watch
from tests.core.diagnostics import assert_born_in
from tests.core.snapshots import seed_global_generators
from tests.stacks.states import assert_same_bits, bits


def distance(prediction, y):
    """Its gradient is NaN for a row whose weight, `y[:, 0]`, is zero."""
    squares = (prediction - y).square().sum(-1) * y[:, 0].abs()
    return squares.sqrt().mean()  # <- here


def batches(count=6, bad=()):
    generator = torch.Generator(torch.get_default_device()).manual_seed(1)
    found = [[torch.randn(8, n, generator=generator) for n in (3, 2)] for _ in range(count)]
    for position in bad:
        found[position][1][5, 0] = 0
    return found


class Run:
    """Dropout, batch norm, a schedule, a counter and random numbers from all three global RNGs."""

    optimizer_options = ()

    def __init__(self):
        seed_global_generators(0)
        layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.25), nn.Linear(4, 2)
        self.model = nn.Sequential(*layers)
        self.optimizer = self.make_optimizer()
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9)
        self.count, self.history, self.extra = 0, [], []

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), 0.01, **dict(self.optimizer_options))

    def loss(self, x, y):
        self.count += 1
        loss = distance(self.model(x + 0.01 * (random.random() + np.random.rand())), y)
        self.history.append(loss.detach())
        return loss

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = self.loss(x, y)
        loss.backward()
        self.update()
        return loss.detach()

    def update(self):
        self.optimizer.step()
        self.scheduler.step()

    def state(self):
        parts = [self.model, self.optimizer, self.scheduler]
        rng_states = torch.get_rng_state(), random.getstate(), np.random.get_state()
        own = [self.count, self.history, self.extra]
        return bits([[x.state_dict() for x in parts], *own, rng_states])


def trained(run, step, data):
    """The state after a run that goes on past each error, and those errors."""
    errors, results = [], []
    for batch in data:
        try:
            results.append(step(*batch))
        except NonfiniteError as error:
            errors.append(error)
    return run.state() | bits(results), errors


def assert_bad_batches_are_skipped(make, bad=(3,), count=6):
    """A watched run on data with bad batches ends as a plain one on the data without them."""
    data, plain = batches(count, bad), make()
    expected, _ = trained(
        plain, plain.step, [x for i, x in enumerate(batches(count)) if i not in bad]
    )
    run = make()
    state, errors = trained(run, watch(run.step), data)
    assert [error.step for error in errors] == [n - i for i, n in enumerate(bad)]
    for error, position in zip(errors, bad, strict=True):
        assert_born_in(error.report, distance)
        assert "be restored" not in " ".join(str(error).split()), str(error)
        assert_same_bits(bits(error.arguments), bits(batches(count, bad)[position]))
    assert_same_bits(state, expected)


def caught(step, *args, **kwargs):
    with pytest.raises(NonfiniteError) as raised:
        step(*args, **kwargs)
    return raised.value
