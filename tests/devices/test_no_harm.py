"""On a GPU too, a diagnosed or watched run ends in the same state as a plain run."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import edgewise as ew
from tests.devices import models


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("diagnostic", [ew.check_grad, ew.find_nonfinite, ew.find_precision_loss])
def test_the_dropout_of_cudnn_goes_on_as_it_would_have(diagnostic, steps_before):
    def random_numbers(is_diagnosed):
        torch.manual_seed(0)
        lstm, x = nn.LSTM(4, 4, 2, dropout=0.5), torch.randn(3, 2, 4)
        for _ in range(steps_before):
            lstm(x)
        if is_diagnosed:
            diagnostic(lambda x: F.dropout(lstm(x)[0]), x)
        return lstm(x)[0].tolist(), torch.rand(3).tolist()

    assert random_numbers(is_diagnosed=True) == random_numbers(is_diagnosed=False)


@pytest.mark.parametrize("flattens", [False, True])
@pytest.mark.parametrize("diagnostic", [ew.find_nonfinite, ew.find_precision_loss])
def test_the_flat_weights_of_an_lstm_are_restored_after_a_step(diagnostic, flattens):
    task = models.lstm()
    train = models.training_step(task)

    def step(batch):
        if flattens:
            task.model.flatten_parameters()
        return train(batch)

    def weights():
        return [(weight.data_ptr(), weight.tolist()) for weight in task.model.parameters()]

    before = weights()
    report = diagnostic(step, task.batch)
    assert weights() == before
    assert report.ok, str(report)


def test_the_generator_is_restored_after_fused_attention():
    layer, x, _ = models.encoder()
    before = torch.cuda.get_rng_state()
    ew.find_precision_loss(layer, x)
    assert torch.cuda.get_rng_state().equal(before)


_FIRST_USE = """
import torch, edgewise
torch.manual_seed(1)
x = torch.randn(8, requires_grad=True)
edgewise.check_grad(lambda x: torch.manual_seed(2) and x.sin(), x)
assert not torch.cuda.is_initialized()
edgewise.check_grad(lambda x: torch.dropout(x.cuda(), 0.5, True).sin(), x)
after = torch.rand(4, device="cuda")
torch.manual_seed(1)
assert after.equal(torch.rand(4, device="cuda"))
"""


def test_the_rng_state_is_replayed_and_restored_when_fn_is_the_first_to_use_the_gpu():
    done = subprocess.run([sys.executable, "-c", _FIRST_USE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_watch_stops_an_optimizer_that_runs_within_backward():
    model = nn.Linear(4, 4)
    optimizers = {weight: torch.optim.SGD([weight], 0.1) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)

    @ew.watch
    def step(factor):
        (model(torch.ones(4)).square().sum() * factor).sqrt().backward()

    for _ in range(3):
        step(1.0)
    before = [weight.tolist() for weight in model.parameters()]
    with pytest.raises(ew.NonfiniteError) as caught:
        step(0.0)
    assert caught.value.report.origin.op == "sqrt"
    assert [weight.tolist() for weight in model.parameters()] == before


def test_watch_names_a_nan_after_attention_and_restores_the_generator():
    task = models.encoder()
    optimizer = torch.optim.AdamW(task.model.parameters())

    @ew.watch
    def step(factor):
        optimizer.zero_grad()
        (task.loss_of(task.model, task.batch) * factor).sqrt().backward()
        optimizer.step()

    step(1.0)
    before = torch.cuda.get_rng_state()
    with pytest.raises(ew.NonfiniteError) as caught:
        step(0.0)
    assert caught.value.report.origin.op == "sqrt"
    assert torch.cuda.get_rng_state().equal(before)


def test_the_running_statistics_of_cudnn_are_followed_and_restored():
    task = models.convolutions()
    step, norm = models.training_step(task), task.model[1]
    before = [buffer.tolist() for buffer in norm.buffers()]
    report = ew.find_precision_loss(step, task.batch)
    assert any("running_var" in result.name for result in report.results)
    ew.find_nonfinite(step, task.batch)
    ew.check_grad(models.loss_function(task), task.model, task.batch)
    assert [buffer.tolist() for buffer in norm.buffers()] == before


def test_the_marks_that_a_compiler_leaves_on_an_argument_are_no_output():
    def marking(x):
        # As PyTorch 2.11 does to each tensor with a dynamic shape that a compiled graph saves.
        x._dynamo_weak_dynamic_indices = {0, 1}
        return x.sin()

    x = torch.randn(3, 4)
    report = ew.find_divergence(torch.sin, marking, x)
    assert report.ok, str(report)
    assert not vars(x)
