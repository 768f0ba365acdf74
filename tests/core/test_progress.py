"""Long work reports its progress, and its cost is linear in the size of the input."""

import re
import sys

import pytest
import torch

from edgewise import find_divergence, find_precision_loss
from edgewise._core import progress
from tests.core.diagnostics import against_itself


def test_progress_counts_the_operations_within_a_run(fw, monkeypatch, capsys):
    def chain(x):
        for _ in range(5):
            x = fw.xp.tanh(x)
        return x

    monkeypatch.delenv("EDGEWISE_PROGRESS", raising=False)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    find_divergence(chain, chain, fw.constant([0.3, 0.7]))
    pattern = r"the candidate in float64, run \d, operation (\d+) of about \d+"
    assert {"1", "2", "3", "4", "5"} <= set(re.findall(pattern, capsys.readouterr().err))


def lines_run_in_edgewise(action):
    total = 0

    def count(frame, event, arg):
        nonlocal total
        total += 1
        return count

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: count if "/edgewise/_" in frame.f_code.co_filename else None)
    try:
        action()
    finally:
        sys.settrace(before)
    return total


@pytest.mark.parametrize("diagnose", [against_itself, find_precision_loss])
@pytest.mark.parametrize("how", ["floats", "arrays", "stored"])
def test_the_work_is_linear_in_the_number_of_outputs(diagnose, how):
    def work(size):
        def fn(x):
            if how == "stored":
                return torch._foreach_mul_(weights, 1.5)
            return (x * 2).tolist() if how == "floats" else [item * 2 for item in x]

        weights = [torch.rand(2) for _ in range(size)]
        return lines_run_in_edgewise(lambda: diagnose(fn, torch.linspace(1, 2, size)))

    work(20)
    assert work(300) < 12 * work(30)
