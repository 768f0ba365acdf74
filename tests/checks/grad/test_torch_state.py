"""Every run of a PyTorch function starts from the same state, which is restored afterwards."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.checks.grad.small_functions import randn
from tests.frameworks import Torch, both_modes, check

doubled = Torch().with_slope(torch.clone, lambda x: 2.0)


def test_a_tensor_that_a_class_holds_is_checked_and_restored():
    class Holder:
        weight = randn(3)
        calls = torch.zeros(())

    Holder.weight.grad = gradient = torch.ones(3)

    def fn():
        Holder.calls += 1
        return doubled(Holder.weight) * Holder.calls

    (mismatch,) = check(fn, framework="torch").mismatches
    assert (mismatch.path, Holder.calls.item()) == ("Holder.weight", 0)
    assert Holder.weight.grad is gradient


@both_modes
def test_tensors_with_a_history_keep_it(mode):
    base = randn(3)
    given, captured = base.exp(), base.sin()
    loss = (given * captured).sum()
    assert check(lambda x: x.mul_(2) * captured * base, given, mode=mode).verdict == "ok"
    loss.backward()
    torch.testing.assert_close(base.grad, base.exp() * (base.sin() + base.cos()))


@pytest.mark.parametrize(
    "noisy",
    [
        lambda x: x * torch.randn(40),
        lambda x: x * torch.randn_like(x) * torch.rand_like(x, dtype=torch.float32),
        lambda x: x * torch.empty_like(x).exponential_(),
        lambda x: x * torch.normal(torch.zeros_like(x), 1.0),
        lambda x: torch.native_dropout(x, 0.5, True)[0],
        lambda x: functional.gumbel_softmax(x),
        lambda x: torch.distributions.Normal(x, x.exp()).rsample(),
        lambda x: x * random.random() * np.random.rand(),
        lambda x: checkpoint(lambda y: y * torch.rand_like(y), x, use_reentrant=False),
    ],
    ids=[
        "randn",
        "like",
        "in place",
        "normal",
        "dropout",
        "gumbel",
        "rsample",
        "host",
        "checkpoint",
    ],
)
def test_random_numbers_are_replayed_in_the_float64_run(noisy):
    x = randn(40)
    state = torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]
    report = check(noisy, x)
    assert (report.verdict, report.measured_in) == ("ok", "float64"), str(report)
    assert torch.get_rng_state().equal(state[0])
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), state[1:])


def test_generators_of_ones_own_are_replayed():
    generator = torch.Generator(torch.get_default_device()).manual_seed(1)
    numpy_generator, state = np.random.default_rng(1), generator.get_state()

    def noisy(x):
        return x * torch.randn(3, generator=generator) * numpy_generator.random()

    assert check(noisy, randn(3)).verdict == "ok"
    assert generator.get_state().equal(state)
    assert numpy_generator.random() == np.random.default_rng(1).random()


def test_a_backward_that_samples_a_new_mask_is_wrong():
    def dropout(x):
        return x * (torch.rand_like(x) > 0.5)

    assert check(Torch().with_backward(dropout, lambda g, x: dropout(g)), randn(30)).mismatches


@pytest.mark.parametrize("is_buggy", [False, True])
def test_a_whole_training_step(is_buggy):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    before = copy.deepcopy(model.state_dict())

    def step(model, optimizer, x):
        optimizer.zero_grad()
        loss = (doubled if is_buggy else torch.sin)(model(x)).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    report = check(step, model, optimizer, torch.randn(5, 3))
    assert report.verdict == ("wrong" if is_buggy else "ok"), str(report)
    assert not optimizer.state
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.any_device
@pytest.mark.parametrize("memory", ["numpy", "shared", "own"])
def test_a_weight_is_restored_in_the_memory_that_it_has(memory):
    data = torch.from_numpy(np.ones(3, "float32")) if memory == "numpy" else torch.ones(3)
    weight = nn.Parameter(data.share_memory_() if memory == "shared" else data)
    optimizer, address = torch.optim.SGD([weight], 0.1), weight.data_ptr()

    def step():
        weight.square().sum().backward()
        optimizer.step()

    assert check(step).verdict == "ok"
    assert (weight.tolist(), weight.data_ptr(), weight.grad) == ([1, 1, 1], address, None)


@pytest.mark.parametrize("failing_run", [1, 3])
def test_everything_is_restored_after_an_exception(failing_run):
    x, buffer, log, runs = randn(3), torch.zeros(3), {"seen": []}, itertools.count(1)
    x.grad = gradient = torch.ones(3)
    pending, data, state = (x * buffer).sum(), x.data_ptr(), torch.get_rng_state()

    def fn(x, buffer, log):
        buffer += torch.rand(3)
        log["seen"].append(1)
        if next(runs) == failing_run:
            raise KeyboardInterrupt
        return x * buffer

    with pytest.raises(KeyboardInterrupt):
        check(fn, x, buffer, log)
    assert (x.dtype, x.data_ptr(), buffer.tolist()) == (torch.float32, data, [0, 0, 0])
    assert x.grad is gradient
    assert log == {"seen": []}
    assert torch.get_rng_state().equal(state)
    pending.backward()


def test_a_cache_that_a_module_fills_is_dropped():
    class Rotary(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(len(x), dtype=x.dtype).cos()
            return x * self.table

    model = Rotary()
    assert check(lambda x: model(x), randn(4)).verdict == "ok"
    assert model.table is None


def test_a_backward_that_overwrites_what_it_saved():
    x = randn(5)
    before = x.detach().clone()
    thrifty = Torch().with_backward(torch.sin, lambda g, x: x.data.cos_().mul_(g))
    assert check(thrifty, x).verdict == "ok"
    assert x.equal(before)
