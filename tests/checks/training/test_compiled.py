"""Code under `torch.compile` stays compiled, and its bugs are still found."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgewise import check_training
from edgewise._backends.torch import compat
from tests import standin
from tests.checks.training import in_torch
from tests.checks.training.in_torch import batch, fit, mlp
from tests.checks.training.programs import assert_found, checked


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


# Inductor's own warnings on a GPU.
@pytest.mark.filterwarnings(r"ignore:\s*Online softmax is disabled", "ignore:TensorFloat32 tensor")
def test_compiled_code_runs_compiled_and_is_seen_into(compiler):
    def program(is_buggy):
        def loss_of(model, x, y):
            scores = model(x).softmax(1) if is_buggy else model(x)  # here
            return F.cross_entropy(scores, y)

        torch.compiler.reset()
        compiled = torch.compile(loss_of, fullgraph=True)
        return fit(mlp(nn.BatchNorm1d(16), nn.Dropout()), lambda model: compiled(model, *batch()))

    assert_found(program, {"wrong loss input"}, "wrong loss input")


COMPILED = (
    in_torch.layers_in_a_list,
    in_torch.gate_under_no_grad,
    in_torch.mask_that_is_off_by_one,
    in_torch.accuracy_in_train_mode_under_inference_mode,
    in_torch.left_in_eval_mode_with_gradients_on,
    in_torch.left_in_eval_mode_before_the_first_step,
)


@pytest.mark.parametrize(
    ("program", "allowed", "kind"),
    [case for case in in_torch.PROGRAMS.bugs if case.values[0] in COMPILED],
)
@pytest.mark.filterwarnings("ignore")
def test_a_bug_is_found_in_a_compiled_model(compiler, monkeypatch, program, allowed, kind):
    def fit_compiled(model, *args, **kwargs):
        torch.compiler.reset()
        model.forward = torch.compile(model.forward, backend="aot_eager")
        return fit(model, *args, **kwargs)

    monkeypatch.setattr(in_torch, "fit", fit_compiled)
    assert_found(program, allowed, kind)


@pytest.mark.filterwarnings("ignore")
def test_a_whole_compiled_step_is_compiled_no_more_often(compiler):
    def program():
        torch.compiler.reset()
        model, graphs = mlp(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        for _ in range(8):
            step(*batch())
        return model.state_dict(), len(graphs), len(compat.dispatch_modes())

    report = checked(program)
    assert report.ok, report


@pytest.mark.skipif(standin.is_active(), reason="its compiler does not hide a linear layer")
def test_code_that_was_compiled_before_the_check_is_not_called_ok(compiler):
    model = torch.compile(mlp())
    fit(model, steps=1)
    with check_training() as check:
        fit(model)
    assert not check.report.findings
    reasons = {item.what: item.reason for item in check.report.unchecked}
    for kind in ("wrong loss input", "mixed examples", "wrong mode"):
        assert "torch.compiler.reset()" in reasons[kind]
