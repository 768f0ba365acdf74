"""A derivative that its dtype loses is not ok, and one that is merely noisy or negligible is."""

import re

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.checks.grad.small_functions import (
    doubled,
)
from tests.frameworks import FRAMEWORKS, both_modes, check, normal


def assert_ok_with_a_resolution(report):
    assert report.ok, str(report)
    assert report.resolution < 1


def test_a_gradient_that_underflows_is_undecided_and_the_scale_it_names_helps(fw):
    def scaled_by(scale):
        return check(lambda x: scale * 1e-9 * fw.xp.sin(fw.cast(x, "float32")).sum(), x)

    x = fw.array(normal(100), "float16")
    report = scaled_by(1)
    assert (report.verdict, report.checked) == ("undecided", ())
    (item,) = report.unchecked
    assert "in float16 its derivative is zero" in item.reason
    power = re.search(r"underflows.*2\*\*(\d+)", item.reason)[1]
    assert_ok_with_a_resolution(scaled_by(2 ** int(power)))


def test_an_underflow_is_named_though_the_forward_pass_rounds_too():
    torch.manual_seed(0)
    model, x = nn.Linear(64, 64).half(), torch.randn(512, 64).half()
    y = model(x).detach().float() + 3e-4 * torch.randn(512, 64).sign()

    def loss(model):
        return functional.mse_loss(model(x).float(), y)

    assert not torch.autograd.grad(loss(model), model.weight)[0].any()
    report = check(loss, model)
    assert [item.what for item in report.unchecked] == ["argument 0 weight", "argument 0 bias"]
    assert "underflows" in report.unchecked[0].reason


def test_an_underflow_in_one_array_is_not_hidden_by_the_others(fw):
    def loss(a, b):
        return (fw.cast(a, "float32") + 1e-8 * fw.cast(b, "float32")).sum()

    report = check(loss, fw.array(normal(100), "float16"), fw.array(normal(100), "float16"))
    assert [item.what for item in report.unchecked] == ["argument 1"]
    assert [array.argnum for array in report.checked] == [0]


