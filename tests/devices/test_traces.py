"""A trace from the CPU against a run on the GPU, and the other way round."""

import copy

import pytest
import torch
from torch import nn

import edgewise as ew
from tests.checks.divergence.answers import assert_same

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("gpu")]


@pytest.fixture(params=[("cpu", "cuda"), ("cuda", "cpu")], ids="-to-".join)
def compare(request, tmp_path):
    def across(model, changed, x, **options):
        there, here = request.param
        ew.save_trace(tmp_path / "a.trace", copy.deepcopy(model).to(there), x.to(there), **options)
        return ew.find_divergence(tmp_path / "a.trace", copy.deepcopy(changed).to(here), x.to(here))

    return across


def convnet(**options):
    torch.manual_seed(0)
    layers = nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.GELU(**options), nn.Conv2d(32, 32, 3)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))


@pytest.mark.parametrize("grad", [False, True])
def test_a_healthy_model_is_the_same_and_the_gpu_is_named(compare, grad):
    report = compare(convnet(), convnet(), torch.randn(8, 16, 8, 8), grad=grad)
    assert_same(report)
    assert torch.cuda.get_device_name() in report.notes[-1]
    assert "on the CPU" in report.notes[-1]


def test_a_bug_smaller_than_tf32_is_named(compare):
    report = compare(convnet(), convnet(approximate="tanh"), torch.randn(8, 16, 8, 8))
    assert (report.verdict, report.suspects[0].module) == ("different", "2"), str(report)


def test_dropout_is_undecided_since_its_masks_differ_between_devices(compare):
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout())
    report = compare(model, model, torch.randn(8, 16))
    assert report.verdict == "undecided"
    assert "If this is dropout, turn it off" in report.unchecked[0].reason
