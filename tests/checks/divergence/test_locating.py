"""Where two programs diverge, and the pattern that fits."""

import copy
import tracemalloc

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgewise import find_divergence
from tests.checks.divergence.answers import (
    assert_diverges_in,
    assert_pattern,
    assert_same,
    normal,
)


def network(depth=3, width=16):
    torch.manual_seed(0)
    layers = [(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(depth)]
    return nn.Sequential(*(layer for group in layers for layer in group))


def test_the_report_has_the_last_values_that_agree_and_the_first_that_do_not():
    def reference(x):
        hidden = x.sin()
        return hidden.tanh().exp()

    def candidate(x):
        hidden = (x - torch.pi / 2).cos()
        squashed = hidden.sigmoid()  # <- here
        return squashed.exp()

    x = normal(5, 7)
    report = find_divergence(reference, candidate, x)
    assert_diverges_in(report, candidate)
    assert [(at.side, at.op) for at in report.agreed] == [
        ("reference", "sin"),
        ("candidate", "cos"),
    ]
    first = {suspect.side: suspect for suspect in reversed(report.suspects)}
    assert first["candidate"].values[0] == pytest.approx(x.sin().sigmoid().max().item())
    assert abs(first["reference"].values[0]) == pytest.approx(x.sin().tanh().abs().max().item())
    gap = report.gap
    assert gap.reference == pytest.approx(reference(x)[gap.index].item())
    assert gap.candidate == pytest.approx(candidate(x)[gap.index].item())


@pytest.mark.parametrize(
    "dtypes", ["float32 float32", "float32 bfloat16", "bfloat16 bfloat16", "float16 float64"]
)
@pytest.mark.parametrize("layer", [0, 1, 2])
def test_a_bug_far_below_the_rounding_of_the_dtype_is_named(dtypes, layer):
    first, second = (getattr(torch, name) for name in dtypes.split())
    reference, candidate, x = network().to(first), network().to(second), normal(6, 16)

    def compare():
        return find_divergence(reference, candidate, x.to(first), candidate_args=[x.to(second)])

    assert_same(compare())
    candidate[3 * layer + 2].approximate = "tanh"
    report = compare()
    assert (report.verdict, report.suspects[0].module) == ("different", str(3 * layer + 2))


def test_one_wrong_element_among_a_million_is_found():
    def reference(x):
        return (x * 1.7).sin().cos()

    def candidate(x):
        scaled = x * 1.7
        scaled[517, 3] += 0.01
        return scaled.sin().cos()

    report = find_divergence(reference, candidate, normal(1000, 1000))
    assert report.gap.index == (517, 3)
    assert_pattern(report, "1 of 1,000,000 elements, at index 517 of axis 0 and index 3 of axis 1")


def test_a_bug_in_the_last_piece_is_named():
    def reference(x, w):
        return (x @ w).tanh().exp() @ w

    def candidate(x, w):
        rows = [(row @ w).tanh().exp() @ w for row in x[:-1]]
        hidden = (x[-1] @ w).tanh()
        last = hidden.expm1()  # <- here
        return torch.stack([*rows, last @ w])

    report = find_divergence(reference, candidate, normal(40, 64), normal(64, 64, seed=1) / 8)
    assert_diverges_in(report, candidate)
    assert report.suspects[1].op == "exp"


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda y: y * -0.25, "the candidate is -0.25 times the reference"),
        (lambda y: y + 3, "the candidate is the reference plus 3"),
        (lambda y: y.T, "with its axes in the order (1, 0)"),
        (lambda y: y[:, [2, 0, 1, 5, 4, 3]], "in a different order, along axis 1"),
        (lambda y: F.pad(y, (0, 0, 1, -1)), "one position later along axis 0"),
        (lambda y: F.pad(y[:4], (0, 0, 0, 2)), "is zero in 12 of 36 elements, at indices 4 to 5"),
    ],
)
def test_a_pattern_in_the_results(change, pattern):
    assert_pattern(find_divergence(torch.sin, lambda x: change(x.sin()), normal(6, 6)), pattern)


def test_no_pattern_is_named_where_none_fits():
    assert find_divergence(torch.sin, torch.tanh, normal(6, 6)).patterns == ()
    assert (
        find_divergence(lambda x: x.sin().sum(), lambda x: x.tanh().sum(), normal(9)).patterns == ()
    )


