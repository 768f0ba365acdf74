"""Each piece of advice, on a program that gets it. The program that follows it is then ok."""

import pytest
import torch

from edgewise import find_precision_loss
from tests.core.diagnostics import assert_ok


def normal(*shape, mean=0.0, scale=1.0, dtype=torch.float32):
    return (mean + scale * torch.randn(shape)).to(dtype)


def small():
    return normal(16, scale=1e-5)


def rotate(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return (x[:, None] @ torch.linspace(0.3, 1, 4)[None]).cos()


def rotate_in_float32(x):
    with torch.autocast(x.device.type, enabled=False):
        return (x[:, None] @ torch.linspace(0.3, 1, 4)[None]).cos().bfloat16()


def decay(x):
    for _ in range(80):
        x = x * 0.998
    return x


def gradient(x, scale=1.0):
    weight = x.clone().requires_grad_()
    loss = weight.half().float().square().sum() * 2e-8 * scale
    return torch.autograd.grad(loss, weight)[0] / scale


def line_fit(x, solve):
    design = torch.stack([torch.ones_like(x), x], 1)
    return solve(design, torch.linspace(0, 1, len(x))[:, None].square())[1]


def normal_equations(design, targets):
    return torch.linalg.solve(design.T @ design, design.T @ targets)


def rms(x):
    return x * x.square().mean().rsqrt()


def log_probabilities(x, offset):
    return (x @ x.T + offset).float().log_softmax(-1)


def scattered(x):
    return x.new_zeros(1).index_put((torch.zeros(len(x), dtype=torch.long),), x, accumulate=True)


def growing(x):
    for _ in range(24):
        x = 3.9 * x * (1 - x)
    return x


# What the advice says, the cause, the input, the buggy program, and the fixed one.
FIXES = [
    ("expm1", "cancellation", small, lambda x: x.exp() - 1, torch.expm1),
    ("log1p", "absorption", small, lambda x: (1 + x).log(), torch.log1p),
    (
        *("sin(x / 2)", "cancellation", lambda: 100 * small()),
        *(lambda x: 1 - x.cos(), lambda x: 2 * (x / 2).sin() ** 2),
    ),
    (
        *("sigmoid(-x)", "saturation", lambda: normal(16, mean=13)),
        *(lambda x: 1 - x.sigmoid(), lambda x: (-x).sigmoid()),
    ),
    (
        *("subtract the mean", "cancellation", lambda: normal(8, 32, mean=1000)),
        lambda x: x.square().mean(1) - x.mean(1).square(),
        lambda x: (x - x.mean(1, keepdim=True)).square().mean(1),
    ),
    (
        *("donot_use_mm", "inside", lambda: normal(30, 3, mean=500)),
        lambda x: torch.cdist(x, x),
        lambda x: torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist"),
    ),
    ("Disable autocast", "integers", lambda: torch.arange(300.0, 400), rotate, rotate_in_float32),
    (
        *("subtract or divide first", "integers", lambda: 2**30 + 37 * torch.arange(9)),
        *(lambda x: x.float() - x[0].float(), lambda x: (x - x[0]).float()),
    ),
    (
        *("this value, its inputs", "drift", lambda: normal(8, dtype=torch.bfloat16)),
        *(decay, lambda x: decay(x.float()).bfloat16()),
    ),
    ("scale the loss up", "underflow", lambda: normal(16), gradient, lambda x: gradient(x, 2**16)),
    (
        *("Scale the values up", "underflow", lambda: normal(64, scale=2e-4, dtype=torch.half)),
        *(rms, lambda x: rms(x * 1024)),
    ),
    (
        *("Scale the values down", "overflow", lambda: normal(64, scale=200, dtype=torch.half)),
        *(rms, lambda x: rms(x / 64)),
    ),
    (
        *("Centre and scale", None, lambda: torch.linspace(1990, 2020, 40)),
        lambda x: line_fit(x, normal_equations),
        lambda x: line_fit(x - x.mean(), normal_equations),
    ),
    (
        *("large offset", "absorption", lambda: normal(8, 4, scale=0.5, dtype=torch.bfloat16)),
        *(lambda x: log_probabilities(x, 200), lambda x: log_probabilities(x, 0)),
    ),
    (
        *("Run this operation in float32", "inside", lambda: torch.ones(999).bfloat16()),
        *(scattered, lambda x: scattered(x.float()).bfloat16()),
    ),
    (
        *("Upcasting afterwards", "cancellation", lambda: normal(16)),
        lambda x: ((x * 1.0001).tanh() - x.tanh()).double(),
        lambda x: ((x.double() * 1.0001).tanh() - x.double().tanh()).float(),
    ),
    (
        *("in float64", None, lambda: torch.linspace(0.1, 0.4, 64)),
        *(growing, lambda x: growing(x.double()).float()),
    ),
]


@pytest.mark.parametrize("mean", [0, 500])
def test_centring_is_advised_for_cdist_only_where_it_helps(mean):
    points = normal(8, 64, mean=mean).repeat(4, 1)
    before, after = (find_precision_loss(torch.cdist, x, x) for x in (points, points - mean))
    helps = after.error < before.error / 10
    is_advised = "the mean of the points" in before.culprits[0].advice
    assert is_advised == helps == bool(mean), str(before)
    # Where the exact distance is zero, a large error is no underflow.
    assert after.culprits[0].cause == "inside", str(after)


@pytest.mark.any_device
@pytest.mark.parametrize("fix", FIXES, ids=lambda fix: fix[0])
def test_the_advice_fits_and_works(fix):
    words, cause, make, buggy, fixed = fix
    # On a GPU, `index_put` and `cdist` have other kernels.
    with torch.device("cpu"):
        x = make()
        report = find_precision_loss(buggy, x)
        assert report.culprits, str(report)
        assert words in report.culprits[0].advice, str(report)
        assert cause in (None, report.culprits[0].cause), str(report)
        assert_ok(find_precision_loss(fixed, x))
