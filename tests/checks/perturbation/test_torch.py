"""Prints in PyTorch code, which break the graph that torch.compile makes."""

import gc
import itertools
from functools import partial

import torch

from edgewise import find_perturbation
from edgewise._core.gpu import GpuEffects
from edgewise._core.location import Site
from tests.cases.casebook import marked_lines
from tests.checks.perturbation.answers import blamed


def fusing_backend(graph, _):
    """Stands in for a compiler that rounds differently when it sees the whole function."""
    calls = sum(node.op.startswith("call") for node in graph.graph.nodes)
    return lambda *args: [result + (calls >= 2) for result in graph(*args)]


def test_torch_prints_in_callees_are_told_apart_and_the_code_is_restored(capsys):
    def halve(x, label="x"):
        x = x / 2
        print(label, x.sum().item())  # <- here
        return x

    def fn(x):
        print("start")
        return halve(x).neg()

    codes = fn.__code__, halve.__code__
    compiled = torch.compile(fn, backend=fusing_backend)
    report = find_perturbation(compiled, torch.ones(2))
    assert (report.changed, len(report.statements)) == (True, 2)
    # It is the printed sum that moves this compiler, and an empty print has none.
    assert (blamed(report), report.cause) == (marked_lines(halve), "unknown")
    assert (fn.__code__, halve.__code__) == codes
    assert capsys.readouterr().out == ""
    printed = compiled(torch.ones(2))
    assert [(d.before, d.after) for d in report.differences] == [(0.5, printed[0].item())]
    assert capsys.readouterr().out.startswith("start\nx ")


def test_a_torch_module_with_dropout_and_a_buffer():
    class Model(torch.nn.BatchNorm1d):
        def forward(self, x):
            print(x)
            return torch.nn.functional.dropout(super().forward(x))

    model = Model(2)
    assert find_perturbation(torch.compile(model, backend="eager"), torch.randn(9, 2)).ok
    assert model.num_batches_tracked == 0


def test_a_torch_function_that_varies():
    calls = itertools.count()
    count = torch.compiler.disable(lambda: next(calls))
    fn = torch.compile(lambda x: x + count(), backend="eager")
    assert find_perturbation(fn, torch.ones(2)).changed is None


def test_a_print_without_source_is_unchecked():
    report = find_perturbation(eval("lambda x: print(x) or x + 1"), torch.ones(2))
    assert (report.changed, report.ok, len(report.unchecked)) == (None, False, 1)


def test_a_print_that_the_collector_has_frozen_is_unchecked():
    def printing(x):
        print(x)
        return x + 1

    gc.freeze()
    try:
        report = find_perturbation(printing, torch.ones(2))
    finally:
        gc.unfreeze()
    assert report.changed is None
    assert "gc.freeze" in report.unchecked[0].reason


def test_torch_is_still_compiled_after_deterministic_algorithms_have_failed(monkeypatch):
    @torch.compiler.disable
    def without_a_deterministic_kernel(x):
        if torch.are_deterministic_algorithms_enabled():
            raise RuntimeError("no deterministic implementation")
        return x

    def fn(x):
        y = without_a_deterministic_kernel(x * 2) / 2
        print(y.sum().item())
        return y.neg()

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fusing_backend))
    expected = find_perturbation(fn, torch.ones(2))
    assert expected.changed

    def as_on_a_gpu(self, framework, init=GpuEffects.__init__):
        init(self, framework)
        self.atomic = Site("index_add", ())

    monkeypatch.setattr(GpuEffects, "__init__", as_on_a_gpu)
    assert find_perturbation(fn, torch.ones(2)).differences == expected.differences
