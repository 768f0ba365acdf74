"""
Test a fused kernel in bfloat16, in pytest (PyTorch)
====================================================

A fused RMSNorm has a fast path for bfloat16, which sums the gradient of its weight in blocks of
rows. That path forgets the last block if it is not full. A test on round shapes passes, and so
does a test in float64, which takes the other path.

The guide to :doc:`checking a gradient </guides/check-a-gradient>` explains the checkers.
"""

import itertools

import matplotlib.pyplot as plt
import pytest
import torch

import edgewise as ew

BLOCK = 32


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, count_blocks):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        scale = (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(wide * scale, scale, weight)
        ctx.count_blocks = count_blocks
        return (wide * scale * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        normed, scale, weight = ctx.saved_tensors
        scaled = grad.to(normed.dtype) * weight
        for_x = scale * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        terms = grad * normed
        if grad.dtype == torch.bfloat16:
            blocks = terms.split(BLOCK)[: ctx.count_blocks(len(terms))]
            for_weight = sum(block.sum(0) for block in blocks)
        else:
            for_weight = terms.sum(0)
        return for_x.to(grad.dtype), for_weight.to(grad.dtype), None


def rounding_down(rows):
    return max(1, rows // BLOCK)


def rounding_up(rows):
    return -(-rows // BLOCK)


# %%
# This is the test to keep. It uses the dtype of training, and sizes on both sides of a block.
# ``check_grad`` raises unless it found the gradient right, and the assertion refuses a check that
# was too coarse to mean much. Save the script as ``test_rms_norm.py``, and run ``pytest`` on it.

ROWS = [1, BLOCK - 1, BLOCK, BLOCK + 1, 4 * BLOCK, 4 * BLOCK + 7]
WIDTHS = [24, 64, 100]


def inputs(rows, width, dtype=torch.bfloat16):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, width), 1 + 0.1 * torch.randn(width)
    return x.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_()


def check_kernel(rows, width, count_blocks):
    report = ew.check_grad(RMSNorm.apply, *inputs(rows, width), count_blocks)
    assert report.resolution < 0.1


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("rows", ROWS)
def test_rms_norm(rows, width):
    check_kernel(rows, width, rounding_up)


# %%
# Here is what pytest would show for the faulty kernel, on one shape.

print(ew.check_grad(RMSNorm.apply, *inputs(33, 64), rounding_down, raise_exception=False))

# %%
# Run the test on every shape, with and without the fault.

shapes = list(itertools.product(ROWS, WIDTHS))


def failures(count_blocks):
    for shape in shapes:
        try:
            check_kernel(*shape, count_blocks)
        except ew.GradientError:
            yield shape


failed, failed_after_cure = list(failures(rounding_down)), list(failures(rounding_up))

# sphinx_gallery_alt_text = "The test fails at 33 and 135 rows only, for every width."
figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
passed = [shape for shape in shapes if shape not in failed]
for group, marker, label in (passed, "o", "passes"), (failed, "X", "fails"):
    places = [(ROWS.index(rows), WIDTHS.index(width)) for rows, width in group]
    axes.plot(*zip(*places, strict=True), marker, markersize=12, label=label)
axes.set_xticks(range(len(ROWS)), ROWS)
axes.set_yticks(range(len(WIDTHS)), WIDTHS)
axes.set(xlabel="rows", ylabel="width", ylim=(-0.5, 3.2), title="The faulty kernel, by shape")
axes.legend(ncols=2, loc="upper center")
plt.show()

ragged = [(rows, width) for rows, width in shapes if rows > BLOCK and rows % BLOCK]
ew.claim("The test fails on just the shapes with a second, ragged block.", failed == ragged)
ew.claim("With the count of blocks rounded up, it passes on all of them.", not failed_after_cure)

# %%
# The usual test, ``gradcheck`` in float64, never reaches the faulty path.

passes = torch.autograd.gradcheck(RMSNorm.apply, (*inputs(33, 24, torch.float64), rounding_down))
ew.claim("`gradcheck` passes the faulty kernel on a ragged shape.", passes)
