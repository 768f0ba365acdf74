"""The diagnostics on a forward and a backward pass of each architecture of transformers."""

import pytest
import torch

from edgewise import find_nonfinite, find_perturbation, find_promotions
from tests.cases.casebook import marked_lines
from tests.core.diagnostics import assert_ok
from tests.frameworks import check
from tests.stacks import bugs
from tests.stacks.architectures import ARCHITECTURES, first_projection, planted
from tests.stacks.promises import (
    assert_born_in,
    assert_promotes_only_in,
    assert_right,
    assert_upcast,
    assert_wrong_in,
    place,
)
from tests.stacks.states import has_nan, torch_state, untouched


def each_architecture(test):
    return pytest.mark.sweep("name", keep=4)(pytest.mark.parametrize("name", ARCHITECTURES)(test))


def loss_of(output):
    return output.loss


@each_architecture
def test_a_healthy_model_is_finite(name):
    model, batch = ARCHITECTURES[name].build()
    model(**batch).loss.backward()
    assert not has_nan(torch_state(model))
    with untouched(model):
        assert_ok(find_nonfinite(model, kwargs=batch))
        assert_ok(find_nonfinite(model, kwargs=batch, grad=loss_of))


@each_architecture
def test_a_healthy_model_has_the_right_gradient(name):
    model, batch = ARCHITECTURES[name].build()
    with untouched(model):
        assert_right(check(model, kwargs=batch))


def distance_from_float32(loss, model, batch):
    """Of the whole gradient, by plain autograd with the same dropout masks."""

    def gradient(compute):
        with torch.random.fork_rng():
            parts = torch.autograd.grad(compute(), [*model.parameters()], materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    exact = gradient(lambda: model(**batch).loss)
    return (gradient(lambda: loss(model)) - exact).norm() / exact.norm()


@pytest.mark.sweep("name", keep=3)
@pytest.mark.parametrize("name", ["t5", "vit", "swin", "convnext", "clip", "hubert"])
def test_faint_and_noisy_gradients_are_right_under_autocast(name):
    model, batch = ARCHITECTURES[name].build()

    def loss(model):
        with torch.autocast(model.device.type, torch.bfloat16):
            return model(**batch).loss

    report = check(loss, model)
    if report.verdict == "undecided":
        # In so small a T5, rounding can flip a ReLU, which really does change the whole gradient.
        assert distance_from_float32(loss, model, batch) > 0.1, str(report)
    else:
        assert_right(report)


@each_architecture
def test_a_nan_in_the_forward_pass_is_traced_to_its_line_and_module(name):
    model, batch, site = planted(name, bugs.nan_in_forward)
    with untouched(model):
        report = find_nonfinite(model, kwargs=batch)
    assert model(**batch).loss.isnan()
    assert_born_in(report, bugs.nan_in_forward)
    assert report.origin.module == site


@each_architecture
def test_a_nan_in_the_backward_pass_is_traced_to_its_line_and_module(name):
    model, batch, site = planted(name, bugs.nan_in_backward)
    loss = model(**batch).loss
    assert loss.isfinite()
    assert has_nan(torch.autograd.grad(loss, model.get_submodule(site).weight))
    with untouched(model):
        report = find_nonfinite(model, kwargs=batch, grad=loss_of)
    assert_born_in(report, bugs.nan_in_backward, "backward")
    assert report.origin.module == site


@each_architecture
def test_an_upcast_is_named_with_its_module(name):
    model, batch = ARCHITECTURES[name].build()
    site = first_projection(model, batch)
    with untouched(model):
        assert_promotes_only_in(find_promotions(model, kwargs=batch), ["transformers"])
        with bugs.plant(bugs.upcast, model.get_submodule(site)):
            assert assert_upcast(find_promotions(model, kwargs=batch)).module == site


@pytest.mark.sweep("name")
@pytest.mark.parametrize("name", ["gpt2", "mixtral", "mamba", "bert", "t5", "resnet", "whisper"])
def test_a_wrong_rule_is_named_with_the_weights_before_it(name):
    model, batch, site = planted(name, bugs.wrong_gradient)
    # With all else frozen, the layer itself is all that comes before the rule.
    model.requires_grad_(False).get_submodule(site).requires_grad_(True)
    list(model.parameters())[-1].requires_grad_(True)
    with untouched(model):
        assert_wrong_in(check(model, kwargs=batch), site)


@pytest.mark.sweep("name")
@pytest.mark.parametrize("name", ["gpt2", "mixtral", "mamba", "bert", "t5", "resnet", "whisper"])
def test_a_wrong_rule_in_a_whole_model_is_named_within_a_hundred_runs(name, capsys):
    model, batch, _ = planted(name, bugs.wrong_gradient)
    # Runs are counted by printing, since the check would restore a list or a counter.
    model.register_forward_pre_hook(lambda *_: print(end="."))
    with untouched(model):
        report = check(model, kwargs=batch)
    assert [rule.filename for rule in report.wrong_rules] == [bugs.__file__], str(report)
    runs = len(capsys.readouterr().out)
    assert 0 < runs <= 100


def printing(x):
    print(x)  # <- here
    return x


@pytest.mark.sweep("name")
# torch.compile warns of its own code as it traces the mask of transformers 4.
@pytest.mark.filterwarnings("ignore:.*should not be instantiated:DeprecationWarning")
@pytest.mark.parametrize("name", ["gpt2", "vit"])
def test_a_print_in_a_compiled_model_is_found_and_cleared(name):
    model, batch, _ = planted(name, printing)
    torch.compiler.reset()
    with untouched(model):
        report = find_perturbation(torch.compile(model, backend="eager"), kwargs=batch)
    assert_ok(report)
    assert report.changed is False
    assert [place(statement) for statement in report.statements] == marked_lines(printing)
