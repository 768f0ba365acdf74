"""Epsilons, clamps and formulas that a program chooses by its dtype."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from edgewise import find_precision_loss
from tests.cases.casebook import marked_lines
from tests.checks.precision.answers import assert_blames, half
from tests.core.diagnostics import assert_ok, lines_of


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
