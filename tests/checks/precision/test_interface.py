"""The numbers in a report, its cost, and misuse."""

import itertools
import types

import numpy as np
import pytest
import torch

from edgewise import find_precision_loss
from edgewise._checks.precision.sketches import Sketcher
from tests.cases.casebook import marked_lines
from tests.checks.precision.answers import SMALL, gain
from tests.core.diagnostics import lines_of


def on_host(array):
    return np.array(array.tolist())


def test_the_numbers_are_those_of_a_plain_comparison(fw):
    x = fw.constant(SMALL)
    report = find_precision_loss(lambda x: gain(fw.xp, x), x, by_line=True)
    exact = 2 * np.expm1(SMALL.astype(float))
    error = np.linalg.norm(on_host(gain(fw.xp, x)) - exact) / np.linalg.norm(exact)
    (culprit,) = report.culprits
    assert [report.error, culprit.error, culprit.share] == pytest.approx([error, error, 1], 1e-4)
    assert (culprit.op, culprit.dtype, culprit.result) == ("exp", "float32", "the result")
    (operand,) = culprit.operands
    assert culprit.exact == pytest.approx(np.exp(operand), abs=1e-15)
    assert culprit.rounded == on_host(fw.xp.exp(x))[list(SMALL).index(operand)]
    assert (culprit.magnified_at.lineno, culprit.magnified_by) == (culprit.lineno + 1, "sub")
    assert culprit.magnification == pytest.approx(1 / np.sqrt(np.mean(SMALL**2)), 0.01)
    assert "lambda x: gain" in culprit.callers[0].source
    assert [line.lineno - culprit.lineno for line in report.lines] == [0, 1]
    assert [line.error for line in report.lines] == pytest.approx([error, 0], 1e-4, 1e-7)


@pytest.mark.parametrize("values", [np.ones, np.arange, np.random.default_rng(0).random])
@pytest.mark.parametrize("size", [1, 256, 257, 300_001])
def test_a_sketch_is_linear_and_keeps_the_norm(values, size):
    x = values(size) + 1.0
    sketcher = Sketcher()
    sketch = sketcher.sketch(x, 256)
    assert np.linalg.norm(sketch) == pytest.approx(np.linalg.norm(x), rel=0.15)
    np.testing.assert_allclose(sketcher.sketch(torch.tensor(3 * x), 256), 3 * sketch, 1e-9)


def test_the_module_is_named():
    class Gain(torch.nn.Module):
        def forward(self, x):
            return gain(torch, x)

    model = torch.nn.Sequential(torch.nn.Identity(), Gain())
    assert find_precision_loss(model, torch.tensor(SMALL)).culprits[0].module == "1"


@pytest.mark.parametrize("finish", [float, np.float32])
def test_a_result_that_has_left_the_framework_is_searched_too(fw, finish):
    report = find_precision_loss(lambda x: finish(gain(fw.xp, x)[0].item()), fw.constant(SMALL))
    assert lines_of(*report.culprits) == marked_lines(gain), str(report)
    assert ("NumPy" in str(report.unchecked)) == (finish is np.float32)


def test_a_complex_result():
    report = find_precision_loss(lambda x: gain(torch, x * (1 + 1j)), torch.tensor(SMALL))
    assert lines_of(*report.culprits) == marked_lines(gain), str(report)


def test_argnums_chooses_the_gradients(fw):
    x = fw.array(SMALL)
    report = find_precision_loss(lambda x, y: x * y, x, fw.array(SMALL), grad=True, argnums=1)
    assert {r.name for r in report.results} == {"the result", "the gradient of argument 1"}


def test_a_program_in_float64_gets_a_note():
    report = find_precision_loss(lambda x: gain(torch, x), torch.tensor(SMALL).double())
    assert (report.ok, report.error) == (True, 0)
    assert "already computes in float64" in report.notes[0]


def test_work_that_cannot_fit_is_refused_after_one_run(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=5000))
    runs = itertools.count()
    with pytest.raises(MemoryError, match=r"1,000 numbers.*smaller batch"):
        find_precision_loss(lambda x: x.cpu() * next(runs), torch.ones(1000))
    assert next(runs) == 1


def test_a_clean_answer_takes_two_runs_and_a_search_few_more(pytestconfig):
    # On a GPU one more run measures how much memory the others will need.
    measuring = pytestconfig.getoption("--device") == "gpu"
    runs = itertools.count()
    body = ["next(runs)", *["x = x.sin()"] * 200, "return x"]

    def count_runs(body):
        scope, start = {"runs": runs}, next(runs)
        exec("def fn(x):\n " + "\n ".join(body), scope)
        report = find_precision_loss(scope["fn"], torch.rand(8))
        return [culprit.lineno for culprit in report.culprits], next(runs) - start - 1 - measuring

    assert count_runs(body) == ([], 2)
    body[137] = "x = x + 1e4 - 1e4"
    found, spent = count_runs(body)
    assert (found, spent <= 16) == ([139], True)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"grad": "yes"}, TypeError, "grad must be"),
        ({"by_line": 1}, TypeError, "by_line must be"),
        ({"argnums": 0}, ValueError, "needs grad=True"),
        ({"grad": True}, ValueError, "nothing to differentiate|requires a gradient"),
    ],
)
def test_misuse(options, error, words):
    with pytest.raises(error, match=words):
        find_precision_loss(torch.sin, torch.ones(2), **options)
