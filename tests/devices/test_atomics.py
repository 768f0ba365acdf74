"""The noise of atomic additions is no finding, and is named where it leaves a check undecided."""

import re

import jax
import jax.numpy as jnp
import pytest
import torch

import edgewise as ew


@pytest.fixture
def bins():
    return torch.randint(8, (2000,))


def totals(values, bins):
    return values.new_zeros(8).index_add(0, bins, values)


def test_find_perturbation_is_not_misled_by_atomics(bins):
    def step(values):
        sums = totals(values, bins)
        print(sums)
        return sums * 2

    report = ew.find_perturbation(torch.compile(step, backend="aot_eager"), torch.randn(2000))
    assert report.changed is False
    assert re.search(r"`index_add` at \S*test_atomics.py:\d+ adds with atomics", report.notes[0])
    assert not torch.are_deterministic_algorithms_enabled()


def test_find_perturbation_asks_xla_for_a_fixed_order():
    def step(values, bins):
        sums = jnp.zeros(8).at[bins].add(values)
        jax.debug.print("{}", sums)
        return sums

    values = jax.random.normal(jax.random.key(0), 2000)
    report = ew.find_perturbation(step, values, jnp.arange(2000) % 8)
    assert (report.changed, "`scatter-add`" in report.notes[0]) == (False, True)


def test_the_ordinary_noise_of_atomics_is_no_finding(bins):
    values = torch.randn(2000, requires_grad=True)
    assert ew.check_grad(totals, values, bins).ok
    assert ew.find_precision_loss(totals, values, bins).ok
    assert ew.find_divergence(totals, totals, values, bins).ok


CHECKS = {
    "check_grad": lambda fn, x: ew.check_grad(fn, x, raise_exception=False),
    "find_precision_loss": ew.find_precision_loss,
    "find_divergence": lambda fn, x: ew.find_divergence(fn, fn, x),
}


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_noise_that_is_magnified_is_blamed_on_atomics_and_the_advice_works(check, bins):
    # The large terms cancel, and leave mostly the rounding of whatever order they came in.
    large = 1e6 * torch.randn(2000)

    def cancelling(values):
        return totals(torch.cat([values, large, -large]), bins.repeat(3))

    values = torch.randn(2000, requires_grad=True)
    report = check(cancelling, values)
    assert not report.ok
    assert "adds with atomics" in report.unchecked[0].reason
    assert "torch.use_deterministic_algorithms(True)" in report.unchecked[0].reason
    torch.use_deterministic_algorithms(True)
    try:
        assert "with atomics" not in str(check(cancelling, values))
    finally:
        torch.use_deterministic_algorithms(False)