@pytest.mark.parametrize(
    ("scale", "verdict"), [(1.0, "undecided"), (2.0**16, "ok"), (2.0**50, "ok")]
)
def test_a_step_is_checked_at_the_scale_of_its_loss_scaler(scale, verdict):
    torch.manual_seed(0)
    model, x = nn.Linear(8, 8), torch.randn(16, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler(x.device.type, init_scale=scale)

    def step(x):
        with torch.autocast(x.device.type, torch.float16):
            loss = 1e-6 * model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    assert check(step, x).verdict == verdict


@both_modes
def test_a_saturated_layer_is_not_hidden_by_the_others(mode):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(16, 8)
    model[0].bias.data += 12
    report = check(lambda model: model(x).square().mean(), model, mode=mode)
    assert [item.what for item in report.unchecked] == ["argument 0 0.weight", "argument 0 0.bias"]
    assert "softmax saturates" in report.unchecked[0].reason


def test_a_default_epsilon_that_decides_the_derivative_is_named_and_passing_it_helps():
    x = torch.tensor(normal(4, 8) * [[0], [1], [1], [1]], dtype=torch.float32).requires_grad_()
    assert "default `eps`" in check(nn.RMSNorm(8), x).unchecked[0].reason
    assert_ok_with_a_resolution(check(nn.RMSNorm(8, eps=1e-6), x))


def loss_through_norm(fw, dtype, seed=1):
    """The norm divides the scale out again, but for its epsilon."""

    def loss(scale, weights):
        h = scale * fw.constant(normal(64, 16, seed=seed), dtype)
        h = h / fw.xp.sqrt((h * h).mean(0) + 1e-5)
        return fw.xp.sin(fw.cast(h * weights, "float32")).sum()

    return loss, fw.array(2 + normal(16) / 4, dtype), fw.array(normal(64, 16, seed=2), dtype)


def test_a_derivative_that_is_noise_beside_the_gradient_counts_as_zero(fw):
    report = check(*loss_through_norm(fw, "bfloat16"))
    assert_ok_with_a_resolution(report)
    assert report.checked[0].resolution is None
    assert "argument 0 is correct in float64" in report.notes[-1]


@pytest.mark.sweep("seed", keep=5)
@pytest.mark.parametrize("seed", range(10, 30))
def test_such_noise_is_not_taken_for_a_steady_error_by_chance(seed):
    assert_ok_with_a_resolution(check(*loss_through_norm(FRAMEWORKS["torch"], "bfloat16", seed)))


def test_noise_that_is_all_there_is_does_not_count_as_zero(fw):
    assert not check(*loss_through_norm(fw, "bfloat16"), argnums=0).ok


@pytest.mark.parametrize("factor", [0, 2])
def test_a_bug_in_a_tiny_and_noisy_array_does_not_pass_as_noise(factor):
    def report(factor):
        def hook(gradient):
            return gradient * (factor if gradient.dtype == torch.float32 else 1)

        def loss(layer):
            weight = layer.linear1.weight.clone()
            weight.register_hook(hook)
            with torch.autocast(x.device.type, torch.bfloat16):
                y = torch.func.functional_call(layer, {"linear1.weight": weight}, x)
            return functional.mse_loss(y.float(), torch.linspace(-1, 1, y.numel()).view(y.shape))

        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(32, 2, 32, 0.0, "gelu", batch_first=True)
        x = torch.randn(2, 20, 32)
        return check(loss, layer)

    assert_ok_with_a_resolution(report(1))
    assert not report(factor).ok


@pytest.mark.parametrize("offset", [1e15, -1e30])
def test_a_derivative_that_is_too_tiny_to_measure_is_not_taken_for_zero(fw, offset):
    report = check(lambda x: (doubled(fw)(x) + offset).sum(), fw.array([0.3, 0.7]))
    assert not report.ok, str(report)


def sine_with_a_factor_in_float32(fw, factor):
    def derivative(x):
        return fw.xp.cos(x) * (factor if "32" in str(x.dtype) else 1)

    return fw.with_slope(fw.xp.sin, derivative)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "ok"), (1.05, "wrong")])
def test_a_rule_is_not_blamed_for_a_matrix_product_over_a_vocabulary(fw, factor, verdict):
    def loss(x):
        logits = sine_with_a_factor_in_float32(fw, factor)(x) @ head
        return fw.xp.log(fw.xp.exp(logits - logits[:, :1]).sum(1)).sum()

    # As in GPT-2, all tokens share a large component, which cancels in the gradient.
    weights = normal(8, 50_000, seed=1) / 10
    weights[0] += 30
    head = fw.constant(weights)
    # On a GPU, JAX would multiply in TF32, which really loses this derivative.
    with jax.default_matmul_precision("highest"):
        report = check(loss, fw.array(normal(9, 8)))
    assert report.verdict == verdict, str(report)


@pytest.mark.parametrize("shared", [0.3, 10])
@pytest.mark.parametrize("factor", [1, 2])
def test_a_rule_is_not_blamed_for_a_softmax_over_a_vocabulary(fw, shared, factor):
    def loss(x):
        logits = sine_with_a_factor_in_float32(fw, factor)(x) * head + favourite
        return -log_softmax(logits, -1)[:, 1].sum()

    log_softmax = jax.nn.log_softmax if fw is FRAMEWORKS["jax"] else torch.log_softmax
    head = fw.constant(normal(50_000, seed=1) / 10 + shared)
    # Beside one likely token, the others are rounded away in the sum.
    favourite = fw.constant(17.0 * (np.arange(50_000) == 0))
    report = check(loss, fw.array(normal(9, 1)))
    assert (report.verdict == "wrong") == (factor != 1), str(report)
    assert all("% from the exact one" in item.reason for item in report.unchecked)
