"""The run is the user's own: its hooks, its memory, its errors and its jitted code."""

import copy
import gc
import io
import sys
import warnings
import weakref
from collections import Counter

import jax
import pytest
import torch
from jax._src import pjit
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from edgewise import check_training, find_nonfinite
from edgewise._backends.torch import compat
from edgewise._checks.training.rules.broadcast import Broadcast
from tests.checks.training import in_jax
from tests.checks.training.in_torch import classify, fit, mlp
from tests.checks.training.programs import checked


def test_no_code_of_the_users_runs_twice():
    def program():
        calls, model = Counter(), mlp(nn.BatchNorm1d(16), nn.Dropout())
        model.register_forward_hook(lambda *_: calls.update(["forward"]))
        model[0].weight.register_hook(lambda _: calls.update(["gradient"]))
        return fit(model).state_dict(), dict(calls)

    assert checked(program).ok


def test_a_warning_that_is_shown_once_is_still_shown_once():
    with warnings.catch_warnings(record=True, action="default") as shown, check_training():
        fit(mlp(), after_step=lambda _: warnings.warn("once", stacklevel=1))
    assert [str(warning.message) for warning in shown].count("once") == 1


def test_a_jitted_step_is_traced_once():
    traces = []

    def loss(*args):
        traces.append(1)
        return in_jax.classify(*args)

    with check_training() as check:
        in_jax.fit(loss, steps=10)
    assert (len(traces), check.report.updates_looked_at) == (1, 4)


def test_later_jitted_steps_take_the_fast_path_and_none_is_traced_again(monkeypatch):
    slow_calls, original = [], pjit._run_python_pjit

    def counted(p, *args):
        slow_calls.append(p.params["name"])
        return original(p, *args)

    @jax.jit
    def step(params, x, y):
        return in_jax.descend(params, jax.grad(in_jax.classify)(params, x, y))

    monkeypatch.setattr(pjit, "_run_python_pjit", counted)
    params = in_jax.start()
    with check_training() as check:
        for number in range(30):
            with jax.no_tracing(number > 0):
                params = step(params, *in_jax.batch())
    assert (check.report.ok, slow_calls.count("step")) == (True, 6)


def test_a_step_that_was_jitted_and_called_before_the_check_is_seen():
    step = jax.jit(lambda p, *data: in_jax.descend(p, jax.grad(in_jax.classify)(p, *data)))
    params = step(step(in_jax.start(), *in_jax.batch()), *in_jax.batch())
    with check_training() as check:
        for _ in range(5):
            step(params, *in_jax.batch())
    assert [finding.kind for finding in check.report.findings] == ["frozen weights"]


def test_later_steps_run_with_no_mode_and_nothing_is_left_behind():
    def patched_places():
        owners = (torch.autograd, nn.Module, torch.optim.Optimizer, torch.set_grad_enabled)
        return [dict(vars(owner)) for owner in owners], list(sys.meta_path)

    fit(mlp())
    before, modes = patched_places(), []
    with check_training():
        fit(mlp(), after_step=lambda _: modes.append(len(compat.dispatch_modes())))
    assert modes == [1, 1, 1, 0, 0, 0, 0]
    assert (patched_places(), compat.dispatch_modes()) == (before, [])


def test_a_model_that_is_deleted_is_freed():
    with check_training():
        weight = weakref.ref(fit(mlp())[0].weight)
        gc.collect()
        assert weight() is None


def test_the_batches_of_a_long_evaluation_do_not_pile_up():
    with check_training(), torch.no_grad():
        model, total, batches = nn.Linear(2**20, 1), 0, []
        for _ in range(60):
            batches.append(weakref.ref(x := torch.ones(2, 2**20)))
            total = total + model(x).sum()
        assert sum(reference() is not None for reference in batches) < 20


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_model_can_be_saved_copied_and_scripted_during_a_close_look():
    def frozen(x):
        with torch.no_grad():
            return x + 1

    def after_step(_):
        torch.save(copy.deepcopy(model), io.BytesIO())
        assert torch.jit.script(frozen)(torch.zeros(())) == 1

    with check_training() as check:
        model = mlp()
        fit(model, after_step=after_step)
    assert check.report.ok, check.report


def test_weights_can_be_swapped_during_a_close_look():
    def program():
        model = mlp(nn.BatchNorm1d(16))

        def swap(_):
            torch.__future__.set_swap_module_params_on_conversion(True)
            try:
                model.load_state_dict(copy.deepcopy(model.double().float().state_dict()))
            finally:
                torch.__future__.set_swap_module_params_on_conversion(False)

        return fit(model, after_step=swap)

    assert checked(program).ok


def test_another_mode_sees_only_the_runs_own_ops():
    def program():
        with FlopCounterMode(display=False) as counter:
            fit(mlp())
        return counter.get_total_flops()

    assert checked(program).ok


def test_a_whole_run_within_a_block_that_restores_dispatch_keys():
    def program():
        with torch.inference_mode(False):
            model = fit(mlp())
        with torch.inference_mode():
            return classify(model)

    assert checked(program).ok


def test_an_exception_comes_through_and_the_report_stands():
    model = mlp()
    with (
        pytest.raises(RuntimeError, match="shapes cannot be multiplied"),
        check_training() as check,
    ):
        fit(model, after_step=lambda step: step == 2 and model(torch.ones(2, 2)))
    assert (check.report.updates_looked_at, compat.dispatch_modes()) == (3, [])


def test_an_error_in_a_rule_is_reported_and_does_not_stop_the_run(monkeypatch):
    monkeypatch.setattr(Broadcast, "see_pass", lambda *_: 1 / 0)
    (item,) = checked(lambda: fit(mlp())).unchecked
    assert item.what == "broadcast"
    assert "ZeroDivisionError" in item.reason


def test_another_diagnostic_may_run_within_the_block():
    def program():
        model = mlp()
        return fit(model, after_step=lambda _: find_nonfinite(classify, model, grad=True))

    assert checked(program).ok


@pytest.mark.any_device
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_a_forked_worker_has_no_mode():
    def collate(examples):
        return len(compat.dispatch_modes())

    with torch.device("cpu"), check_training():
        loader = DataLoader(TensorDataset(torch.ones(2)), num_workers=1, collate_fn=collate)
        assert list(loader) == [0, 0]
