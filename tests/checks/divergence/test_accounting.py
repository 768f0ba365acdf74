"""Every value is compared in its place or is unchecked, whatever stands beside it."""

import dataclasses
import decimal
from collections import namedtuple
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from edgewise import find_divergence
from tests.checks.divergence.answers import (
    assert_different,
    assert_pattern,
    assert_same,
    assert_unchecked,
    normal,
)

X = normal(6, 8)
KEPT = torch.ones(6, 8, dtype=torch.bool).tril()


# Masks and sizes


@pytest.mark.parametrize("filler", [1e9, -1e9, 3e38, -torch.inf, torch.nan])
@pytest.mark.parametrize("add", [False, True], ids=["filled", "added"])
def test_a_mask_hides_no_difference_and_loosens_no_tolerance(filler, add):
    def masked(y):
        return y + torch.where(KEPT, 0, filler) if add else y.masked_fill(~KEPT, filler)

    assert_different(find_divergence(masked, lambda x: masked(-x), X))
    report = find_divergence(lambda x: masked(x.tan()), lambda x: masked(x.sin() / x.cos()), X)
    assert_same(report)
    assert max(report.gap.rtol, report.gap.atol) < 1e-5


def test_a_mask_at_the_end_of_each_dtypes_range():
    def masked(x):
        return x.masked_fill(~KEPT, torch.finfo(x.dtype).min)

    report = find_divergence(masked, masked, X, candidate_args=[X.bfloat16()])
    assert_same(report)
    options = {"rtol": report.gap.rtol, "atol": report.gap.atol}
    torch.testing.assert_close(masked(X.bfloat16()).float(), masked(X), **options)
    assert_unchecked(find_divergence(masked, masked, X, candidate_args=[X.half()]), "-65504")


def test_a_mask_in_other_places_is_a_difference():
    pair = (lambda x, kept=kept: x.masked_fill(~kept, -1e9) for kept in (KEPT, KEPT.tril(-1)))
    assert_different(find_divergence(*pair, X))


def test_small_probabilities_count_beside_large_ones():
    def clamped(x):
        return (9 * x).softmax(-1).clamp(min=1e-9)

    assert_different(find_divergence(lambda x: (9 * x).softmax(-1), clamped, X))


def test_a_small_output_gets_a_tolerance_of_its_own():
    def scaled(y):
        return 1e6 * (y - 1), 1e-6 * (y - 1)

    # On any device, the detour rounds to steps of 1e-6, which no `rtol` covers where y is near 1.
    x = torch.linspace(0.9, 1.9, 4001)
    report = find_divergence(scaled, lambda y: scaled(y + 8 - 8), x)
    assert_same(report)
    assert f"result [1]: atol={report.tolerances[1].atol:g}" in str(report)
    assert report.tolerances[1].atol < 1e-10 < report.gap.atol


@pytest.mark.parametrize(
    "fn",
    [lambda x: x.log().mean(), torch.sqrt, lambda x: (1e30 * x).square().sum()],
    ids=["all", "some", "overflow"],
)
def test_what_is_not_finite_on_both_sides_is_unchecked(fn):
    assert_unchecked(find_divergence(fn, fn, X), "those elements cannot be compared")


def test_two_kinds_of_rounding_noise_are_not_the_same():
    def one_pass(x):
        return x.square().mean() - x.mean().square()

    report = find_divergence(lambda x: x.var(), one_pass, torch.full((999,), 3000.3))
    assert not report.ok, str(report)


# Shapes


def test_a_view_in_place_of_a_transpose_is_a_difference():
    x = normal(2, 5, 12)

    def split(x):
        return x.view(2, 5, 3, 4) * 2

    assert_different(find_divergence(split, lambda x: x.view(2, 3, 5, 4) * 2, x))
    x.requires_grad_()
    assert_same(find_divergence(split, lambda x: split(x).transpose(1, 2), x, grad=True))
    assert_same(find_divergence(split, lambda x: x * 2, x, grad=True))
    with pytest.raises(ValueError, match="cannot be paired"):
        find_divergence(split, lambda x: x.view(8, 15) * 2, x)


def test_the_indices_of_a_sparse_result_count():
    pair = lambda x: torch.eye(3).to_sparse() * x, lambda x: torch.eye(3).flip(0).to_sparse() * x
    assert_different(find_divergence(*pair, torch.tensor(0.7)))


# Values that are no arrays


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([3, 1], [3, 2]),
        ([3, 1], [3, 1, 2]),
        ([], [0]),
        ([[3, 1], [2]], [[3], [1, 2]]),
        ({4: 1}, {5: 1}),
        (2**62, 2**62 + 1),
        (2**90, 2**90 + 1),
        (True, False),
        ("the cat", "the cot"),
        (None, 0),
        (decimal.Decimal(1), decimal.Decimal(2)),
        ({(0, 1): 5}, {(1, 0): 5}),
        ({"hidden": X, "weights": None}, {"hidden": None, "weights": X}),
        ([[1], []], [[1]]),
        (X > 0, (X > 0).float()),
        (np.ma.masked_less([1, 2], 2), np.ma.masked_greater([1, 2], 1)),
        (np.array(["a"]), np.array(["b"])),
        ({1, 2}, {1, 3}),
    ],
)
def test_python_values_in_the_results(first, second):
    def returning(value):
        return lambda x: {"loss": x.sum(), "other": value}

    assert_same(find_divergence(returning(first), returning(first), X))
    assert not find_divergence(returning(first), returning(second), X).ok


def test_the_report_shows_text_and_extra_items():
    report = find_divergence(lambda x: (x, "cat", [1]), lambda x: (x, "cot", [1, 2]), X)
    assert "result [1]: reference 'cat', candidate 'cot'" in str(report)
    assert_pattern(report, "Only the candidate returns result [2][1].")


