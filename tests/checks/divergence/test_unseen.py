"""The report says when it cannot see into a side, and blames no line for that side."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from edgewise import find_divergence
from tests.checks.divergence.answers import (
    assert_diverges_in,
    assert_same,
    mlp,
    normal,
)
from tests.core.diagnostics import Cases, each

UNSEEN = Cases()


def in_numpy(layers):
    """As another runtime does, it computes in float32 and in an order of its own."""
    steps = [[x.numpy(force=True) for x in layer.parameters()] or type(layer) for layer in layers]

    def run(x):
        for step in steps:
            if isinstance(step, list):
                x = np.einsum("bi,oi->bo", x, step[0]) + step[1]
            else:
                x = np.tanh(x) if step is nn.Tanh else np.maximum(x, 0)
        return x

    return run


@UNSEEN.add
def a_saved_tensor(model, x):
    saved = model(x).detach()
    return lambda x: saved


@UNSEEN.add
def a_saved_array(model, x):
    saved = model(x).numpy(force=True)
    return lambda x: saved


@UNSEEN.add
def a_runtime_that_returns_numpy(model, x):
    run = in_numpy(model)
    return lambda x: run(x.numpy(force=True))


@UNSEEN.add
def a_runtime_whose_result_is_converted(model, x):
    run = in_numpy(model)
    return lambda x: torch.from_numpy(run(x.numpy(force=True))).to(x.device)


@UNSEEN.add
def a_runtime_before_a_head(model, x):
    run, head = in_numpy(model[:-1]), model[-1]
    return lambda x: head(torch.from_numpy(run(x.numpy(force=True))).to(x.device))


@UNSEEN.add
def a_runtime_in_the_middle(model, x):
    first, run, head = model[0], in_numpy(model[1:-1]), model[-1]
    return lambda x: head(torch.from_numpy(run(first(x).numpy(force=True))).to(x.device))


# With 32 rows, an activation has the shape of a weight.
@pytest.mark.parametrize("rows", [5, 32])
@pytest.mark.parametrize("side", ["reference", "candidate"])
@each(UNSEEN)
def test_it_is_compared_and_no_line_is_blamed(case, side, rows):
    model, x = mlp(activation=nn.Tanh), 3 * normal(rows, 32)
    changed = mlp(activation=nn.Tanh)
    changed[3] = nn.ReLU()

    def compare(hidden):
        pair = case(hidden, x), model
        report = find_divergence(*(pair if side == "reference" else pair[::-1]), x)
        assert f"cannot see into the {side}" in str(report.notes), str(report)
        assert str(report.notes).count("cannot see into") == 1
        return report

    assert_same(compare(model))
    report = compare(changed)
    assert (report.verdict, report.suspects, report.gap.in_float64) == ("different", (), False)


@pytest.mark.parametrize("upcast", [lambda y: y, lambda y: y.float()], ids=["as it is", "upcast"])
def test_an_output_of_a_lower_precision_run_is_not_different(upcast):
    x = normal(5, 32)
    saved = upcast(mlp().bfloat16()(x.bfloat16()).detach())
    assert find_divergence(lambda x: saved, mlp(), x).verdict != "different"


def test_a_gap_that_16_bits_would_explain_is_undecided():
    x = normal(5, 32)
    saved = mlp()(x).detach() * (1 + 1e-3 * normal(5, 32, seed=1))
    report = find_divergence(lambda x: saved, mlp(), x)
    assert (report.verdict, report.suspects) == ("undecided", ())
    assert "may compute in 16 bits or in TF32" in report.unchecked[0].reason


def test_a_bug_after_a_runtime_that_agrees_is_named():
    model, x = mlp(activation=nn.Tanh), normal(5, 32)
    run = a_runtime_whose_result_is_converted(model, x)

    def candidate(x):
        return run(x).softmax(0)  # <- here

    assert_diverges_in(find_divergence(lambda x: model(x).softmax(1), candidate, x), candidate)


def test_a_kernel_is_named_and_no_line_opposite_to_it():
    def candidate(x):
        return jax.pure_callback(lambda x: np.exp(np.sin(np.cos(x))), x, x)

    x = jnp.linspace(0.1, 2, 40)
    report = find_divergence(lambda x: jnp.tanh(jnp.sin(jnp.cos(x))), candidate, x)
    assert [(s.side, s.op) for s in report.suspects] == [("candidate", "pure_callback")]
    assert "cannot see into the candidate's `pure_callback`" in report.patterns[0]


def test_a_stored_table_is_not_called_opaque():
    positions, frequencies = torch.arange(8.0)[:, None], normal(16, seed=1)
    table = ((positions + 1) * frequencies).sin()
    pair = lambda x: (x + (positions * frequencies).sin()).tanh(), lambda x: (x + table).tanh()
    report = find_divergence(*pair, normal(8, 16))
    assert (report.verdict, bool(report.suspects), report.notes) == ("different", True, ())


@pytest.mark.parametrize(
    "candidate",
    [
        lambda x: x.var(1, correction=0).numpy(force=True),
        lambda x: torch.tensor([row.var(correction=0).item() for row in x]),
    ],
    ids=["numpy", "python"],
)
def test_what_is_only_read_out_is_not_called_opaque(candidate):
    report = find_divergence(lambda x: x.var(1), candidate, normal(6, 16))
    assert (report.verdict, report.suspects[1].op) == ("different", "var"), str(report)
    assert "cannot see" not in str(report)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_torchscript_that_has_never_run():
    def fn(x):
        return x.sin() / 4

    assert_same(find_divergence(fn, torch.jit.trace(fn, normal(5), check_trace=False), normal(5)))


def test_a_merged_weight_is_not_called_opaque():
    base, first, second = normal(16, 16), normal(16, 4, seed=1), normal(4, 16, seed=2)
    merged = base + 2 * first @ second

    def candidate(x):
        return x @ merged  # <- here

    report = find_divergence(
        lambda x: x @ (base + first @ second), candidate, normal(5, 16, seed=3)
    )
    assert_diverges_in(report, candidate)
    assert "cannot see" not in str(report)
