"""Attention with a row that is fully masked is never wrong, and hides no wrong rule."""

import numpy as np
import pytest
from torch.nn import functional

from tests.frameworks import FRAMEWORKS, check, normal

CAUSAL = np.tri(5, dtype=bool)
FIRST_ROW_MASKED = CAUSAL & (np.arange(5) > 0)[:, None]


def attention(fw, keep, dtype="float32", lowest=None, adds=True):
    lowest = lowest or float(fw.xp.finfo(getattr(fw.xp, dtype)).min)
    mask = fw.constant(np.where(keep, 0, lowest), dtype)

    def attend(query, key, value):
        scores = query @ key.T
        scores = scores + mask if adds else fw.xp.where(mask == 0, scores, mask)
        weights = fw.xp.exp(scores - fw.stop(fw.xp.amax(scores, 1))[:, None])
        return weights / weights.sum(1)[:, None] @ value

    return attend


def inputs(fw, dtype="float32"):
    return [fw.array(normal(5, 4, seed=seed), dtype) for seed in range(3)]


@pytest.mark.parametrize(("dtype", "lowest"), [("float32", -1e9), ("bfloat16", -1e4)])
def test_a_mask_that_only_the_own_dtype_rounds_with_is_not_wrong(fw, dtype, lowest):
    report = check(attention(fw, FIRST_ROW_MASKED, dtype, lowest), *inputs(fw, dtype))
    assert report.verdict != "wrong", str(report)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_row_that_an_added_mask_rounds_away_is_undecided(fw, dtype):
    report = check(attention(fw, FIRST_ROW_MASKED, dtype), *inputs(fw, dtype))
    assert report.verdict == "undecided", str(report)
    assert [item.what for item in report.unchecked] == ["argument 0", "argument 1"]
    assert "fully masked" in report.unchecked[0].reason


def test_both_pieces_of_advice_help(fw):
    assert check(attention(fw, FIRST_ROW_MASKED, adds=False), *inputs(fw)).ok
    assert check(attention(fw, CAUSAL), *inputs(fw)).ok


def test_a_fused_attention_is_undecided_too():
    fw = FRAMEWORKS["torch"]
    mask = fw.constant(np.where(FIRST_ROW_MASKED, 0, np.finfo("float32").min))

    def attend(*arrays):
        return functional.scaled_dot_product_attention(*(x[None, None] for x in arrays), mask)

    result = attend(*inputs(fw))
    # A GPU's kernel may take this mask for -inf. The row is then zero, and so is its derivative.
    is_row_zero = result.is_cuda and not result[0, 0, 0].any()
    report = check(attend, *inputs(fw))
    assert report.verdict == ("ok" if is_row_zero else "undecided"), f"{result}\n{report}"


def test_a_wrong_rule_is_found_beside_a_masked_row(fw):
    attend = attention(fw, FIRST_ROW_MASKED)
    doubled = fw.with_slope(lambda x: x * 1, lambda x: 2 + 0 * x)
    report = check(lambda query, *rest: attend(doubled(query), *rest), *inputs(fw))
    assert [(m.argnum, m.pattern) for m in report.mismatches] == [(0, "factor")]


def test_an_ordinary_mask_does_not_excuse_a_bug_of_the_dtype(fw):
    attend = attention(fw, CAUSAL)
    doubled = fw.with_slope(lambda x: x * 1, lambda x: 1 + (x.dtype.itemsize == 4) + 0 * x)
    report = check(lambda query, *rest: attend(doubled(query), *rest), *inputs(fw))
    assert [(m.argnum, m.pattern) for m in report.mismatches] == [(0, "dtype")]
