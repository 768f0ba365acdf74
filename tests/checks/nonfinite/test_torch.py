import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from edgewise import find_nonfinite
from tests.cases.casebook import marked_lines


def line_of(origin):
    return [(origin.filename, origin.lineno)]


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()  # <- here


def tensor(*values, **options):
    return torch.tensor(values, requires_grad=True, **options)


WRAPPERS = {
    "modules": lambda f: f,
    "compiled": lambda f: torch.compile(f, backend="eager"),
    "checkpoint": lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
    "reentrant checkpoint": lambda f: lambda x: checkpoint(f, x, use_reentrant=True),
    "vmap": torch.vmap,
    "autocast": lambda f: torch.autocast(torch.get_default_device().type)(f),
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize(("value", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_it_sees_through(name, value, phase):
    model = nn.Sequential(nn.Identity(), nn.Sequential(Root()))
    x = tensor(4.0, value)
    origin = find_nonfinite(lambda m, x: WRAPPERS[name](m)(x), model, x, grad=True).origin
    assert (origin.phase, line_of(origin), origin.module) == (phase, marked_lines(Root), "1.0")
    assert x.grad is None


def test_a_custom_backward_is_found_at_its_own_line():
    class Magnitude(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.abs()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * (x / x.abs())  # <- here

    origin = find_nonfinite(Magnitude.apply, tensor(1.0, 0.0), grad=True).origin
    assert (origin.phase, origin.op, line_of(origin)) == (
        "backward",
        "div",
        marked_lines(Magnitude),
    )


def test_parts_of_one_buffer_keep_their_own_origins():
    def fn(x, row):
        buffer = torch.empty(3, 2).fill_(math.nan).zero_()
        buffer[0] = x.log()
        buffer[1] = x.sqrt()
        buffer.T[:, 2] += x.acosh()
        buffer[1, 0] = 0
        return buffer[row].sum()

    origins = [find_nonfinite(fn, tensor(-1.0, 2.0), row).origin for row in range(3)]
    assert [origin and origin.op for origin in origins] == ["log", None, "acosh"]


def train(model, optimizer, x, scaler=None):
    optimizer.zero_grad()
    loss = model(x).float().sum()
    if scaler:
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    else:
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize(("bias", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_a_step_that_returns_nothing_is_found_and_undone(options, bias, phase):
    model = nn.Sequential(nn.Linear(2, 2), Root())
    nn.init.constant_(model[0].bias, bias)
    optimizer = torch.optim.Adam(model.parameters(), **options)
    before = copy.deepcopy(model.state_dict())
    origin = find_nonfinite(train, model, optimizer, torch.zeros(3, 2)).origin
    assert (origin.phase, line_of(origin)) == (phase, marked_lines(Root))
    assert origin.reaches == "argument 0 0.weight"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state


def test_a_nan_from_the_optimizer_itself():
    model = nn.Linear(2, 1, bias=False, dtype=torch.float16)
    optimizer = torch.optim.Adam(model.parameters())
    origin = find_nonfinite(train, model, optimizer, torch.zeros(1, 2).half()).origin
    assert (origin.phase, origin.source, origin.dtype) == ("forward", "optimizer.step()", "float16")


def test_a_step_that_the_scaler_skips_is_a_note():
    model, device = nn.Linear(2, 1), torch.get_default_device().type
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device)
    with_autocast = torch.autocast(device, torch.float16)(model)
    report = find_nonfinite(train, with_autocast, optimizer, torch.ones(3, 2), scaler)
    assert report.ok
    assert "GradScaler" in report.notes[0]
    assert scaler.get_scale() == 65536


def test_running_statistics_count_among_the_results():
    norm = nn.BatchNorm1d(1)

    def fn(x):
        norm(x.log())

    origin = find_nonfinite(fn, torch.tensor([[1.0], [-1.0]])).origin
    assert (origin.op, origin.reaches) == ("log", "norm.running_mean")
    assert norm.running_mean.item() == 0


def test_a_mask_kept_in_a_buffer_is_no_result():
    model = nn.Identity()
    model.register_buffer("mask", torch.tensor([-math.inf, math.nan]))
    assert find_nonfinite(model, torch.ones(2)) == find_nonfinite(abs, torch.ones(2))


def test_both_runs_draw_the_same_numbers():
    def fn(x):
        return (x - torch.rand(1000)).log()

    state = torch.get_rng_state()
    origin = find_nonfinite(fn, torch.tensor(0.99)).origin
    assert torch.get_rng_state().equal(state)
    assert origin.index == (fn(torch.tensor(0.99)).isnan().nonzero()[0].item(),)


def test_a_gradient_that_was_there_before_is_kept():
    x = tensor(0.0)
    x.grad = gradient = torch.ones(1)
    assert find_nonfinite(torch.sqrt, x, grad=True).origin.phase == "backward"
    assert x.grad is gradient
    assert gradient.item() == 1


def test_a_nan_written_by_numpy_is_unchecked():
    def fn(x):
        y = x.cpu() * 2
        y.numpy()[0] = math.nan
        return y

    report = find_nonfinite(fn, torch.ones(2))
    assert (report.origin, report.ok, report.unchecked[0].what) == (None, False, "the result")


def test_a_gradient_penalty_through_abs():
    def step(x):
        (slope,) = torch.autograd.grad((x.abs() * x).sum(), x, create_graph=True)
        Root()(slope).sum().backward()

    origin = find_nonfinite(step, tensor(0.0, 2.0)).origin
    assert (origin.phase, line_of(origin)) == ("backward", marked_lines(Root))


def test_a_stale_nan_in_a_buffer_that_is_only_written_is_no_origin():
    def into_buffer(x, buffer):
        roots = x.sqrt()  # <- here
        return torch.mul(roots, 2, out=buffer)

    report = find_nonfinite(into_buffer, torch.tensor([1.0, -1.0]), torch.full((2,), torch.nan))
    assert [(report.origin.filename, report.origin.lineno)] == marked_lines(into_buffer)


def test_a_nan_that_the_scaler_hides_at_any_scale_has_an_origin():
    model, device = nn.Linear(2, 2), torch.get_default_device().type
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device)

    def step(x):
        loss = (0 * model(x)).sqrt().sum()  # <- here
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    report = find_nonfinite(step, torch.ones(3, 2))
    assert line_of(report.origin) == marked_lines(step)
    assert "GradScaler" in report.notes[0]
    assert scaler.get_scale() == 65536
    assert model.weight.isfinite().all()
