"""Each model, loss and evaluation of a run is checked, and not only the first."""

import gc
import weakref

import jax
import optax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgewise import check_training
from edgewise._checks.training.rules import broadcast
from tests.checks.training import in_jax
from tests.checks.training.in_torch import (
    VOCABULARY,
    Model,
    batch,
    classify,
    fit,
    mlp,
    model_with_a_custom_kernel,
    tokens,
)
from tests.checks.training.programs import checked


def found(program):
    return [finding.kind for finding in checked(program).findings]


def unchecked(program):
    report = checked(program)
    assert not report.findings
    return {item.what: item.reason for item in report.unchecked}


def jax_loss_with_softmax(axis):
    """Along axis 0, the softmax mixes the examples of the batch."""

    def loss(params, x, y):
        return in_jax.classify(params, jax.nn.softmax(x @ params["hidden"], axis), y)

    return loss


def fit_without_zero_grad(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        classify(model).backward()
        optimizer.step()


@pytest.mark.parametrize("earlier", [1, 12])
def test_each_model_that_one_line_trains_is_replayed(earlier):
    def program():
        for axis in [1] * earlier + [0]:
            fit(mlp(nn.Softmax(axis)))

    assert found(program) == ["mixed examples"]


def test_each_of_many_architectures_is_inspected():
    def program():
        for depth in range(20):
            model = mlp(*(nn.Linear(16, 16) for _ in range(depth)))
            fit(nn.Sequential(model, nn.Softmax(1)) if depth == 19 else model)

    assert found(program) == ["wrong loss input"]


@pytest.mark.parametrize("steps_before", [23, 24])
def test_a_model_that_starts_at_the_end_of_a_close_look_gets_its_own(steps_before):
    def program():
        # While it lives and does not step, a close look waits for it as long as it can.
        idle = torch.optim.SGD((first := mlp()).parameters(), 0.1)
        fit(first, optimizer=idle)
        fit(mlp(), steps=steps_before)
        fit_without_zero_grad(mlp())

    assert found(program) == ["stale gradients"]


def test_an_optimizer_that_is_recreated_every_few_steps_is_not_inspected_forever():
    def program():
        model = mlp()
        for _ in range(40):
            fit(model, steps=2)

    report = checked(program)
    assert report.ok
    assert report.updates_looked_at < 60
    assert ["created repeatedly" in note for note in report.notes] == [True]


@pytest.mark.parametrize("is_alike", [True, False])
def test_models_that_a_script_is_done_with_are_freed(is_alike):
    weights, most_alive = [], 0
    with check_training():
        for number in range(24):
            model = fit(mlp(outputs=3 if is_alike else 3 + number), steps=2)
            weights.append(weakref.ref(model[0].weight))
            if number % 8 == 7:
                gc.collect()
                most_alive = max(most_alive, sum(x() is not None for x in weights))
    assert most_alive <= 2


def test_the_last_of_many_optimizers_that_take_turns_is_inspected():
    def program():
        models = [mlp() for _ in range(30)]
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
        for _ in range(3):
            for model, optimizer in zip(models, optimizers, strict=True):
                if model is not models[-1]:
                    optimizer.zero_grad()
                classify(model).backward()
                optimizer.step()

    assert found(program) == ["stale gradients"]


def test_a_second_optimizer_that_never_steps_is_a_note():
    def program():
        other = mlp()
        idle = torch.optim.SGD(other.parameters(), 0.1)
        fit(mlp(), lambda model: classify(model) + classify(other), lambda _: idle.zero_grad())

    report = checked(program)
    assert not report.findings
    assert any("never took a step" in note for note in report.notes)


def test_float32_weights_that_do_not_move_beside_others_that_do_are_a_note():
    def program():
        model = mlp()
        groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[2].parameters()}]
        fit(model, optimizer=torch.optim.SGD(groups, 0.1))

    report = checked(program)
    assert report.ok
    (note,) = report.notes
    assert note.startswith("`0.weight`, `0.bias` had gradients, but did not change.")


def test_a_step_that_has_raised_does_not_hide_the_optimizers_after_it():
    def program():
        failed = torch.optim.SGD((first := mlp()).parameters(), 0.1)
        fit(first, optimizer=failed)
        with pytest.raises(ZeroDivisionError):
            failed.step(lambda: 1 / 0)
        fit_without_zero_grad(mlp())

    assert found(program) == ["stale gradients"]


def test_a_step_within_the_step_of_a_wrapper_is_not_a_second_update():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, inner.defaults)
            self.inner = inner

        def step(self):
            self.inner.step()

    model = mlp()
    optimizer = Wrapper(torch.optim.SGD(model.parameters(), 0.1))
    with check_training() as check:
        fit(model, optimizer=optimizer, steps=3)
    assert (check.report.ok, check.report.updates_looked_at) == (True, 3)


