"""What is a finding and what is ordinary, in programs that look alike."""

import pytest
import torch
from torch.nn import functional

from edgewise import find_precision_loss
from tests.cases.casebook import marked_lines
from tests.checks.precision.answers import assert_blames, deep, half
from tests.core.diagnostics import assert_ok, lines_of


def assert_ordinary(report, note):
    """The result is far off, so only a search for a culprit could show that it is ok."""
    assert_ok(report)
    assert any(result.error > result.limit for result in report.results), str(report)
    assert any(note in text for text in report.notes), str(report)


def test_roundings_that_a_deep_network_adds_up_are_ordinary():
    report = find_precision_loss(deep, half(8, 64), half(64, 64, scale=0.25), 19)
    assert_ordinary(report, "add up")
    # The network compares nothing, so ties cannot be the cause.
    assert "tied" not in str(report)


def test_a_few_near_ties_that_a_router_flips_are_ordinary():
    def route(x, router, experts):
        shares, chosen = (x @ router).softmax(-1).topk(2)
        return (shares[..., None] * experts[chosen]).sum(1) + x / 8

    args = half(512, 16), half(16, 16, scale=0.1), half(16, 16)
    assert_ordinary(find_precision_loss(route, *args), "almost tied")


def test_quantization_of_rounded_values_is_ordinary():
    def quantize(x, weight):
        hidden = x @ weight
        return (hidden * (7 / hidden.abs().max())).round().to(torch.int8)

    report = find_precision_loss(quantize, half(64, 16), half(16, 16))
    assert (report.ok, report.error > 0) == (True, True), str(report)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float16, torch.bfloat16], ids=str)
def test_a_cast_that_the_program_asks_for_is_ordinary(dtype):
    x, weight = torch.randn(8, 16), torch.randn(16, 16)
    assert_ok(find_precision_loss(lambda x: x @ weight.to(dtype).float(), x))


def test_a_cancellation_that_does_not_reach_the_result_is_no_finding():
    assert_ok(find_precision_loss(lambda x: x + ((x + 1e-6) - x), torch.randn(64)))


def test_positions_that_come_out_equal_are_no_near_ties():
    def causal(values):
        positions = torch.arange(2000, 2064).to(values.dtype)  # <- here
        return (positions[:, None] >= positions).to(values.dtype) @ values

    assert_blames(find_precision_loss(causal, half(64, 8)), causal, "integers")


def test_a_clock_that_stops_is_found_although_it_changes_the_number_of_steps():
    def run(time):
        for _ in range(60):
            if time < 8.5:
                time = time + 0.02  # <- here
        return (time - 7.75).float()

    assert_blames(find_precision_loss(run, torch.tensor(7.75).bfloat16()), run, "absorption")


def test_an_overflow_that_makes_a_nan_is_named():
    def softmax(x):
        weights = x.exp()  # <- here
        return weights / weights.sum()

    report = find_precision_loss(softmax, torch.tensor([1.0, 12.0]).half())
    assert_blames(report, softmax, "overflow")
    assert report.error == float("inf")


def test_a_float32_result_is_held_to_float32_beside_a_bfloat16_one():
    def both(x, small):
        return (x @ x).tanh(), small.exp() - 1  # <- here

    report = find_precision_loss(both, half(8, 8), 1e-4 * torch.randn(8))
    assert_blames(report, both, "cancellation")
    assert report.culprits[0].result == "result [1]"
    assert {r.name: r.dtype for r in report.results} == {
        "result [0]": "bfloat16",
        "result [1]": "float32",
    }


def test_a_number_that_python_carries_keeps_its_dtypes_allowance():
    assert_ok(find_precision_loss(lambda x, y: y * x.exp().sum().item(), half(8), torch.randn(8)))


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo().min, -torch.inf])
def test_a_mask_does_not_hide_the_error_of_other_elements(mask):
    def masked(x):
        return (1e5 * (x.exp() - 1)).masked_fill(x < 0, mask)  # <- here

    assert_blames(find_precision_loss(masked, 1e-5 * torch.randn(32)), masked, "cancellation")


def test_two_bugs_come_worst_first_with_their_shares():
    def two(x):
        slight = (x + 3e4) - 3e4  # <- here
        fine = x.tanh()
        gross = (x + 24e4) - 24e4  # <- here
        return slight + fine + gross

    report = find_precision_loss(two, torch.randn(200))
    assert lines_of(*report.culprits) == marked_lines(two)[::-1]
    # The gap between floats is eight times as wide at the second.
    assert [c.share for c in report.culprits] == pytest.approx([1, 1 / 8], rel=0.2)


def test_dropout_has_the_same_mask_in_every_run_and_hides_nothing():
    def dropped(x):
        return functional.dropout(x, 0.5).exp() - 1  # <- here

    assert_ok(find_precision_loss(dropped, torch.randn(64)))
    assert_blames(find_precision_loss(dropped, 1e-5 * torch.randn(64)), dropped, "cancellation")


def test_a_compiled_function_is_searched_op_by_op():
    def growth(x):
        return x.exp() - 1  # <- here

    compiled = torch.compile(growth, backend="eager")
    assert_blames(find_precision_loss(compiled, 1e-5 * torch.randn(8)), growth, "cancellation")


def test_the_signs_of_eigenvectors_are_no_lost_digits():
    def axes(matrices):
        return torch.linalg.eigh(matrices).eigenvectors

    def with_fixed_signs(matrices):
        vectors = axes(matrices)
        return vectors * vectors.gather(-2, vectors.abs().argmax(-2, keepdim=True)).sign()

    noise = torch.randn(
        64, 12, 12, generator=torch.Generator(torch.get_default_device()).manual_seed(0)
    )
    turns = torch.linalg.qr(noise).Q
    matrices = turns * torch.arange(1, 13) @ turns.mT
    is_flipped = ((axes(matrices) * axes(matrices.double())).sum(-2) < 0).any()
    report = find_precision_loss(axes, matrices)
    assert not report.culprits, str(report)
    assert ["signs" in entry.reason for entry in report.unchecked] == [True] * int(is_flipped)
    assert_ok(find_precision_loss(with_fixed_signs, matrices))
