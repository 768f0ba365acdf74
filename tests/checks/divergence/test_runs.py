"""A run is skipped only if the earlier runs already have the answer."""

import math

import pytest
import torch
import torch.nn.functional as F

from edgewise import find_divergence
from edgewise._checks.divergence.live import LiveSide
from tests.checks.divergence.answers import (
    assert_diverges_in,
    assert_same,
    normal,
)


@pytest.fixture
def sides(monkeypatch):
    """The sides of the test's comparisons, each with a journal that counts its runs."""
    made, initialize = [], LiveSide.__init__

    def noting(side, *args):
        made.append(side)
        initialize(side, *args)

    monkeypatch.setattr(LiveSide, "__init__", noting)
    return made


def runs_of(sides):
    """Leaves out the run that measures, on a GPU, whether float64 will fit."""
    measuring = int(torch.zeros(()).is_cuda)
    return [side.journal.runs - measuring for side in sides]


def gelu_by_hand(x):
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


def test_a_plain_bug_takes_one_run_as_it_is_and_one_in_float64(sides):
    def candidate(x, w):
        hidden = x @ w * 0.3
        active = F.gelu(hidden)  # <- here
        return F.layer_norm(active @ w, (16,))

    def reference(x, w):
        return F.layer_norm(gelu_by_hand(x @ w * 0.3) @ w, (16,))

    report = find_divergence(reference, candidate, normal(6, 16), normal(16, 16, seed=1))
    assert_diverges_in(report, candidate)
    assert runs_of(sides) == [2, 2]


def test_a_copy_in_bfloat16_is_not_run_again_as_it_is(sides):
    x = normal(6, 16)
    assert_same(find_divergence(torch.sin, torch.sin, x, candidate_args=[x.bfloat16()]))
    # The reference runs once more, on the rounded input.
    assert runs_of(sides) == [3, 2]


def test_an_iterator_that_only_starts_alike_is_no_difference():
    shifts = iter([1.0, 1.0, 2.0, 3.0, 4.0])
    report = find_divergence(torch.sin, lambda x: x.sin() + next(shifts), normal(9))
    assert report.verdict == "undecided", str(report)
    assert "differs from run to run" in str(report.unchecked[0])


def repeatedly(step):
    def program(x):
        for _ in range(300):
            x = step(x)
        return x

    return program


def test_a_constant_copied_with_seven_digits_is_no_difference():
    # Float32 holds these digits so well that the run as it is does not show their error.
    pair = repeatedly(lambda x: x / 67 * 67), repeatedly(lambda x: x * 0.01492537 * 67)
    assert find_divergence(*pair, normal(40)).verdict != "different"


def test_a_harmless_shift_before_a_loop_over_pieces_is_not_the_suspect():
    def reference(x):
        return (x.sin() + 0.5).softmax(-1).exp()

    def candidate(x):
        rows = [row.softmax(-1) for row in x.sin() + 0.75]
        last = rows[-1].expm1()  # <- here
        return torch.stack([*(row.exp() for row in rows[:-1]), last])

    assert_diverges_in(find_divergence(reference, candidate, normal(6, 40)), candidate)


def test_a_small_bug_after_a_loop_over_pieces_is_named():
    def candidate(x):
        rows = [row.sin() for row in x]
        scaled = [row * 1.001 for row in rows]  # <- here
        return torch.stack(scaled).exp()

    report = find_divergence(lambda x: x.sin().exp(), candidate, normal(6, 40))
    assert_diverges_in(report, candidate)


def test_a_tie_that_float64_and_float32_break_alike_is_no_difference():
    def reference(x):
        return ((x * 0.1).sin() ** 2 + (x * 0.1).cos() ** 2 >= 1) + x

    def candidate(x):
        return (1 - (x * 0.1).sin() ** 2 <= (x * 0.1).cos() ** 2) + x

    assert find_divergence(reference, candidate, torch.tensor([8.662664])).verdict != "different"
