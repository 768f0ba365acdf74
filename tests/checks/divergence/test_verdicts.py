"""What is the same, what is not, and what cannot be told."""

import copy
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgewise import find_divergence
from tests.cases.casebook import marked_lines
from tests.checks.divergence.answers import (
    assert_different,
    assert_diverges_in,
    assert_same,
    normal,
)
from tests.core.diagnostics import lines_of


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_tolerance_that_is_given_passes_and_is_not_loose(dtype):
    def fused(x):
        return F.layer_norm(x, (64,))

    def plain(x):
        return (x - x.mean(-1, True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()

    x = normal(32, 64).to(dtype)
    report = find_divergence(fused, plain, x)
    assert_same(report)
    rtol, atol = report.gap.rtol, report.gap.atol
    torch.testing.assert_close(plain(x), fused(x), rtol=rtol, atol=atol)
    assert not torch.allclose(plain(x).double(), fused(x).double(), rtol / 10, atol / 10)


def test_a_weight_that_was_folded_and_rounded_is_the_same():
    x, w, gain = normal(9, 16).bfloat16(), normal(16, 16, seed=1), normal(16, seed=2)
    args, folded = (x, w.bfloat16(), gain.bfloat16()), (x, (w * gain).bfloat16())
    pair = lambda x, w, gain: (x @ w * gain).tanh(), lambda x, w: (x @ w).tanh()
    assert_same(find_divergence(*pair, *args, candidate_args=folded))
    assert_different(find_divergence(*pair, *args, candidate_args=(x, 1.5 * folded[1])))


def test_a_constant_that_jax_rounds_to_bfloat16_hides_no_bug():
    x = normal(5, 7).bfloat16()
    own = [jnp.asarray(x.float(), jnp.bfloat16)]
    tanh = nn.GELU("tanh")
    assert_same(find_divergence(tanh, jax.nn.gelu, x, candidate_args=own))
    assert_different(find_divergence(nn.GELU(), jax.nn.gelu, x, candidate_args=own))


def test_a_nan_on_one_side_is_a_difference():
    def candidate(x):
        return x.log().exp()  # <- here

    assert_diverges_in(find_divergence(lambda x: x * 1, candidate, normal(20)), candidate)


def test_integers_and_complex_numbers_are_compared():
    x = normal(8, 16)
    assert_same(find_divergence(lambda x: x.argmax(1), lambda x: (-x).argmin(1), x))
    assert_different(find_divergence(lambda x: x.argmax(1), lambda x: x.abs().argmax(1), x))
    assert_same(find_divergence(torch.fft.rfft, lambda x: torch.fft.fft(x)[:, :9], x))
    assert_different(find_divergence(torch.fft.fft, lambda x: torch.fft.fft(x).conj(), x))


def test_a_loss_that_is_read_into_python_is_followed():
    def candidate(x):
        total = x.tanh().sum().item()  # <- here
        return total * 2

    assert_diverges_in(
        find_divergence(lambda x: (x.sin().sum() * 2).item(), candidate, normal(9)), candidate
    )


def test_chaos_is_undecided_and_not_the_same():
    def orbit(step):
        return lambda x: list(itertools.accumulate(range(80), lambda x, _: step(x), initial=x))[-1]

    pair = orbit(lambda x: 3.9 * x * (1 - x)), orbit(lambda x: 3.9 * (x - x * x))
    assert find_divergence(*pair, normal(9).sigmoid()).verdict in ("undecided", "precision")


def test_a_table_that_loses_too_much_in_bfloat16_is_named():
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(8, 8)
            self.register_buffer("rates", 100 ** -(torch.arange(8) / 8))

        def forward(self, positions):
            angles = positions[:, None] * self.rates.float()  # <- here
            return self.mix(angles.cos().to(self.rates.dtype))

    model = Rotary()
    downcast = copy.deepcopy(model).bfloat16()
    assert_same(find_divergence(model, downcast, torch.arange(6)))
    report = find_divergence(model, downcast, torch.arange(3000, 3006))
    assert report.verdict == "precision", str(report)
    assert lines_of(*report.suspects) == marked_lines(Rotary.forward)
    assert "keeps `rates` in bfloat16" in report.patterns[0]


def test_a_kernel_with_no_float64_is_compared_at_its_own_precision():
    @torch.library.custom_op("divergence_tests::softplus", mutates_args=())
    def kernel(x: torch.Tensor, beta: float) -> torch.Tensor:
        return F.softplus(x, beta)

    x = normal(6, 8).bfloat16()
    report = find_divergence(F.softplus, lambda x: kernel(x, 1.0), x)
    assert_same(report)
    assert "cannot run in float64" in report.notes[0]
    assert find_divergence(F.softplus, lambda x: kernel(x, 2.0), x).suspects[0].op == "softplus"


def test_programs_that_agree_only_by_their_rounding_are_undecided():
    def by_overflow(x):
        return x.isfinite() * x + (x.half() * 1e6).isfinite()

    report = find_divergence(lambda x: x * 1, by_overflow, normal(9).abs() + 1)
    assert report.verdict == "undecided"
    assert "diverge only in float64" in report.unchecked[0].reason


# Random numbers


def test_random_numbers_that_one_side_uses_are_named():
    def candidate(x):
        return F.dropout(x.sin(), 0.5)  # <- here

    report = find_divergence(torch.sin, candidate, normal(30))
    assert report.verdict == "undecided"
    assert lines_of(*report.suspects) == marked_lines(candidate)
    assert "uses random numbers" in report.unchecked[0].reason


def test_random_numbers_in_two_frameworks_are_named_on_both_sides():
    def port(x):
        return x + jax.random.uniform(jax.random.key(0), x.shape)

    x = normal(5, 7)
    report = find_divergence(
        lambda x: x + torch.rand_like(x), port, x, candidate_args=[jnp.asarray(x)]
    )
    assert {suspect.side for suspect in report.suspects} == {"reference", "candidate"}
    assert report.verdict == "undecided"


def test_random_numbers_that_both_use_hide_nothing():
    def candidate(x):
        kept = F.dropout(x, 0.3)
        return kept.tanh()  # <- here

    x = normal(30)
    assert_same(find_divergence(lambda x: F.dropout(x, 0.3).tanh(), candidate, x))
    assert_diverges_in(find_divergence(lambda x: F.dropout(x, 0.3).sin(), candidate, x), candidate)


def test_a_side_that_cannot_be_repeated_is_undecided():
    def candidate(x):
        return x + torch.tensor(np.random.default_rng().normal(size=9))

    report = find_divergence(torch.sin, candidate, normal(9))
    assert report.verdict == "undecided"
    assert "of the candidate: it differs from run to run" in str(report.unchecked[0])
