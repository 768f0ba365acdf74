"""Fused kernels: bugs in one dtype, arithmetic that cannot be upcast, Pallas, and loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import pallas

from tests.frameworks import FRAMEWORKS, check, normal


@pytest.mark.sweep("fw", "tile")
@pytest.mark.parametrize("tile", [np.s_[:, 192:], np.s_[-4:], np.s_[8:16, 32:64]], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_tile_dropped_in_one_dtype_under_a_scalar_loss(fw, dtype, tile):
    kept = np.ones((32, 200))
    kept[tile] = 0

    def backward(grad, x):
        return grad * fw.constant(kept, dtype) if str(x.dtype).endswith(dtype) else grad

    def loss(x):
        x = fw.cast(fw.with_backward(lambda x: x * 1, backward)(x), "float32")
        return (fw.xp.log(fw.xp.exp(x).sum(1)) - x[:, 0]).mean()

    (mismatch,) = check(loss, fw.array(normal(32, 200), dtype)).mismatches
    assert (mismatch.pattern, kept[mismatch.index]) == ("dtype", 0)


@pytest.mark.sweep("size")
@pytest.mark.parametrize("size", [1000, 100_000])
def test_a_forward_that_sums_in_float32_and_cannot_be_upcast(fw, size):
    def forward(x):
        return fw.on_host(lambda _, x: np.asarray(np.square(x.astype("f4")).sum()), x.sum(), x)

    x = fw.array(normal(size))
    assert check(fw.with_backward(forward, lambda grad, x: 2 * x * grad), x).verdict != "wrong"
    assert not check(fw.with_backward(forward, lambda grad, x: 3 * x * grad), x).ok


@pytest.mark.parametrize(("factor", "verdict"), [(1, "ok"), (1.1, "wrong")])
def test_a_pallas_kernel_with_a_grid_in_bfloat16(factor, verdict):
    def kernel(x, y):
        y[...] = jnp.tanh(x[...].astype(jnp.float32)).astype(y.dtype)

    def forward(x):
        block = pallas.BlockSpec((8, 128), lambda i: (i, 0))
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        options = {"grid": 3, "in_specs": [block], "out_specs": block, "interpret": True}
        return pallas.pallas_call(kernel, like, **options)(x)

    def backward(grad, x):
        return (factor * grad.astype("float32") / jnp.cosh(x.astype("float32")) ** 2).astype(
            x.dtype
        )

    fw = FRAMEWORKS["jax"]
    report = check(fw.with_backward(forward, backward), fw.array(normal(24, 128), "bfloat16"))
    assert report.verdict == verdict


def logs_values(y):
    return [y[i].item() for i in range(20)]


def compares_values(y):
    return [bool(y[i] > 0) for i in range(20)]


@pytest.mark.parametrize("reads", [logs_values, compares_values])
def test_reading_values_into_python_loosens_nothing(reads):
    fw = FRAMEWORKS["torch"]

    def fn(x):
        y = fw.with_slope(torch.clone, lambda x: 1.001)(x).tanh()
        reads(y)
        return y

    assert check(fn, fw.array(normal(100))).verdict == "wrong"


def test_a_while_loop_that_only_counts_loosens_nothing():
    fw = FRAMEWORKS["jax"]

    def fn(x):
        x = fw.with_slope(lambda x: x * 1, lambda x: 1.001)(x)
        _, y = jax.lax.while_loop(lambda c: c[0] < 5, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, x))
        return y

    assert check(fn, fw.array(normal(100)), mode="forward").verdict == "wrong"


@pytest.mark.parametrize(("derivative", "verdict"), [(1.0, "ok"), (1.0005, "wrong")])
def test_a_grouped_product_loosens_nothing(derivative, verdict):
    fw = FRAMEWORKS["torch"]
    ends = torch.tensor([5, 16], dtype=torch.int32)

    def fn(x, experts):
        x = fw.with_slope(torch.clone, lambda x: derivative)(x)
        return torch.nn.functional.grouped_mm(x, experts, offs=ends).tanh()

    report = check(fn, fw.array(normal(16, 8)), fw.array(normal(2, 8, 8)))
    assert report.verdict == verdict
    assert "float64 it raises" not in " ".join(report.notes)
