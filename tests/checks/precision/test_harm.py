"""A verdict follows the harm to the result: changed decisions and lost digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from edgewise import find_precision_loss
from tests.cases.casebook import marked_lines
from tests.checks.precision.answers import assert_blames, deep, half
from tests.core.diagnostics import assert_ok, lines_of


@pytest.mark.parametrize("finish", [lambda x: x, torch.Tensor.tolist], ids=["array", "list"])
def test_a_router_that_picks_other_experts(finish):
    def route(logits):
        scores = logits.bfloat16().sigmoid()  # <- here
        return finish(scores.argmax(-1))

    logits = torch.randn(64, 16) + 9
    report = find_precision_loss(route, logits)
    wrong = (torch.as_tensor(route(logits)) != logits.argmax(-1)).sum().item()
    assert (report.ok, report.error) == (False, pytest.approx(wrong / 64))
    assert f"differs in {wrong} of 64 elements" in str(report)
    assert_blames(report, route, "saturation")
    assert "float64" not in report.culprits[0].advice


def test_one_changed_decision_is_not_ok():
    def first_is_larger(x):
        return x[:, 0] + 100 > x[:, 1] + 100

    x = torch.tensor([[1.0, 0.0]] * 9999 + [[1e-7, 0.0]])
    assert not find_precision_loss(first_is_larger, x).ok
    assert_ok(find_precision_loss(first_is_larger, x[:-1]))


@pytest.mark.parametrize("filler", [0.0, -1e4, -1e9])
def test_a_changed_choice_counts_where_it_comes_back_as_floats(fw, filler):
    def best_of(x):
        scores = fw.cast(x, "bfloat16")
        return fw.xp.where(scores >= scores[:, :1], scores, filler)

    rows = [[2.0, 1.0, 1.5]] * 999
    assert_ok(find_precision_loss(best_of, fw.constant([*rows, [2.0, 1.9, 1.5]])))
    report = find_precision_loss(best_of, fw.constant([*rows, [2.0, 1.999, 1.5]]))
    assert not report.ok
    assert "the choice of elements in the result differs in 1 of 3,000" in " ".join(
        str(report).split()
    )


def test_a_relu_that_rounding_flips_is_no_changed_choice():
    def layer(x, weight):
        hidden = (x @ weight).tanh() @ weight
        return hidden * (hidden > 0)

    x, weight = half(256, 64), half(64, 64, scale=0.125)
    assert ((layer(x, weight) == 0) != (layer(x.double(), weight.double()) == 0)).any()
    assert_ok(find_precision_loss(layer, x, weight))


def test_a_result_without_digits_is_not_ok_though_no_line_is_to_blame():
    report = find_precision_loss(deep, half(8, 64), half(64, 64, scale=0.25), 40)
    assert (report.ok, report.culprits, report.results[0].is_harmful) == (False, (), True)
    assert "No single line is to blame" in " ".join(str(report).split())


def test_which_integers_are_amounts_and_which_are_decisions():
    assert_ok(find_precision_loss(lambda x: (x.tanh() * 32767).round().short(), torch.randn(16000)))
    assert not find_precision_loss(lambda x: x.sigmoid().round().byte(), half(4000)).ok


def test_text_counts_without_its_decimals():
    def labels(x, offset):
        best = (x + offset).float().softmax(-1).max(-1)
        return [
            f"class {i}, p={p:.9f}" for p, i in zip(*map(torch.Tensor.tolist, best), strict=True)
        ]

    assert_ok(find_precision_loss(labels, half(4, 10), 0))
    assert not find_precision_loss(labels, half(4, 10), 512).ok


def test_two_masks_hide_nothing():
    upper, lower = torch.ones(32, 32).triu(1), torch.ones(32, 32).tril(-20)
    x = torch.randn(32, 32) / 100
    assert not find_precision_loss(lambda x: (x + 1e5) - 1e5 - 1e9 * upper - 1e4 * lower, x).ok


@pytest.mark.parametrize("filler", [-100.0, 999.0])
def test_a_modest_filler_hides_nothing(filler):
    def padded(x):
        return F.pad(x + 16 - 16, (0, 8), value=filler)

    assert not find_precision_loss(padded, half(8, 8, scale=0.1)).ok


def test_forward_mode_runs_in_float64():
    assert_ok(find_precision_loss(torch.func.hessian(lambda x: x.logsumexp(0)), torch.randn(3)))


def test_large_results_that_differ_are_no_mask():
    terms = torch.zeros(3, 300, dtype=torch.bfloat16)
    terms[:2], terms[2, 0] = -70, -5
    assert find_precision_loss(lambda terms: sum(terms.unbind(1)), terms).error > 0.05


def test_small_elements_without_a_digit_are_noted():
    x = torch.logspace(-12, 0, 100)
    lost = (((1 + x).log() / x.log1p() - 1).abs() > 0.5).sum().item()
    assert f"{lost} of 100 elements" in find_precision_loss(lambda x: (1 + x).log(), x).notes[0]
    assert not find_precision_loss(torch.log1p, x).notes


def test_a_bfloat16_head_loses_precision_in_log_probabilities(fw):
    def log_probabilities(hidden, weight):
        logits = hidden @ weight  # <- here
        upcast = fw.cast(logits, "float32")
        return jax.nn.log_softmax(upcast) if fw.xp is jnp else upcast.log_softmax(-1)

    rng = np.random.default_rng(0)
    values = rng.normal(1, 0.1, (16, 32)), rng.normal(-3, 1, (32, 500))
    report = find_precision_loss(log_probabilities, *(fw.constant(x, "bfloat16") for x in values))
    assert lines_of(*report.culprits) == marked_lines(log_probabilities), str(report)
    # In JAX a log-softmax is several operations, so the advice is the general one.
    expected = "use float32 from this line" if fw.xp is jnp else "Compute this line in float32"
    assert expected in report.culprits[0].advice
    assert_ok(find_precision_loss(log_probabilities, *map(fw.constant, values)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_square_root_of_a_cancelled_distance(dtype):
    def distances(x):
        norms = x.square().sum(-1)
        squared = norms[:, None] + norms - 2 * x @ x.T
        return (-squared.clamp_min(1e-30).sqrt()).exp()

    x = (3 * torch.randn(40, 7)).to(dtype)
    assert (distances(x).diagonal() < 0.999).any()
    report = find_precision_loss(distances, x)
    assert report.culprits, str(report)
    assert dtype != torch.float32 or "subtract first" in report.culprits[0].advice


def test_a_float32_gradient_may_lose_less_than_a_rounding_to_bfloat16():
    head = torch.randn(5000, 8) * 0.1 + 20
    head[0] += 2
    hidden = (1 + 0.01 * torch.randn(4, 8)).requires_grad_()
    labels = torch.arange(1, 5)
    report = find_precision_loss(lambda h: F.cross_entropy(h @ head.T, labels), hidden, grad=True)
    assert report.ok, str(report)
    # The size of the error depends on the kernels. An H200's lost only 8e-7.
    assert report.error > 1e-5 or not hidden.is_cpu, str(report)
