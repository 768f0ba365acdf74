"""On a device without float64, such as Apple's, each diagnostic answers or says what to do."""

import pytest
import torch

import edgewise as ew
from tests.devices import models


@pytest.fixture(autouse=True)
def no_float64(stand_in):
    with stand_in.without_float64():
        yield


def test_check_grad_passes_a_right_rule_and_finds_a_wrong_one():
    x = torch.randn(5, requires_grad=True)
    report = ew.check_grad(torch.sin, x, order=2)
    assert (report.ok, "to the CPU with `.cpu()`" in str(report)) == (True, True)
    assert ew.check_grad(torch.sin, x, mode="forward").ok
    assert ew.check_grad(lambda x: x * x.detach(), x, raise_exception=False).verdict == "wrong"


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
@pytest.mark.parametrize("build", [models.encoder, models.lstm])
def test_check_grad_does_not_call_a_stock_model_wrong(build, dtype):
    task = build()
    loss = models.loss_function(task, dtype)
    x = task.batch[:1, :2].clone().requires_grad_()
    report = ew.check_grad(loss, task.model, x, argnums=1, raise_exception=False)
    assert report.verdict != "wrong", str(report)
    assert "has no float64" in str(report)


@pytest.mark.any_device
@pytest.mark.parametrize(
    "diagnostic", [ew.find_precision_loss, lambda fn, x: ew.find_divergence(fn, fn, x)]
)
def test_a_check_that_needs_float64_says_what_to_do_and_that_works(diagnostic):
    x = torch.randn(5, device="cuda")
    (unchecked,) = diagnostic(torch.sin, x).unchecked
    assert "has no float64. Move the model and its inputs to the CPU" in unchecked.reason
    assert diagnostic(torch.sin, x.cpu()).ok


def test_the_others_need_none():
    task = models.encoder()
    step, x = models.training_step(task), -task.batch.abs()
    assert ew.find_nonfinite(lambda x: step(x.log()), x).origin.op == "log"
    assert not ew.find_promotions(lambda x: x.half() * x, x).ok
    assert ew.find_perturbation(torch.sin, x).ok
    with pytest.raises(ew.NonfiniteError, match="`log`"):
        ew.watch(lambda x: step(x.log()))(x)