def test_typed_keys_are_compared():
    pair = [lambda key, i=i: jax.random.split(key)[i] for i in (0, 1)]
    assert_same(find_divergence(pair[0], pair[0], jax.random.key(0)))
    assert_different(find_divergence(*pair, jax.random.key(0)))


def test_a_long_list_of_floats_is_judged_as_an_array_is():
    x = normal(40, 40)
    pair = lambda x: (x @ x).tolist(), lambda x: (x.flip(1) @ x.flip(0)).tolist()
    assert_same(find_divergence(*pair, x))


def test_every_number_of_the_gap_is_named():
    report = find_divergence(lambda x: x * 1, lambda x: x * 1.25, torch.tensor([-8.0]))
    assert "the result, element [0]: reference -8, candidate -10" in str(report)
    assert "a relative difference of 20%" in str(report)


def test_an_object_that_is_returned_twice_counts_twice():
    def choosing(best):
        def search(x):
            beams = [{"score": x + 1}, {"score": x * 2}]
            return beams, beams[best]

        return search

    assert_different(find_divergence(choosing(0), choosing(1), X))


def test_a_dtype_a_none_and_a_written_infinity_are_no_difference():
    def described(x):
        return {"y": x.sin(), "dtype": x.dtype, "best": torch.inf}

    assert_same(find_divergence(described, described, X, candidate_args=[X.bfloat16()]))
    assert_same(find_divergence(lambda x: (x.sin(), None), torch.sin, X))


def test_no_line_is_blamed_for_a_value_that_no_line_computes():
    report = find_divergence(lambda x: (x + 1, "a"), lambda x: (x + 1, "b"), X)
    assert (report.verdict, report.suspects) == ("different", ())


def test_a_python_float_is_not_as_coarse_as_the_programs_bfloat16(fw):
    def total(x):
        return (fw.cast(x, "float32") ** 2).sum()

    x = fw.constant(X.tolist(), "bfloat16")
    pair = lambda x: (total(x) / 64).item(), lambda x: (total(x) / 63).item()
    assert_different(find_divergence(*pair, x))
    assert_different(find_divergence(lambda x: (x * 2, 0.099), lambda x: (x * 2, 0.098), x))


# Names and structure


Moments = namedtuple("Moments", "mean std")


def test_a_field_is_paired_with_the_key_of_its_name():
    def against(candidate):
        return find_divergence(lambda x: Moments(x.mean(0), x.std(0)), candidate, X)

    assert_same(against(lambda x: {"std": x.std(0), "mean": x.mean(0)}))
    assert_different(against(lambda x: {"std": x.mean(0), "mean": x.std(0)}))


def test_tokens_in_other_rows_are_not_the_same():
    def in_rows(ids):
        return [row.tolist() for row in ids.split([2, 3])]

    assert_unchecked(
        find_divergence(in_rows, torch.Tensor.tolist, torch.arange(5)), "the position of"
    )


def test_a_score_under_another_label_is_not_the_same():
    report = find_divergence(lambda x: {"cat": x.max()}, lambda x: {"dog": x.max()}, X)
    assert_unchecked(report, "['dog']")
    assert_same(find_divergence(lambda x: {"logits": x + x}, lambda x: {"out": 2 * x}, X))


def test_empty_arrays_with_other_shapes_are_not_paired():
    with pytest.raises(ValueError, match="cannot be paired"):
        find_divergence(lambda x: x[:0], lambda x: x[:0, :2], X)


def test_none_is_not_shown_as_a_number():
    report = find_divergence(lambda x: {"aux": x.mean()}, lambda x: {"aux": None}, X)
    assert (report.verdict, report.gap.texts[1], report.patterns) == ("different", "None", ())


def test_a_shift_beside_a_large_offset_is_no_factor():
    times = 1.7e9 + torch.arange(8, dtype=torch.float64)
    assert_pattern(find_divergence(lambda t: t + 0.5, lambda t: t + 30, times), "plus 29.5")


def test_the_axis_of_a_complex_result_is_explained():
    report = find_divergence(lambda x: torch.fft.rfft(x).conj(), torch.fft.rfft, X)
    assert report.gap.index[-1] == 1
    assert any("index 1 the imaginary part" in note for note in report.notes)


def test_values_of_many_magnitudes_get_no_atol_that_hides_the_small_ones():
    x = 5 * normal(200)
    report = find_divergence(torch.exp, lambda x: torch.exp2(x * 1.4426950408889634), x)
    assert_same(report)
    assert report.gap.atol < x.exp().min()
    assert report.gap.rtol < 1e-5


# Static fields


@partial(jax.tree_util.register_dataclass, data_fields=["keys"], meta_fields=["length", "kernel"])
@dataclasses.dataclass(frozen=True)
class Cache:
    keys: jax.Array
    length: int
    kernel: str


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jitted"])
@pytest.mark.parametrize("grad", [False, lambda result: result["cache"].keys.sum()])
def test_a_static_field_counts_if_the_call_sets_it(wrap, grad):
    def advancing_by(steps):
        @wrap
        def step(cache):
            keys, length = jnp.sin(cache.keys), cache.length + steps
            return {"cache": dataclasses.replace(cache, keys=keys, length=length)}

        return step

    cache, other = (Cache(jnp.asarray(X.tolist()), 3, kernel) for kernel in ("plain", "fused"))

    def against(steps):
        both = advancing_by(1), advancing_by(steps)
        return find_divergence(*both, cache, candidate_args=(other,), grad=grad)

    assert_same(against(1))
    report = against(2)
    assert_different(report)
    assert "length" in str(report)
    assert_unchecked(against(0), "length")