def block(x, w, b, scale=0.5, eps=1e-5, transpose=False, has_bias=True):
    for _ in range(2):
        x = x.sin() @ (w.T if transpose else w)
        x = (x + b if has_bias else x).tanh()
        x = x * scale if scale else x
        x = x.exp()
        x = F.layer_norm(x, (8,), eps=eps)
    return x


@pytest.mark.parametrize(
    ("bug", "side", "op", "constants"),
    [
        ({"scale": 0}, "reference", "mul", (0.5,)),
        ({"eps": 1e-2}, "candidate", "native_layer_norm", (1e-2,)),
        ({"transpose": True}, "candidate", "mm", ()),
        ({"has_bias": False}, "reference", "add", ()),
    ],
)
def test_the_line_is_shown_with_its_constants_and_no_fix_is_guessed(bug, side, op, constants):
    args = normal(5, 8), normal(8, 8, seed=1), normal(8, seed=2)
    report = find_divergence(block, block, *args, candidate_kwargs=bug)
    first = next(suspect for suspect in report.suspects if suspect.side == side)
    assert (first.op, first.constants, report.patterns) == (op, constants, ()), str(report)


def test_a_weight_that_differs_is_named_by_its_path():
    reference, candidate = network(), network()
    candidate[4].bias.data += 1
    report = find_divergence(reference, candidate, normal(6, 16))
    assert_pattern(report, "`4.bias` has different values in the candidate.")
    assert_pattern(report, "The candidate's values are offset by 1")


def test_a_weight_in_bfloat16_that_is_off_by_a_few_roundings_is_named():
    reference, candidate = network().bfloat16(), network().bfloat16()
    candidate[3].weight.data *= 1.02
    assert_pattern(find_divergence(reference, candidate, normal(6, 16).bfloat16()), "`3.weight`")


def test_weights_that_were_loaded_into_each_others_place():
    reference = network()
    candidate = copy.deepcopy(reference)
    candidate[3].weight, candidate[6].weight = candidate[6].weight, candidate[3].weight
    report = find_divergence(reference, candidate, normal(6, 16))
    assert_pattern(report, "The candidate has the reference's values in `6.weight`")


def test_a_column_against_a_row():
    def candidate(x, y):
        errors = x.tanh()[:, None] - y  # <- here
        return errors.square().mean()

    args = normal(7), normal(7, seed=1)
    report = find_divergence(lambda x, y: (x.tanh() - y).square().mean(), candidate, *args)
    assert_diverges_in(report, candidate)
    assert_pattern(report, "pairs every element with every other, which gives shape [7, 7]")


def test_a_backward_rule_in_jax_is_named():
    @jax.custom_vjp
    def wave(x):
        return jnp.sin(x)

    def backward(x, cotangent):
        return (cotangent * jnp.cos(2 * x),)  # <- here

    wave.defvjp(lambda x: (jnp.sin(x), x), backward)
    pair = [lambda x, f=f: jnp.tanh(f(jnp.tanh(x))) for f in (jnp.sin, wave)]
    x = jnp.asarray(normal(5, 7))
    assert_same(find_divergence(*pair, x))
    assert_diverges_in(find_divergence(*pair, x, grad=True), backward)


def test_memory_does_not_grow_with_the_operations_times_their_size():
    def peak(steps):
        def chain(x, last):
            for _ in range(steps):
                x = (x * 1.1).sin()
            return last(x)

        x = normal(100_000)
        tracemalloc.start()
        report = find_divergence(chain, chain, x, torch.exp, candidate_args=(x, torch.tanh))
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert report.suspects[0].op == "tanh"
        return used

    # NumPy's memory is traced. One array in float64 has 800,000 bytes, and there are 80 more.
    assert peak(22) - peak(2) < 2 * 800_000


@pytest.mark.parametrize("seed", range(4))
def test_a_broadcast_is_named_against_a_loop_over_single_numbers(seed):
    torch.manual_seed(seed)
    model, features, targets = nn.Linear(8, 1), torch.randn(6, 8), torch.randn(6)

    def whole(features, targets):
        return (model(features) - targets).square().mean()

    def one_by_one(features, targets):
        return sum(map(whole, features.split(1), targets.split(1))) / len(targets)

    report = find_divergence(one_by_one, whole, features, targets)
    assert_pattern(report, "[6, 6]")
    assert [place.op for place in report.agreed] == ["addmm", "addmm"]
