"""Conversions that are plainly meant get a note, and the bugs that resemble them are found."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen
from torch import nn

from edgewise import find_promotions
from tests.checks.promotions.answers import DOWNCAST, UPCAST, found

COUNT, CAST_BACK, TOTAL = "a count", "downcast to 16 bits again", "running total"


def assert_meant(report, words):
    assert report.ok, str(report)
    assert any(words in note for note in report.notes), str(report)


@pytest.fixture
def check(fw):
    """Gives the report on an expression. `h` is bfloat16 and `w` is float32, both of shape (4, 4).

    `half` and `single` cast to those dtypes, and the other arrays are int32.
    """
    arrays = {
        "h": fw.constant(np.eye(4), "bfloat16"),
        "w": fw.constant(np.eye(4)),
        "mask": fw.cast(fw.constant(np.tri(4)), "int32"),
        "unpadded": fw.cast(fw.constant(np.ones((4, 4))), "int32"),
        "lengths": fw.cast(fw.constant([3, 7, 300, 1001]), "int32"),
        "step": fw.cast(fw.constant(1001), "int32"),
        "time": fw.cast(fw.constant(2**30), "int32") + 1,
    }
    names = {
        "xp": fw.xp,
        "cast": fw.cast,
        "half": lambda x: fw.cast(x, "bfloat16"),
        "single": lambda x: fw.cast(x, "float32"),
    }
    return lambda code: find_promotions(
        eval(f"lambda {', '.join(arrays)}: {code}", names), *arrays.values()
    )


@pytest.mark.parametrize(
    "code",
    [
        "h.sum() / (h > 0).sum()",
        "(h * mask).sum() / mask.sum()",
        "(h * unpadded).sum() / unpadded.sum()",
        "h[..., None] * unpadded[:, :1, None]",
        "h.sum(1) / xp.clip(mask.sum(1), 1, None)",
        "cast(h, 'float16').sum() / lengths.sum()",
        "h / lengths",
        "lengths / lengths.sum()",
        "2 * lengths / (mask.sum(0) + mask.sum(1))",
        "h * mask.sum()",
        "(h > 0).sum() / 16",
        "(1.0 - mask) * -1e4",
        "w * (1 - (step + 1) / 2000)",
        "w / xp.sqrt(step)",
        "xp.arange(0, 8, 2) / 8 * w",
        "xp.cumsum(mask, 1) * w",
    ],
)
def test_a_count_may_become_a_float(check, code):
    assert_meant(check(code), COUNT)


@pytest.mark.parametrize(
    ("code", "after", "words"),
    [
        ("cast(h, 'float16').sum() / (mask.sum() * 7000)", "float16", "70,000 becomes inf"),
        ("cast(h, 'float16') / (lengths * 100)", "float16", "100,100 becomes inf"),
        ("step * h", "bfloat16", "1,001 becomes 1,000"),
        ("time * w", "float32", "1,073,741,825 becomes 1,073,741,824"),
        ("(time - 2) / 2", "float32", "`//`"),
        ("xp.arange(4) * h", "bfloat16", "Large integers are rounded"),
        ("xp.cumsum(mask, 1) * h", "bfloat16", "Large integers are rounded"),
        ("lengths / 2", "float32", "`//`"),
        ("lengths / step", "float32", "float32)`"),
    ],
)
def test_integers_that_a_float_may_not_hold_are_found(check, code, after, words):
    (promotion,) = check(code).promotions
    assert promotion.after == after
    assert words in promotion.advice


def test_a_count_that_overflows_is_fixed_as_advised(check):
    tokens = "mask.sum() * 7000"
    (promotion,) = check(f"cast(h, 'float16').sum() / ({tokens})").promotions
    assert "Cast both operands to float32" in promotion.advice
    assert check(f"single(cast(h, 'float16').sum()) / single({tokens})").ok


@pytest.mark.parametrize(
    "code",
    [
        "half(h + single(h) @ w[:, :2] @ w[:2] * 0.5)",
        "half(h + w)",
        "half((w + h + h) / 3)",
        "half(xp.sqrt(xp.zeros((4, 4)) + h * h + h))",
        "half(h * xp.sqrt((single(h) ** 2).mean(1)[:, None])) @ h",
        "half(xp.tanh(single(h) + h))",
    ],
)
def test_a_float32_sum_or_adapter_may_be_cast_back(check, code):
    assert_meant(check(code), CAST_BACK)


@pytest.mark.parametrize(
    "code",
    [
        "h + single(h) @ w[:, :2] @ w[:2]",
        "xp.zeros((4, 4)) + h",
        "half(h * w)",
        "half((h + w) @ w)",
        "half(xp.tanh(h + w))",
        "half((single(h) + h) @ w)",
        "(y := h + w, half(y))",
        # A residual stream that a table has made float32, and that each layer casts anew.
        "half((y := h + w) + single(half(y) @ h))",
    ],
)
def test_an_upcast_that_propagates_or_comes_from_a_table_is_found(check, code):
    assert found(check(code)) == UPCAST


def test_a_float32_scalar_may_keep_a_running_total(check):
    assert_meant(check("(xp.zeros(()) + h.sum() + h.mean()) / 2"), TOTAL)
    assert_meant(check("w[0, 0] + h.sum()"), TOTAL)
    assert found(check("w * (xp.ones(()) + h.sum())")) == UPCAST


def test_a_note_counts_the_lines_and_gives_the_first(fw):
    def fn(h):
        first = h.sum() / (h > 0).sum()
        return first / (h > 1).sum()

    (note,) = find_promotions(fn, fw.constant([1, 2], "bfloat16")).notes
    assert "2 lines" in note
    assert note.endswith(f"test_intent.py:{fn.__code__.co_firstlineno + 1}.")


def add_row(total, row):
    return total + row


LOOPS = {
    "scan": lambda start, h: jax.lax.scan(lambda a, x: (add_row(a, x), None), start, h)[0],
    "fori": lambda start, h: jax.lax.fori_loop(0, 4, lambda i, a: add_row(a, h[i]), start),
    "while": lambda start, h: jax.lax.while_loop(
        lambda a: a[0] < 4, lambda a: add_row(a, h[0]), start
    ),
    "cond": lambda start, h: jax.lax.cond(h[0, 0] > 0, add_row, lambda a, _: a, start, h[0]),
    "python if": lambda start, h: add_row(start, h[0]) if h[0, 0] > 0 else start,
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=list(LOOPS))
def test_a_jax_accumulator_is_followed_through_control_flow(loop):
    def total(h):
        return jnp.sqrt(loop(jnp.zeros(4), h))

    h = jnp.ones((4, 4), "bfloat16")
    assert_meant(find_promotions(lambda h: total(h).astype(h.dtype), h), CAST_BACK)
    assert found(find_promotions(lambda h: (y := total(h), y.astype(h.dtype)), h)) == UPCAST


def test_a_carry_that_reaches_a_matmul_in_the_next_step_is_found():
    def fn(h, w):
        last, _ = jax.lax.scan(lambda state, x: (state @ w + x, None), jnp.zeros(4), h)
        return last.astype(h.dtype)

    assert found(find_promotions(fn, jnp.ones((4, 4), "bfloat16"), jnp.ones((4, 4)))) == UPCAST


@pytest.mark.parametrize("transform", [jax.jit, jax.grad], ids=["jit", "grad"])
@pytest.mark.parametrize(("rank", "expected"), [(2, []), (16, UPCAST)])
def test_jax_tells_an_adapter_from_a_float32_layer_by_its_bottleneck(transform, rank, expected):
    def loss(weights, h):
        down, up = weights
        return (h + 0.5 * (h @ down @ up)).astype(h.dtype).sum()

    weights = jnp.ones((8, rank)), jnp.ones((rank, 8))
    report = find_promotions(transform(loss), weights, jnp.ones((3, 8), "bfloat16"))
    assert found(report) == expected


def test_an_adapter_of_flax_layers():
    class Adapted(linen.Module):
        @linen.compact
        def __call__(self, x):
            down = linen.Dense(2, use_bias=False)(x)
            return (x + linen.Dense(8, use_bias=False)(down)).astype(x.dtype)

    x = jnp.ones((3, 8), "bfloat16")
    weights = Adapted().init(jax.random.key(0), x)
    assert_meant(find_promotions(Adapted().apply, weights, x), CAST_BACK)


def test_a_trained_float32_scale_is_an_adapter_and_a_buffer_is_a_table():
    def fn(h, scale):
        return (h * scale).to(h.dtype)

    h = torch.ones(3, dtype=torch.bfloat16)
    assert_meant(find_promotions(fn, h, nn.Parameter(torch.ones(3))), CAST_BACK)
    assert found(find_promotions(fn, h, torch.ones(3))) == UPCAST


def test_an_adapter_may_be_added_in_place_to_an_activation_but_not_to_a_weight():
    h, w = torch.ones(4, 4, dtype=torch.bfloat16), torch.ones(4, 4)
    assert_meant(find_promotions(lambda h, w: (h @ h).add_(h.float() @ w), h, w), CAST_BACK)
    report = find_promotions(lambda h, w: h.add_(h.float() @ w), h, w)
    assert found(report) == DOWNCAST


def test_a_torch_accumulator_is_followed_through_writes_to_its_views():
    def total(h):
        sums = torch.zeros(2, 4)
        sums[0].add_(h)
        sums[1] += h
        return sums

    h = torch.ones(4, dtype=torch.bfloat16)
    assert_meant(find_promotions(lambda h: total(h).to(h), h), CAST_BACK)
    assert found(find_promotions(total, h)) == UPCAST * 2


def test_float32_state_may_be_added_to_in_place_but_not_replaced():
    h, state = torch.ones(4, dtype=torch.bfloat16), {"sum": torch.zeros(4)}

    def replace(h):
        state["cache"] = h + state["sum"]
        return state["cache"].to(h.dtype)

    assert_meant(find_promotions(lambda h: state["sum"].add_(h).add_(h), h), TOTAL)
    assert found(find_promotions(replace, h)) == UPCAST


def test_one_hot_labels_are_a_mask():
    def picked(x, labels):
        return (torch.nn.functional.one_hot(labels, 4) * x).sum()

    assert find_promotions(picked, torch.ones(3, 4).bfloat16(), torch.tensor([0, 3, 2])).ok
