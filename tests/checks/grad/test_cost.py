"""What a check costs, in calls. A long one shows its progress, and one too large is refused."""

import gc
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from edgewise._checks.grad import thresholds
from edgewise._core import progress
from edgewise._limits import devices_of
from tests.checks.grad.small_functions import (
    runs_of,
)
from tests.frameworks import FRAMEWORKS, check, normal


def calls_of(capsys, fn, arrays):
    xs = [torch.tensor(normal(8, seed=i)).float().requires_grad_() for i in range(arrays)]
    return runs_of(capsys, lambda xs: fn(torch.stack(xs)), xs)


def test_ten_times_the_arrays_take_about_as_many_calls(capsys):
    (_, few), (report, many) = (calls_of(capsys, lambda x: x.square().sum(), n) for n in (30, 300))
    assert report.ok
    assert 0 < many <= 2 * few


def test_thousands_of_arrays_take_a_few_more_calls(capsys):
    report, calls = calls_of(capsys, lambda x: (x + 1).square().sum(), 5000)
    assert report.ok
    assert calls < 40


def test_each_further_wrong_array_takes_a_few_calls(capsys):
    (_, few), (report, many) = (calls_of(capsys, lambda x: x * x.detach(), n) for n in (10, 60))
    assert len(report.mismatches) == 60
    assert few < many <= few + 5 * 50


def test_a_kernel_in_float32_is_measured_at_all_steps_only_once(capsys):
    fw = FRAMEWORKS["torch"]
    kernel = fw.with_slope(lambda x: fw.on_host(lambda x: np.exp(x.astype("f4")), x), torch.exp)
    report, calls = calls_of(capsys, kernel, 6)
    assert report.ok
    assert calls < 8 * 6 * 8


def test_what_one_array_shows_of_a_solver_saves_calls_for_the_others(capsys, monkeypatch):
    def solver(x):
        residual = x.detach().abs().max()
        while residual > 1e-3:
            residual = residual / 2
        return FRAMEWORKS["torch"].with_slope(torch.sin, lambda x: 1.0001 * x.cos())(x)

    report, calls = calls_of(capsys, solver, 10)
    monkeypatch.setattr(thresholds, "LIKE_THE_REST", 0)
    assert report.ok
    assert calls < 0.8 * calls_of(capsys, solver, 10)[1]


def test_an_element_that_changes_nothing_takes_a_few_calls(capsys):
    _, smooth = calls_of(capsys, torch.sin, 1)
    report, seven_flat = calls_of(capsys, lambda x: x[0, 0], 1)
    assert report.ok
    assert seven_flat <= smooth + 7 * 6


@pytest.mark.parametrize(
    ("patience", "setting", "is_shown"), [(0, "", 1), (0, "0", 0), (1e9, "", 0)]
)
def test_progress_goes_to_stderr_once_the_work_is_long(
    fw, monkeypatch, capsys, patience, setting, is_shown
):
    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.setenv("EDGEWISE_PROGRESS", setting)
    assert check(fw.xp.multiply, fw.array(normal(99)), fw.array(normal(99))).ok
    out, err = capsys.readouterr()
    assert (out, bool(err), "of 2 arrays done" in err) == ("", is_shown, is_shown)


def test_a_check_that_cannot_fit_is_refused_after_one_run_at_most(fw, monkeypatch, capsys):
    def fn(small, large):
        print(end=".")
        return small.sum() * large.sum()

    args = fw.array(normal(10)), fw.array(normal(100_000))
    free = 2**20
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free))
    if devices_of(args[0]) != {"cpu"}:
        pytest.skip("only the memory of the host is made to look short")
    with pytest.raises(MemoryError, match=r"to vary 100,010 elements.*`argnums`"):
        check(fn, *args)
    assert len(capsys.readouterr().out) <= 1
    assert check(fn, *args, argnums=0).ok


def test_the_memory_of_a_check_is_free_again_without_a_collection():
    def float64_arrays():
        tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
        return sum(x.dtype == torch.float64 and x.numel() == 5000 for x in tensors)

    x = torch.linspace(1, 2, 5000, requires_grad=True)
    gc.collect()
    gc.disable()
    try:
        assert check(lambda x: x.tanh().sum(), x).ok
        # The two directions of a small array are kept. Its gradients and moved copies are not.
        assert float64_arrays() <= 2
    finally:
        gc.enable()
