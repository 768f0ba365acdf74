"""Two models that differ all along: the error that each module adds, and the predictions."""

import copy
import json
import math
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from edgewise import find_divergence
from edgewise._checks.divergence.ranking import rank
from tests.checks.divergence.answers import (
    assert_different,
    assert_same,
    mlp,
    normal,
    quantized,
)
from tests.core.diagnostics import Cases, each

LAYERS = ["0", "2", "4", "6"]
COPIES = Cases()
COPIES.add(quantized)


class Wrapped(nn.Module):
    def __init__(self, layer, before=None, beside=None):
        super().__init__()
        self.layer, self.before, self.beside = layer, before, beside

    def forward(self, x):
        result = self.layer(self.before(x) if self.before else x)
        return result if self.beside is None else result + x @ self.beside


def with_each_layer(model, change):
    named = copy.deepcopy(model).named_children()
    return nn.Sequential(*(change(name, x) if name in LAYERS else x for name, x in named))


@COPIES.add
def pruned(model, ruined):
    def change(name, layer):
        return prune.l1_unstructured(layer, "weight", 0.8 if name == ruined else 0.05)

    return with_each_layer(model, change)


@COPIES.add
def with_adapters(model, ruined):
    def change(name, layer):
        return Wrapped(layer, beside=normal(32, 32, seed=3) * (0.1 if name == ruined else 1e-3))

    return with_each_layer(model, change)


@COPIES.add
def with_rounded_activations(model, ruined):
    def change(name, layer):
        levels = 1 if name == ruined else 2000
        return Wrapped(layer, before=lambda x: (x * levels).round() / levels)

    return with_each_layer(model, change)


@pytest.mark.parametrize("ruined", LAYERS)
@each(COPIES)
def test_the_module_that_ruins_it_is_first(case, ruined):
    model = mlp()
    report = find_divergence(model, case(model, ruined), normal(8, 32))
    first, second, *_ = report.modules
    assert first.module.split(".")[0] == ruined, str(report)
    assert report.suspects[0].module.split(".")[0] == ruined, str(report)
    assert first.share == pytest.approx(1, abs=0.1)
    assert second.share < 0.2


