"""A wrong custom rule in a model is named, with its input and its pattern, in few runs."""

import json

import numpy as np
import pytest
import torch

from edgewise import Location
from tests.checks.grad.small_functions import (
    LAYERS,
    doubled,
    network,
    paths,
    runs_of,
    sine,
    weights,
)
from tests.frameworks import FRAMEWORKS, both_modes, check, normal


@both_modes
def test_the_rule_is_named_and_the_arrays_behind_it_are_not_searched(fw, mode):
    report = check(network(fw, {5: sine(fw, 1.1)}), weights(fw), mode=mode)
    (rule,), (own,) = report.wrong_rules, report.rule_mismatches
    assert (report.verdict, type(rule), own.rule) == ("wrong", Location, rule)
    assert (own.pattern, own.claimed / own.measured) == ("factor", pytest.approx(1.1, 1e-4))
    assert (paths(report.mismatches), paths(report.checked)) == ([2, 3, 4, 5], [6, 7])
    assert [item.what for item in report.unchecked] == ["argument 0 [0]", "argument 0 [1]"]
    assert {mismatch.rule for mismatch in report.mismatches} == {rule}
    assert "at.get(depth" in own.called_from.source
    assert str(rule) in str(report).split("\n\n")[1]
    assert json.loads(json.dumps(report.to_dict()))["wrong_rules"][0]["lineno"] == rule.lineno


@pytest.mark.parametrize("factor", [0, 1.003, 1.1, np.nan])
@pytest.mark.parametrize("layers", [[6], range(40)], ids=["once", "everywhere"])
def test_the_runs_do_not_grow_with_the_model(capsys, layers, factor):
    fw = FRAMEWORKS["torch"]
    loss = network(fw, dict.fromkeys(layers, sine(fw, factor)))
    report, runs = runs_of(capsys, loss, [0.3 * w for w in weights(fw, count=40)])
    assert len(report.wrong_rules) == 1
    assert runs <= 60


def test_a_kernel_that_computes_in_float32_is_named_as_soon(capsys):
    fw = FRAMEWORKS["torch"]
    kernel = fw.with_slope(lambda x: fw.on_host(lambda x: np.sin(x.astype("f4")), x), torch.cosh)
    report, runs = runs_of(capsys, network(fw, {5: kernel}), weights(fw))
    assert len(report.wrong_rules) == 1
    assert runs <= 100


def test_only_the_wrong_input_is_named_and_the_arrays_behind_the_other_are_checked(fw):
    product = fw.with_backward(fw.xp.multiply, lambda grad, a, b: (grad * b, -grad * a))

    def loss(weights):
        return product(sum(weights[:3]), fw.xp.tanh(sum(weights[3:]))).sum()

    report = check(loss, weights(fw))
    (own,) = report.rule_mismatches
    assert (own.path, own.pattern) == ("inputs[1]", "sign")
    assert paths(report.checked) == [0, 1, 2]


def test_a_rule_that_is_wrong_in_one_of_its_calls(fw):
    def derivative(x):
        return fw.xp.where(x > 50, 0.0, fw.xp.cos(x))

    rule = fw.with_slope(fw.xp.sin, derivative)
    at = dict.fromkeys(range(LAYERS), rule) | {5: lambda x: rule(x + 60)}
    report = check(network(fw, at), weights(fw))
    assert [own.pattern for own in report.rule_mismatches] == ["zeros"]
    assert (paths(report.mismatches), paths(report.checked)) == ([2, 3, 4, 5], [6, 7])


def test_two_wrong_rules_are_both_named(fw):
    report = check(network(fw, {2: doubled(fw), 6: sine(fw, -1)}), weights(fw))
    assert [own.pattern for own in report.rule_mismatches] == ["sign", "factor"]
    assert len(set(report.wrong_rules)) == 2


def test_correct_rules_are_not_blamed_for_a_stop_gradient(fw):
    at = {1: fw.stop, 3: sine(fw), 5: sine(fw)}
    report = check(network(fw, at), weights(fw))
    assert (report.wrong_rules, paths(report.mismatches)) == ((), [0, 1])
    assert not report.unchecked
    assert report.rules


def test_a_second_bug_after_the_rule_is_still_searched_for(fw):
    def cut(x):
        return (x + fw.stop(x)) / 2

    report = check(network(fw, {2: sine(fw, 2), 4: cut}), weights(fw))
    assert len(report.wrong_rules) == 1
    assert paths(m for m in report.mismatches if m.pattern == "stop gradient") == [3, 4]


def test_a_wrong_rule_that_gets_no_gradient_is_not_named(fw):
    def logged(x):
        return x + 0 * fw.stop(sine(fw, 2)(x))

    report = check(network(fw, {5: logged, 6: fw.stop}), weights(fw))
    assert (report.verdict, report.wrong_rules) == ("wrong", ())


@pytest.mark.parametrize("form", ["symmetric", "triangular"])
def test_a_rule_need_only_be_correct_for_the_form_of_its_matrix(fw, form):
    def kept(a):
        return (a + a.T) / 2 if form == "symmetric" else fw.xp.tril(a)

    rule = fw.with_backward(lambda a: a * 1, lambda grad, a: kept(grad))

    def loss(weights):
        y = fw.xp.sin(rule(kept(sum(weights))))
        return (y * fw.stop(y) * weights[0]).sum()

    report = check(loss, weights(fw))
    assert (report.verdict, report.wrong_rules) == ("wrong", ())


def test_a_rule_that_is_wrong_in_one_dtype_only(fw):
    def derivative(x):
        return fw.xp.cos(x) * (2 if str(x.dtype).endswith("bfloat16") else 1)

    loss = network(fw, {5: fw.with_slope(fw.xp.sin, derivative)}, "bfloat16")
    report = check(loss, weights(fw, "bfloat16"))
    assert [own.pattern for own in report.rule_mismatches] == ["dtype"]


def test_a_rule_with_a_wrong_second_derivative(fw):
    rule = fw.with_slope(fw.xp.sin, lambda x: fw.stop(fw.xp.cos(x)))
    report = check(network(fw, {3: rule}), weights(fw, count=5), order=2)
    assert (report.order, len(report.wrong_rules)) == (2, 1)


def test_a_straight_through_estimator_is_named(fw):
    rounding = fw.with_slope(fw.xp.round, lambda x: 1.0)
    report = check(network(fw, {5: rounding}), weights(fw))
    assert [own.measured for own in report.rule_mismatches] == [0]
    assert len(report.mismatches) == 4


def test_a_function_of_few_arrays_keeps_a_pattern_for_each(fw):
    report = check(lambda x: sine(fw, -1)(2 * x).sum(), fw.array(normal(5)))
    assert len(report.wrong_rules) == 1
    assert [mismatch.pattern for mismatch in report.mismatches] == ["sign"]


def test_a_rule_that_cannot_run_by_itself_leaves_the_verdict_and_a_note():
    fw, inside = FRAMEWORKS["torch"], []

    def forward(x):
        assert inside, "only within the model"
        return x * 1

    def layer(x):
        inside.append(True)
        return rule(x)

    rule = fw.with_slope(forward, lambda x: 2.0)
    report = check(network(fw, {1: layer}), weights(fw))
    assert (report.wrong_rules, paths(report.mismatches)) == ((), [0, 1])
    assert "could not be checked on its own (AssertionError: only within" in report.notes[-1]
