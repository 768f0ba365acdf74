"""A saved trace replaces the reference, and gets the same verdict as the live reference."""

import copy
import importlib.util
import linecache

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgewise import find_divergence, save_trace
from tests.cases.casebook import cases_about
from tests.checks.divergence.answers import (
    assert_different,
    assert_diverges_in,
    assert_same,
    is_right,
    mlp,
    normal,
    quantized,
)


@pytest.fixture
def compare(tmp_path):
    def through_a_trace(reference, candidate, *args, grad=False, **options):
        save_trace(tmp_path / "before.trace", reference, *args, grad=grad)
        return find_divergence(tmp_path / "before.trace", candidate, *args, grad=grad, **options)

    return through_a_trace


CASES = [case for case in cases_about("diverge", ("torch",)) if case.truth != "compiler"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_verdict_and_the_line_of_known_pairs(compare, case):
    reference, candidate, args, own = case.build()
    report = compare(reference, candidate, *args, candidate_args=own, grad=case.grad)
    assert is_right(case, report), str(report)


def test_each_side_shows_its_line_as_it_read_when_it_ran(tmp_path):
    def version(activation):
        source = tmp_path / "layer.py"
        source.write_text(f"def layer(x):\n    h = x.sin()\n    return h.{activation}() * 3\n")
        spec = importlib.util.spec_from_file_location("layer", source)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.layer

    save_trace(tmp_path / "old.trace", version("tanh"), normal(5, 7))
    new = version("sigmoid")
    linecache.clearcache()
    report = find_divergence(tmp_path / "old.trace", new, normal(5, 7))
    assert [(s.side, s.lineno, s.source) for s in report.suspects[:2]] == [
        ("candidate", 3, "return h.sigmoid() * 3"),
        ("reference", 3, "return h.tanh() * 3"),
    ]
    assert "layer.py:3: return h.tanh() * 3" in str(report)
    assert f"torch {torch.__version__}" in report.notes[-1]


def test_in_jax_with_gradients(compare):
    def reference(w, x):
        return jnp.tanh(x @ w).sum()

    def candidate(w, x):
        return jnp.tanh(x @ (w + jax.lax.stop_gradient(w)) / 2).sum()

    args = jnp.asarray(normal(16, 16).tolist()), jnp.asarray(normal(4, 16, seed=1).tolist())
    assert_same(compare(jax.jit(reference), reference, *args, grad=True))
    report = compare(reference, candidate, *args, grad=True)
    assert_different(report)
    assert report.gap.output == "a checksum of the gradient of argument 0"


def test_the_gradients_of_a_port_with_a_square_weight_the_other_way_round(compare):
    layer, x = nn.Linear(16, 16, bias=False), normal(4, 16)
    own = jnp.asarray(layer.weight.T.tolist()), jnp.asarray(x.tolist())
    assert_same(compare(layer, lambda w, x: x @ w, x, candidate_args=own, grad=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_bug_below_the_rounding_of_a_lower_precision_copy_is_named(compare, dtype):
    model, x = mlp(), normal(6, 32)
    downcast = copy.deepcopy(model).to(dtype)
    report = compare(model, downcast, x, candidate_args=[x.to(dtype)])
    assert_same(report)
    assert "but the trace was saved in float32" in report.patterns[0]
    downcast[3].approximate = "tanh"
    report = compare(model, downcast, x, candidate_args=[x.to(dtype)])
    assert (report.verdict, report.suspects[0].module) == ("different", "3"), str(report)


def step_of(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, **options)

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()

    return step


def test_a_training_step_is_compared_and_undone(compare):
    model, x = mlp(), normal(6, 32)
    assert_same(compare(step_of(model), step_of(mlp()), x))
    assert_different(compare(step_of(model), step_of(mlp(), weight_decay=0), x))
    assert all(map(torch.equal, model.parameters(), mlp().parameters()))
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("place", [0, 511, 1020, 1021, 128 * 128 - 1])
def test_one_wrong_element_of_a_gradient_shows_in_its_checksums(compare, place):
    weight = normal(128 * 128).requires_grad_()

    def candidate():
        part = weight * 1
        part.register_hook(
            lambda g: torch.where(torch.arange(g.numel(), device=g.device) == place, 0, g)
        )
        return part.sin()

    assert_different(compare(weight.sin, candidate, grad=True))


def test_a_gradient_that_is_cut_off_differs(compare):
    model, x = mlp(), normal(6, 32)
    report = compare(model, lambda x: model[2:](model[:2](x).detach()), x, grad=True)
    assert_different(report)


def test_fresh_norms_are_found_behind_a_wrapper(compare):
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.LayerNorm(32))
    assert_same(compare(model, nn.Sequential(nn.Sequential(model)), normal(6, 32), grad=True))


def test_what_cannot_be_paired_is_unchecked(compare):
    first, second = torch.zeros(3), torch.ones(4)
    report = compare(lambda x: first.add_(1)[0] * x, lambda x: second.mul_(2)[0] * x / 2, normal(5))
    assert [item.what for item in report.unchecked] == ["first", "second"]
    assert report.verdict == "undecided"


def test_a_trace_that_did_not_repeat_itself_decides_nothing(compare):
    shifts = iter(range(1, 100))
    report = compare(lambda x: x.sin() + next(shifts), torch.sin, normal(9))
    assert report.verdict == "undecided"
    assert "differs from run to run" in str(report)


def test_a_loop_over_rows_is_followed_through_a_trace_of_the_batch(compare):
    def candidate(x):
        rows = [row.sin().exp() for row in x]
        return torch.stack([row.softmax(-1) * 1.01 for row in rows])  # <- here

    report = compare(lambda x: x.sin().exp().softmax(-1), candidate, normal(6, 40))
    assert_diverges_in(report, candidate)


def test_lost_digits_are_located_only_in_the_live_side(compare):
    def stable(x):
        return x.var(-1, correction=0)

    def unstable(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    x = normal(8, 64) + 1000
    assert compare(stable, unstable, x).verdict == "precision"
    report = compare(unstable, stable, x)
    assert (report.verdict, report.suspects) == ("undecided", ())
    assert "The run in the trace is the one that loses precision" in report.notes[0]


def test_modules_are_ranked_by_their_weights(compare):
    report = compare(mlp(), quantized(mlp(), "4"), normal(6, 32))
    assert [report.modules[0].module, report.suspects[0].module] == ["4", "4"]
    assert report.modules[0].share is None
    assert report.modules[0].error > 20 * report.modules[1].error


def scaled_afterwards(model):
    class Layer(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.scale = linear.weight.detach().abs().amax(1) / 127
            self.codes = (linear.weight.detach() / self.scale[:, None]).round()
            self.bias = linear.bias

        def forward(self, x):
            return F.linear(x, self.codes) * self.scale + self.bias

    return nn.Sequential(*(Layer(x) if isinstance(x, nn.Linear) else x for x in model))


def test_weights_that_cannot_be_compared_are_not_ranked(compare):
    report = compare(mlp(), scaled_afterwards(mlp()), normal(6, 32))
    assert (report.verdict, report.modules) == ("different", ())
    assert "may not be the one that matters" in str(report.notes)


def test_a_program_that_fails_on_rounded_inputs_can_be_saved(compare):
    matrix = torch.tensor([[1.0, 0.9999], [0.9999, 1.0]])
    assert_same(compare(torch.linalg.cholesky, torch.linalg.cholesky, matrix))


def test_a_table_that_overflows_float16_can_be_saved(compare):
    x = jnp.linspace(0.1, 3e9, 40)
    assert_same(compare(jnp.log, jnp.log, x))
