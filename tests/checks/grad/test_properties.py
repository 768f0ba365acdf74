"""Seeded random programs: the stated resolution is kept, and a correct program is never wrong."""

import os

import ml_dtypes
import numpy as np
import pytest

from tests.checks.grad.programs import Program, with_fault_above_resolution, with_other_arithmetic
from tests.checks.grad.small_functions import (
    doubled,
)
from tests.frameworks import FRAMEWORKS, check, normal

# JAX compiles each program, so it gets fewer. To seek counterexamples, raise this and
# pass --whole-sweeps.
SEEDS = int(os.environ.get("EDGEWISE_SEEDS", "16"))
programs = pytest.mark.parametrize(
    ("framework", "seed"),
    [("torch", seed) for seed in range(SEEDS)] + [("jax", seed) for seed in range(SEEDS // 8)],
)


@pytest.mark.sweep("framework", "seed", keep=3)
@programs
def test_a_bug_just_above_the_stated_resolution_does_not_pass(framework, seed):
    correct, buggy, bug = with_fault_above_resolution(framework, seed)
    assert correct.verdict == "ok", str(correct)
    assert not buggy.ok, f"{bug}\n{correct}\n{buggy}"


@pytest.mark.parametrize("seed", [300008, 400040], ids=["at a small input", "in a scalar loss"])
def test_a_buggy_row_in_16_bits_does_not_pass_in_forward_mode(seed):
    correct, buggy, bug = with_fault_above_resolution("torch", seed)
    assert bug in ("a row in float16", "a row in bfloat16")
    assert (correct.verdict, buggy.verdict) == ("ok", "wrong")


@pytest.mark.sweep("framework", "seed", keep=3)
@programs
def test_a_gross_bug_is_wrong_and_is_blamed_on_its_array(framework, seed):
    program = Program(framework, seed)
    factors = np.ones(program.shape)
    element = tuple(program.rng.integers(program.shape))
    bugs = [(..., -1), (..., 0), (..., 1.03), (..., 2), (element, 0), (-1, 1.2)]
    place, factor = bugs[program.rng.integers(len(bugs))]
    factors[place] = factor
    report = program.check(program.identity(factors))
    assert 0 in {mismatch.argnum for mismatch in report.mismatches}, str(report)


@pytest.mark.sweep("framework", "seed", keep=3)
@programs
def test_a_kernel_that_upcasts_or_downcasts_inside_is_not_wrong(framework, seed):
    report, arithmetic = with_other_arithmetic(framework, seed)
    assert report.verdict != "wrong", f"{arithmetic}\n{report}"


def test_rounding_in_a_backward_that_cancellation_magnifies_is_not_wrong():
    report, arithmetic = with_other_arithmetic("torch", 200008)
    assert arithmetic == "hidden float32, bfloat16 in float64"
    assert report.verdict != "wrong", str(report)


HARDLY_MOVED = {
    "torch": [100044, 100048, 200060, 400009, 500002, 600019, 600022, 600026],
    "jax": [200013, 700007],
}


@pytest.mark.parametrize(
    ("framework", "seed"),
    [
        pytest.param(name, seed, marks=pytest.mark.sweep("seed", keep=len(seeds) // 2))
        for name, seeds in HARDLY_MOVED.items()
        for seed in seeds
    ],
)
def test_an_array_that_hardly_moves_a_rounding_kernel_is_not_wrong(framework, seed):
    """A step in the array crosses no rounding jump, so the kernel looks flat along it."""
    report, arithmetic = with_other_arithmetic(framework, seed)
    assert arithmetic.startswith("hidden bfloat16")
    assert report.verdict == "undecided", str(report)


def test_a_wrong_rule_beside_a_rounding_kernel_is_still_wrong():
    fw = FRAMEWORKS["torch"]
    kernel = fw.with_backward(
        lambda x: fw.on_host(lambda x: np.tanh(x.astype(ml_dtypes.bfloat16)), x),
        lambda grad, x: grad * (1 - x.tanh() ** 2),
    )
    a, b = (fw.array(normal(40, 17, seed=seed)) for seed in (0, 1))
    report = check(lambda a, b: (kernel(a) + doubled(fw)(b)).sum(), a, b)
    assert [mismatch.argnum for mismatch in report.mismatches] == [1], str(report)
    assert "measure rounding jumps" in " ".join(str(report).split())


def test_a_bug_is_not_excused_by_its_own_tiny_effect_on_another_array():
    _, buggy, _ = with_fault_above_resolution("torch", 800071)
    assert buggy.verdict == "wrong"
