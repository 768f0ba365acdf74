"""A difference that comes from TF32 or from a dropout mask is not reported as a bug."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import edgewise as ew
from tests.core.diagnostics import assert_ok

KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]
each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)


@pytest.fixture
def inputs():
    """The query, key and value, split into heads as a model splits them."""
    return [torch.randn(1, 40, 2, 16, dtype=torch.bfloat16).transpose(1, 2) for _ in range(3)]


def attend(kernel, dropout, query, key, value):
    with sdpa_kernel(kernel):
        return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout)


@each_kernel
def test_dropout_right_after_fused_attention_is_unchecked_until_contiguous(kernel, inputs):
    fused = partial(attend, kernel, 0.0)
    report = ew.find_precision_loss(lambda *x: F.dropout(fused(*x)), *inputs)
    assert (report.culprits, len(report.unchecked)) == ((), 1), str(report)
    assert "dropout directly after fused attention" in report.unchecked[0].reason
    assert_ok(ew.find_precision_loss(lambda *x: F.dropout(fused(*x).contiguous()), *inputs))


@each_kernel
@pytest.mark.parametrize(("dropout", "verdict"), [(0.3, "undecided"), (0.0, "same")])
def test_fused_against_unfused_attention_needs_dropout_off(kernel, dropout, verdict, inputs):
    unfused, fused = (partial(attend, each, dropout) for each in (SDPBackend.MATH, kernel))
    report = ew.find_divergence(unfused, fused, *inputs)
    assert report.verdict == verdict, str(report)
    assert any("dropout, turn it off" in each.reason for each in report.unchecked) == bool(dropout)


@pytest.mark.parametrize(
    ("precision", "error", "is_far"),
    [("high", 2e-3, False), ("highest", 2e-3, True), ("high", 0.1, True)],
)
def test_what_tf32_explains_is_not_far_from_eager(precision, error, is_far):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")

    def inexact_compiler(graph, _):
        return lambda *args: [result * (1 + error) for result in graph(*args)]

    fn = torch.compile(lambda a: a @ a, backend=inexact_compiler)
    torch.set_float32_matmul_precision(precision)
    try:
        report = ew.find_perturbation(fn, torch.randn(64, 64))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (len(report.eager_to_silent), len(report.far_from_eager)) == (1, is_far), str(report)
    assert any("TF32 can explain" in note for note in report.notes) != is_far
