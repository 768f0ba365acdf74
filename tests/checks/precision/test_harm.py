"""Verdicts follow harm: changed decisions, lost digits, and what the program takes from a dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.extend.core import Primitive

from edgewise import find_precision_loss
from tests.cases.casebook import marked_lines
from tests.checks.precision.test_verdicts import assert_blames, deep, half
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


def test_a_clock_that_stalls_beside_state_that_moves(fw):
    def step(state):
        return {"t": state["t"] + 1e-3, "x": state["x"] * 0.9}  # <- here

    state = {"t": fw.constant(1e5), "x": fw.constant([0.3, 0.7])}
    assert_blames(find_precision_loss(step, state), step, "absorption")


def test_an_average_of_which_a_few_elements_still_move():
    def follow(average, weights):
        average.mul_(0.999).add_(weights, alpha=0.001)  # <- here

    average = half(1024)
    assert_blames(
        find_precision_loss(follow, average, average + half(1024, scale=0.3)), follow, "absorption"
    )


def test_a_lost_update_is_not_excused_by_a_bias_whose_gradient_is_zero():
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.BatchNorm1d(32)).bfloat16()
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        model(x).float().sin().square().mean().backward()
        optimizer.step()  # <- here

    assert marked_lines(step)[0] in lines_of(*find_precision_loss(step, half(64, 16)).culprits)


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


def test_ties_are_not_mentioned_where_nothing_is_compared():
    report = find_precision_loss(deep, half(8, 64), half(64, 64, scale=0.25), 19)
    assert report.notes
    assert "tied" not in str(report)


# What the program takes from a dtype


def test_an_overflow_behind_a_clamp(fw):
    def block(x, weight):
        hidden = x @ weight
        if hidden.dtype == fw.xp.float16:
            limit = 60_000.0
            hidden = fw.xp.clip(hidden, -limit, limit)  # <- here
        return fw.cast(hidden, "float32") / 1e5

    weight = fw.constant(np.arange(1, 9) * np.full((8, 1), 30), "float16")
    report = find_precision_loss(block, fw.constant(np.full((2, 8), 100), "float16"), weight)
    assert_blames(report, block, "guard")
    assert "float64" not in report.culprits[0].advice
    assert report.error > 0.3
    assert_ok(find_precision_loss(block, fw.constant(np.ones((2, 8)), "float16"), weight))


def by_finfo(x):
    return x / (x + torch.finfo(x.dtype).eps)  # <- here


def by_a_test(x):
    eps = 1e-2 if x.dtype == torch.bfloat16 else 1e-12
    return x / (x + eps)  # <- here


def by_a_stored_value(x, eps=2.0**-7):
    return x / x.clamp(min=eps)  # <- here


def by_a_table(x):
    eps = {torch.bfloat16: 1e-2, torch.float32: 1e-12}[x.dtype]
    return x / (x + eps)  # <- here


def in_a_comparison(x):
    return torch.where(x > torch.finfo(x.dtype).eps, x.sqrt(), 0)  # <- here


def in_a_norm(x):
    return F.layer_norm(x, (32,), eps=torch.finfo(x.dtype).eps)  # <- here


@pytest.mark.parametrize(
    "fn", [by_finfo, by_a_test, by_a_stored_value, by_a_table, in_a_comparison, in_a_norm]
)
def test_an_epsilon_from_the_dtype(fn):
    assert_blames(find_precision_loss(fn, half(32, mean=3e-3, scale=5e-4)), fn, "guard")
    # The zeros are what it is there for.
    assert_ok(find_precision_loss(fn, half(32, mean=9) * (torch.arange(32) % 2)))


def test_a_fixed_epsilon_is_part_of_the_program():
    def beside_another(x):
        eps = torch.finfo(x.dtype).eps
        return (x.softmax(-1) + 0.05).log() + (x.abs() + eps).mean()

    assert_ok(find_precision_loss(lambda x: x / (x + 1e-2), half(32, mean=3e-3, scale=5e-4)))
    assert_ok(find_precision_loss(beside_another, torch.randn(64)))
    # That is the epsilon of a dtype which this program does not use.
    assert_ok(find_precision_loss(lambda x: x * 1e-3 + 2**-10, torch.randn(64)))


def test_a_tight_clamp_in_one_dtype():
    def attend(x):
        if x.dtype == torch.bfloat16:
            x = x.clamp(-10, 10)  # <- here
        return x.softmax(-1)

    assert marked_lines(attend)[0] in lines_of(
        *find_precision_loss(attend, half(8, 16, scale=20)).culprits
    )


LOW = torch.float16


def is_low(x):
    return x.dtype == torch.float16


def bound_for(dtype):
    return 10.0 if dtype == torch.float16 else 1e30


def by_alias(x):
    if x.dtype == LOW:
        x = x.clamp(max=10.0)  # <- here
    return x.logsumexp(-1)


def by_flag(x):
    is_half = x.dtype == torch.float16
    if is_half:
        x = x.clamp(max=10.0)  # <- here
    return x.logsumexp(-1)


def by_predicate(x):
    if is_low(x):
        x = x.clamp(max=10.0)  # <- here
    return x.logsumexp(-1)


def by_helper(x):
    return x.clamp(max=bound_for(x.dtype)).logsumexp(-1)  # <- here


@pytest.mark.parametrize("fn", [by_alias, by_flag, by_predicate, by_helper])
def test_a_dtype_may_be_tested_in_other_words(fn):
    x = 15 * torch.randn(8, 16)
    assert not torch.allclose(fn(x.half()).float(), fn(x), rtol=0.1)
    assert_blames(find_precision_loss(fn, x.half()), fn, "guard")


def test_an_overflow_is_named_and_not_the_line_that_makes_it_finite():
    def log_of_exp(x):
        large = x.exp()  # <- here
        return torch.nan_to_num(large).float().log()

    def in_one_line(x):
        return torch.nan_to_num(x.exp()).float().log()  # <- here

    for fn in (log_of_exp, in_one_line):
        report = find_precision_loss(fn, torch.linspace(8, 18, 32).half())
        assert_blames(report, fn, "overflow")
        assert ["float32" in culprit.advice for culprit in report.culprits] == [True]


def test_a_formula_that_a_dtype_chooses_is_noted():
    def activation(x):
        if x.dtype == torch.bfloat16:
            return x * (1.702 * x).sigmoid()
        return F.gelu(x)

    assert "A test of a dtype" in find_precision_loss(activation, half(32)).notes[0]


def test_promote_types_answers_for_the_programs_dtypes():
    def ratio(x, y):
        return (x.float() / y.float()).to(torch.promote_types(x.dtype, y.dtype))

    report = find_precision_loss(ratio, half(32), half(32, mean=5))
    assert (report.ok, report.results[0].dtype) == (True, "bfloat16")


# What does not run in float64


def test_no_error_is_stated_for_what_numpy_computed():
    x = torch.tensor([1e-6, 3e-6])
    for finish in (torch.as_tensor, np.asarray):
        report = find_precision_loss(lambda x, f=finish: f(np.exp(x.cpu().numpy()) - 1), x)
        assert (report.ok, np.isnan(report.error)) == (False, True), str(report)


def test_an_array_that_is_only_handed_to_numpy_is_ok(fw):
    def exported(x):
        return np.asarray(jnp.sin(x)) if fw.xp is jnp else x.sin().cpu().numpy()

    assert_ok(find_precision_loss(exported, fw.constant([0.3, 0.7])))


def test_lines_beside_a_primitive_with_its_dtype_on_record_are_searched():
    def run(x, *, dtype_name):
        assert x.dtype.name == dtype_name
        return 2 * x

    doubled = Primitive("doubled")
    doubled.def_impl(run)

    def gain(x):
        return jnp.exp(doubled.bind(x, dtype_name=x.dtype.name)) - 1  # <- here

    report = find_precision_loss(gain, jnp.array([1e-6, 3e-6]))
    assert lines_of(*report.culprits) == marked_lines(gain), str(report)
    assert "doubled" in report.unchecked[0].what
