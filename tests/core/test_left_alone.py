"""What a diagnostic does not restore, as docs/reference/your-run.md lists it."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch

from edgewise import find_nonfinite
from tests.core.diagnostics import assert_ok, each_diagnostic


@each_diagnostic
def test_what_a_cached_function_returns_is_restored_and_the_cache_is_not_mentioned(diagnose):
    @functools.lru_cache
    def history(name):
        return []

    def step(x):
        history("old").append(1)
        history("new")
        return 2 * x

    old = history("old")
    report = diagnose(step, jnp.ones(4))
    assert_ok(report)
    assert (history("old") is old, old, report.notes) == (True, [], ())


@pytest.mark.parametrize("maxsize", [0, 1, 2, 3, None])
@pytest.mark.parametrize("calls", [(2,), (2, 1), (2, 3, 4, 1, 2)], ids=str)
def test_a_cache_gives_correct_results_and_no_tracers_after_evictions(maxsize, calls):
    @functools.lru_cache(maxsize)
    def table(number):
        return {"scale": jnp.float32(10) * number}

    table(1)
    step = jax.jit(lambda x: x * sum(table(number)["scale"] for number in calls))
    assert_ok(find_nonfinite(step, jnp.ones(4)))
    numbers = [1, 2, 3, 4, 5, 1, 2]
    assert [float(table(n)["scale"]) for n in numbers] == [10 * n for n in numbers]


def test_an_entry_that_is_not_evicted_stays_the_same_object():
    @functools.lru_cache(2)
    def loaded(number):
        return [] if number == 0 else 0

    model = loaded(0)
    find_nonfinite(lambda x: x + sum(len(loaded(0)) + loaded(n) for n in range(1, 5)), jnp.ones(4))
    assert loaded(0) is model


@each_diagnostic
def test_a_jax_setting_stays_set_and_is_not_mentioned(diagnose):
    def step(x):
        jax.config.update("jax_numpy_rank_promotion", "raise")
        return 2 * x

    before = jax.config.jax_numpy_rank_promotion
    assert before != "raise"
    try:
        report = diagnose(step, jnp.ones(4))
        assert jax.config.jax_numpy_rank_promotion == "raise"
    finally:
        jax.config.update("jax_numpy_rank_promotion", before)
    assert_ok(report)
    assert report.notes == ()


@pytest.mark.parametrize(
    ("version", "is_restored"), [("2.9.1", False), ("2.10.0+cpu", False), ("2.11.0+cu130", True)]
)
def test_a_jax_step_lists_its_tensors_and_restores_them_from_pytorch_2_11(
    version, is_restored, monkeypatch
):
    total = torch.zeros(2)

    def step(x):
        total.add_(1 + torch.rand(2, device="cpu").sum().item())
        return 2 * x

    rng_state = torch.get_rng_state()
    # PyTorch's own class of string, which compares as a version does.
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    report = find_nonfinite(step, jnp.ones(4))
    assert (total.tolist() == [0, 0]) == is_restored
    assert ["total" in item.what for item in report.unchecked] == [True], str(report)
    assert torch.get_rng_state().equal(rng_state)
