"""A watched step is still the user's step, and its error names whatever was not restored."""

import copy
import gc
import math
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from edgewise import watch
from edgewise._checks.watch.in_torch import gradients
from tests.checks.watch.runs import Run, assert_bad_batches_are_skipped, batches, caught, trained
from tests.core.diagnostics import each
from tests.core.readers import Loader
from tests.stacks.states import assert_same_bits, bits


def test_a_loader_is_restarted_for_each_epoch():
    run, loader = Run(), Loader(batches(2))
    epoch = watch(lambda loader: [run.step(*batch) for batch in loader])
    assert [len(epoch(loader)) for _ in range(3)] == [2, 2, 2]


class Agent(Run):
    def __init__(self):
        super().__init__()
        self.step = watch(self.step)


class Decorated(Run):
    @watch
    def step(self, x, y):
        return super().step(x, y)


@watch
def decorated(x):
    decorated.calls += 1
    return x.log()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@each([Agent, Decorated])
def test_a_copy_of_a_watched_agent_trains_itself_and_is_watched_too(case, clone):
    original = case()
    original.step(*batches(1)[0])
    other, before = clone(original), bits(original.model.state_dict())
    other.step(*batches(1)[0])
    assert (original.count, other.count) == (1, 2)
    assert_same_bits(bits(original.model.state_dict()), before)
    caught(other.step, *batches(1, bad=[0])[0])


def test_a_decorated_function_is_pickled_by_name_and_keeps_its_attributes():
    assert pickle.loads(pickle.dumps(decorated)) is copy.deepcopy(decorated) is decorated
    decorated.calls = 0
    decorated(torch.ones(1))
    caught(decorated, -torch.ones(1))
    assert decorated.calls == 1


def test_a_step_that_runs_only_after_its_call_is_refused():
    def generator(x):
        yield x.log()

    async def coroutine(x):
        return x.log()

    for step in (generator, coroutine):
        with pytest.raises(TypeError, match="generator or a coroutine"):
            watch(step)
    with pytest.raises(TypeError, match="generator or a coroutine"):
        watch(lambda x: generator(x))(torch.ones(1))


# Accumulation


def accumulated(bad_batch=None):
    """The gradients that two functions add up from one input buffer that is used again."""
    run, buffers = Run(), batches(1)[0]
    first, second = (watch(lambda x, y: run.loss(x, y).backward()) for _ in range(2))
    error = None
    for batch in batches(3):
        first(*map(torch.Tensor.copy_, buffers, batch))
        if bad_batch:
            error = caught(second, *map(torch.Tensor.copy_, buffers, bad_batch))
        second(*map(torch.Tensor.copy_, buffers, batch))
    return bits([weight.grad for weight in run.model.parameters()]), error


def test_a_bad_call_keeps_the_gradients_that_other_calls_accumulated():
    assert_same_bits(accumulated(batches(1, bad=[0])[0])[0], accumulated()[0])


def test_with_no_room_for_a_copy_gradients_survive_a_bad_loss_and_not_a_bad_gradient(monkeypatch):
    monkeypatch.setattr(gradients, "_has_room_for", lambda gradients: not gradients)
    x, y = batches(1)[0]
    found, error = accumulated([x * math.nan, y])
    assert_same_bits(found, accumulated()[0])
    assert "The step was rolled back. " in str(error)
    assert error.report.origin.argnum == 0
    error = accumulated(batches(1, bad=[0])[0])[1]
    assert "could not be restored, and were set to zero" in " ".join(error.report.notes)
    assert "The step was rolled back, except" in str(error)


@pytest.mark.parametrize("is_enabled", [False, True])
def test_a_scaler_that_is_never_used_does_not_excuse_an_accumulated_gradient(is_enabled):
    run = Run()
    run.scaler = torch.amp.GradScaler(torch.get_default_device().type, enabled=is_enabled)
    step = watch(lambda x, y: run.scaler and run.loss(x, y).backward())
    assert [error.step for error in trained(run, step, batches(4, bad=[2]))[1]] == [2]


def test_accumulation_keeps_no_batch_alive():
    run, references = Run(), []
    step = watch(lambda x, y: nn.functional.mse_loss(run.model(x), y).backward())
    for _ in range(5):
        x, y = batches(1)[0]
        step(x, y)
        references.append(weakref.ref(x))
    gc.collect()
    assert [reference() is None for reference in references] == [True] * 4 + [False]


# What changes before the optimizer runs


class Sam(Run):
    def step(self, x, y):
        weights = [self.access(weight) for weight in self.model.parameters()]
        self.optimizer.zero_grad()
        self.loss(x, y).backward()
        moves = [0.05 * weight.grad for weight in self.model.parameters()]
        torch._foreach_add_(weights, moves)
        self.optimizer.zero_grad()
        self.loss(x, y).backward()
        torch._foreach_sub_(weights, moves)
        self.update()

    access = staticmethod(torch.Tensor.detach)


class SamThroughData(Sam):
    access = staticmethod(lambda weight: weight.data)


class SamThatReturnsExactly(Run):
    def step(self, x, y):
        weights = list(self.model.parameters())
        gradients = torch.autograd.grad(self.loss(x, y), weights)
        before = [weight.data.clone() for weight in weights]
        torch._foreach_add_([weight.data for weight in weights], gradients)
        self.optimizer.zero_grad()
        self.loss(x, y).backward()
        for weight, old in zip(weights, before, strict=True):
            weight.data.copy_(old + 0 * weight.data)
        self.update()


class Teacher(Run):
    def __init__(self):
        super().__init__()
        self.extra = list(copy.deepcopy(self.model).requires_grad_(False).parameters())

    def step(self, x, y):
        for average, weight in zip(self.extra, self.model.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.1)
        return super().step(x, y)


@pytest.mark.parametrize(
    ("case", "bad"), [(Sam, 0), (SamThroughData, 0), (SamThatReturnsExactly, 0), (Teacher, 3)]
)
def test_weights_that_move_before_the_update_are_restored(case, bad):
    assert_bad_batches_are_skipped(case, bad=(bad, 5), count=7)


def test_a_write_that_first_comes_in_the_bad_step_is_named():
    run = Run()
    target = copy.deepcopy(run.model).requires_grad_(False)

    @watch
    def step(x, y):
        if run.count == 5:
            target[0].weight.data.copy_(run.model[0].weight)
        run.step(x, y)

    (error,) = trained(run, step, batches(6, bad=[5]))[1]
    assert "could not be restored: target.0.weight." in " ".join(error.report.notes)


def test_large_data_and_files_are_named(tmp_path):
    run, priorities, records = Run(), np.ones(1_000_000), [{"seen": 0} for _ in range(2000)]

    @watch
    def step(x, y):
        priorities[0] = records[0]["seen"] = math.nan
        records.append({})
        torch.save(x, tmp_path / "last.pt")
        run.step(x, y)

    notes = " ".join(caught(step, *batches(1, bad=[0])[0]).report.notes)
    assert all(name in notes for name in ("priorities", "records", "last.pt")), notes
    assert len(records) == 2000