def test_an_eager_grad_that_has_raised_does_not_hide_the_jitted_steps_after_it():
    def program():
        in_jax.fit()
        with pytest.raises(ZeroDivisionError):
            jax.grad(lambda params: 1 / 0)(in_jax.start())
        in_jax.fit(jax_loss_with_softmax(0))

    assert found(program) == ["mixed examples"]


def test_a_second_jax_model_that_does_not_learn_is_found():
    def program():
        for rate in (0.1, 0.0):
            params = in_jax.start()
            step = in_jax.stepper(in_jax.classify, optax.sgd(rate), params)
            for _ in range(30):
                params = step(params, *in_jax.batch())

    assert found(program) == ["frozen weights"]


def test_weights_that_are_thrown_away_for_long_are_found_before_the_run_ends():
    params = in_jax.start()
    step = in_jax.stepper(in_jax.classify, optax.sgd(0.1), params)
    with check_training() as check:
        for _ in range(1001):
            step(params, *in_jax.batch())
        assert [finding.kind for finding in check.report.findings] == ["frozen weights"]


def test_an_optimizer_that_is_often_recreated_is_inspected_again_after_many_updates():
    def program():
        for fold in range(19):
            model = mlp(nn.Softmax(0 if fold == 18 else 1))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            fit(model, optimizer=optimizer, steps=1000 if fold == 17 else 5)

    assert found(program) == ["mixed examples"]


@pytest.mark.parametrize("earlier", [1, 17])
def test_each_jax_program_for_the_same_weights_is_replayed(earlier):
    def program():
        for axis in [1] * earlier + [0]:
            in_jax.fit(jax_loss_with_softmax(axis))

    assert found(program) == ["mixed examples"]


def test_a_second_eager_jax_model_is_inspected():
    def program():
        in_jax.fit(compile=in_jax.eagerly)
        in_jax.fit(jax_loss_with_softmax(0), compile=in_jax.eagerly)

    assert found(program) == ["mixed examples"]


def test_a_model_that_cannot_be_replayed_is_unchecked_beside_one_that_can():
    def program():
        for model in (mlp(), model_with_a_custom_kernel()):
            fit(model)

    assert "custom kernel" in unchecked(program)["mixed examples"]


def test_an_error_in_a_rule_is_unchecked_though_the_rule_has_looked_before(monkeypatch):
    def breaks(step):
        if step == 1:
            monkeypatch.setattr(broadcast, "_meeting_in", lambda _: 1 / 0)

    def program():
        monkeypatch.undo()
        fit(mlp(), after_step=breaks)

    assert "ZeroDivisionError" in unchecked(program)["broadcast"]


def test_a_warm_up_that_cannot_be_judged_does_not_hide_another_optimizer():
    def program():
        for steps in (2, 9):
            model = mlp()
            fit(model, optimizer=torch.optim.SGD(model.parameters(), 0.0), steps=steps)

    assert found(program) == ["frozen weights"]


def test_the_token_table_may_come_after_many_others():
    def forward(model, ids, features):
        x = sum(table(features[..., i]) for i, table in enumerate(model.others))
        return model.head(x + model.embed(ids))

    def loss_of(model):
        ids = tokens()
        return F.cross_entropy(model(ids, torch.randint(3, (*ids.shape, 6))).mT, ids)

    def program():
        others = nn.ModuleList(nn.Embedding(3, 8) for _ in range(6))
        embed, head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        fit(Model(forward, others=others, embed=embed, head=head), loss_of)

    assert found(program) == ["leaked target"]


def test_the_loss_on_tokens_may_come_after_many_others():
    def loss_of(model):
        ids = tokens()
        logits = model(ids)
        others = sum(F.cross_entropy(logits[:, i], torch.randint(3, (4,))) for i in range(6))
        return others + F.cross_entropy(logits.mT, ids)

    def program():
        fit(nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)), loss_of)

    assert found(program) == ["leaked target"]


def test_the_second_model_of_one_evaluation_is_judged_too():
    def program():
        average, model = mlp(nn.Dropout()).eval(), fit(mlp(nn.Dropout()))
        with torch.no_grad():
            for each in [average] * 20 + [model]:
                classify(each)

    assert found(program) == ["wrong mode"]


def test_the_evaluation_of_a_later_model_is_judged_too():
    def program():
        for is_last in (False, False, False, True):
            model = fit(mlp(nn.Dropout())).train(is_last)
            with torch.no_grad():
                classify(model)

    assert found(program) == ["wrong mode"]


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize(("batches", "width"), [(2000, 6), (12, 2**18)], ids=["ops", "bytes"])
def test_predictions_in_train_mode_that_are_scored_too_late_are_unchecked(
    batches, width, is_training
):
    def program():
        model = nn.Sequential(nn.AdaptiveAvgPool1d(6), mlp(nn.Dropout()))
        fit(model).train(is_training)
        with torch.no_grad():
            outputs = [model(batch(width)[0]) for _ in range(batches)]
        return torch.cat(outputs).numpy(force=True).argmax(1)

    assert list(unchecked(program)) == ["wrong mode"] * is_training