def test_the_figures_are_those_of_swapping_one_layer():
    model, x = mlp(), normal(8, 32)
    lossy = quantized(model, "2")
    report = find_divergence(lambda x: model(x).tanh(), lambda x: lossy(x).tanh(), x)
    model, lossy, x = copy.deepcopy(model).double(), copy.deepcopy(lossy).double(), x.double()
    whole = (lossy(x).tanh() - model(x).tanh()).norm()
    for each_module in report.modules:
        at = int(each_module.module.removeprefix("lossy."))
        given = model[:at](x)
        exact, own = model[at](given), lossy[at](given)
        moved = (model[at + 1 :](own).tanh() - model(x).tanh()).norm()
        assert each_module.error == pytest.approx(
            ((own - exact).norm() / exact.norm()).item(), 1e-3
        )
        assert each_module.share == pytest.approx((moved / whole).item(), 1e-3)
        assert (each_module.position, each_module.weights) == (at // 2, (f"lossy.{at}.weight",))
    assert len(json.loads(json.dumps(report.to_dict()))["modules"]) == 4


def test_a_layer_that_only_magnifies_an_error_is_not_listed():
    model = nn.Sequential(*mlp(), nn.LayerNorm(32), nn.Softmax(-1))
    report = find_divergence(model, quantized(model), normal(8, 32))
    assert sorted(each_module.module for each_module in report.modules) == LAYERS


def test_a_large_error_that_does_not_reach_the_result_is_not_first():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.damped, self.last = list(mlp())[::2][:3]

        def forward(self, x):
            hidden = self.first(x)
            return self.last(hidden + 1e-4 * self.damped(hidden))

    model = Residual()
    report = find_divergence(model, quantized(model, "damped"), normal(8, 32))
    assert report.modules[-1].module == "damped"
    assert report.modules[-1].error > 20 * report.modules[0].error


def test_a_bug_among_the_intended_changes_is_first():
    changed = quantized(mlp())
    changed[3] = nn.ReLU()
    report = find_divergence(mlp(), changed, normal(8, 32))
    assert (report.modules[0].module, report.suspects[0].op) == ("3", "relu")


def test_one_weight_that_differs_needs_no_ranking():
    changed = mlp()
    changed[2].weight.data *= 2
    report = find_divergence(mlp(), changed, normal(8, 32))
    assert (report.modules, report.suspects[0].module) == ((), "2")


def test_weights_that_were_never_loaded_are_still_said_to_differ():
    report = find_divergence(mlp(), mlp(seed=1), normal(8, 32))
    assert (len(report.modules), report.suspects[0].module) == (4, "0")
    assert "An input or weight differs" in report.patterns[0]


def test_without_room_the_weights_rank_them(monkeypatch):
    monkeypatch.setattr(rank, "has_room_on_host", lambda _: False)
    report = find_divergence(mlp(), quantized(mlp(), "4"), normal(8, 32))
    assert (report.modules[0].module, report.modules[0].share) == ("4", None)
    assert "The activations would take" in report.notes[0]


def test_the_steps_of_a_scan_are_ranked():
    def model(weights, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]

    weights, x = jnp.asarray(normal(4, 16, 16).tolist()) / 4, jnp.asarray(normal(5, 16).tolist())
    levels = jnp.array([200, 200, 3, 200])[:, None, None]
    report = find_divergence(
        model, model, weights, x, candidate_args=[(weights * levels).round() / levels, x]
    )
    assert len(report.modules) == 4
    assert report.modules[0].steps == report.suspects[0].steps == (2,)


def test_a_notebook_plots_the_shares_and_names_stay_text():
    model = nn.Sequential()
    for name, layer in zip(["a", "<b>&", "c"], list(mlp())[::2], strict=False):
        model.add_module(name, layer)
    report = find_divergence(model, quantized(model, "<b>&"), normal(8, 32))
    markup = report._repr_html_()
    assert "<b>" not in markup
    bars = ElementTree.fromstring(markup).findall("svg/rect")
    assert [bar.find("title").text.split(".")[0] for bar in bars] == ["a", "<b>&", "c"]
    first, second, third = (float(bar.get("height")) for bar in bars)
    assert second > 20 * max(first, third)


@pytest.mark.parametrize("axis", [-1, 1])
def test_logits_get_their_largest_change_and_top_agreement(axis):
    model, x = mlp(), 5 * normal(4, 9, 32)
    lossy = quantized(model, "6")
    pair = (lambda x, m=m: {"logits": m(x).movedim(-1, axis)} for m in (model, lossy))
    gap = find_divergence(*pair, x).logits
    first, second = model(x).log_softmax(-1), lossy(x).log_softmax(-1)
    agreement = (first.argmax(-1) == second.argmax(-1)).float().mean().item()
    assert (gap.axis, gap.count, 0 < agreement < 1) == (axis, 36, True)
    assert gap.top_agreement == pytest.approx(agreement)
    assert gap.largest_change == pytest.approx((first - second).abs().max().item(), 1e-4)
    divergence = (first.exp() * (first - second)).sum(-1).mean().item()
    assert gap.kl_divergence == pytest.approx(divergence, 1e-3)


def test_a_shift_of_all_logits_changes_no_prediction():
    x = normal(4, 9).masked_fill(torch.arange(9) > 6, -math.inf)
    report = find_divergence(lambda x: {"logits": x * 2}, lambda x: {"logits": x * 2 + 1}, x)
    assert_different(report)
    assert (report.logits.top_agreement, report.logits.largest_change < 1e-6) == (1, True)


def test_a_language_model_in_bfloat16_is_the_same_and_its_change_is_given():
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50))
    model[1].bias.data = 8 * model[1].bias.data - 80
    report = find_divergence(model, copy.deepcopy(model).bfloat16(), torch.arange(20))
    assert_same(report)
    assert report.logits.largest_change > 0.2
    assert "the change may still matter" in report.notes[0]


def test_hidden_states_are_not_read_as_logits():
    assert find_divergence(mlp(), mlp(activation=nn.ReLU), normal(8, 32)).logits is None


def test_a_module_that_overflows_is_first():
    changed = quantized(mlp())
    changed[4].weight.data[3, 5] = math.nan
    report = find_divergence(mlp(), changed, normal(8, 32))
    assert (report.modules[0].error, report.suspects[0].module) == (math.inf, "4")
    assert "NaN or inf  4.weight" in str(report)
    assert len(ElementTree.fromstring(report._repr_html_()).findall("svg/rect")) == 4


def test_a_fused_activation_is_no_error_of_its_layer():
    class Fused(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.weight, self.bias = layer.weight, layer.bias

        def forward(self, x):
            return (x[:, None] * self.weight).sum(2).add(self.bias).clamp(min=0)

    model = nn.Sequential(*mlp(activation=nn.ReLU), nn.ReLU())
    lossy = nn.Sequential()
    for name in LAYERS:
        lossy.add_module(name, Fused(quantized(model).get_submodule(name)))
    report = find_divergence(model, lossy, normal(8, 32))
    assert [each_module.error < 0.02 for each_module in report.modules] == [True] * 4
