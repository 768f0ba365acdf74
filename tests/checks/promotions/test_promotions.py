"""The known cases, single expressions in both frameworks, and the report."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

from edgewise import find_promotions
from tests.cases.casebook import cases_about, marked_lines
from tests.checks.promotions.answers import DOWNCAST, FROM_INT, UPCAST, found_in
from tests.core.diagnostics import lines_of


@pytest.mark.filterwarnings("ignore:__array_wrap__ must accept:DeprecationWarning")
@pytest.mark.parametrize("case", cases_about("dtype"), ids=lambda case: case.name)
def test_a_known_case_is_found_at_its_line(case, pytestconfig):
    if case.needs_cpu and pytestconfig.getoption("--device") != "cpu":
        pytest.skip("NumPy cannot read a tensor on a GPU")
    with jax.enable_x64(case.x64):
        fn, args = case.build()
        report = find_promotions(fn, *args)
    assert lines_of(*report.promotions[:1]) == marked_lines(case.build)
    assert report.ok == (case.truth == "clean")
    assert {(p.before, p.after) for p in report.promotions[:1]} <= {(case.before, case.after)}


# `h` is bfloat16, `w` is float32, `i` is int32, and each has shape (3, 3).
IN_BOTH = {
    "h + w": UPCAST,
    "w - h": UPCAST,
    "h > w": UPCAST,
    "h * w[0]": UPCAST,
    "h ** w": UPCAST,
    "xp.maximum(h, w)": UPCAST,
    "xp.concatenate([w, h])": UPCAST,
    "xp.where(h > 0, w, h)": UPCAST,
    "xp.clip(h, -w, w)": UPCAST,
    "i * w": FROM_INT,
    "i * 0.5": FROM_INT,
    "i / i": FROM_INT,
    "xp.sqrt(i)": FROM_INT,
    "h * 2.0 + 1 - h / 3 + 2 ** h": [],
    "h * (h > 0) + (w > 0)": [],
    "i // 2 + i % 2 + 1": [],
    "i.sum() + xp.cumsum(i, 0).sum()": [],
    "h[i[0]] + h[:, i[0]]": [],
    "xp.sum(h, dtype=xp.float32) + xp.mean(h, dtype=xp.float32) + w": [],
    "xp.asarray(h, dtype=xp.float32) + w": [],
    "xp.zeros_like(h, dtype=xp.float32) + w": [],
    "h.std() + h.var() + h.mean() + xp.linalg.norm(h)": [],
    "xp.argmax(h) + xp.argsort(w)": [],
    "xp.fft.fft(w) * w": [],
}
IN_JAX = {
    "h + np.ones(3, 'float32')": UPCAST,
    "h * jnp.float32(2)": UPCAST,
    "jnp.einsum('ij,jk', h, w)": UPCAST,
    "jnp.stack([h, w])": UPCAST,
    "h + jax.random.normal(jax.random.key(0), (3,))": UPCAST,
    "h * jax.nn.one_hot(i[0], 3)": UPCAST,
    "i.astype('uint8') + i": [("uint8", "int32")],
    "h.astype('float16') + h": [("float16", "float32")],
    "jnp.dot(h, h, preferred_element_type=jnp.float32) + w": [],
    "h + jnp.where(h > 0, 0.0, -jnp.inf)": [],
    "jax.nn.gelu(h) + jax.nn.logsumexp(h) + jax.nn.standardize(h) + jax.nn.softplus(h)": [],
    "jax.nn.dot_product_attention(h[None], h[None], h[None], is_causal=True)": [],
    "jnp.linspace(0, 1, 3) + jnp.mean(i) + jnp.tril(w) + jnp.eye(3) + jnp.median(w)": [],
    "jax.random.randint(jax.random.key(0), (3,), 0, i[0, 0] + 5)": [],
    "jnp.take_along_axis(h, i, 0).at[i[0]].set(0.0).at[0].add(h[0])": [],
    "jnp.pad(h, 1) * jnp.sqrt(2.0) * jnp.asarray(0.5)": [],
    "jnp.array([h[0, 0], w[0, 0]])": UPCAST,
    "jax.grad(lambda h: (h.astype('float32') * w).sum() + h.var())(h)": UPCAST,
    "jax.grad(lambda w: (w.astype('bfloat16') * h * w.astype('bfloat16')).var())(w)": [],
}
IN_TORCH = {
    "h.clone().add_(w)": DOWNCAST,
    "torch._foreach_add_([w.clone(), h.clone()], [w, w])": DOWNCAST,
    "torch._foreach_mul([h], [w])": UPCAST,
    "i.clone().__setitem__(0, w[0])": [("float32", "int32")],
    "torch.add(w, w, out=h.clone())": DOWNCAST,
    "h.clone().__setitem__(0, w[0])": DOWNCAST,
    "functional.mse_loss(h, w)": UPCAST,
    "torch.addcmul(w, h, h)": UPCAST,
    "i + i.long()": [("int32", "int64")],
    "h * torch.tensor(2.0)": [],
    "h.float() + h.to(w) + h.type_as(w) + w.clone().copy_(h) + h.to(torch.float32)": [],
    "functional.layer_norm(h, (3,), w[0], w[0])": [],
    "h.softmax(-1, dtype=torch.float32) + w": [],
    "h.index_select(0, i[0]).scatter(0, i.long(), h).masked_fill(h > 0, 1.0)": [],
    "functional.one_hot(i.long(), 3).to(h.dtype)": [],
}


@pytest.mark.parametrize(("code", "expected"), (IN_BOTH | IN_JAX).items())
def test_jax_expression(code, expected):
    names = {"xp": jnp, "jnp": jnp, "jax": jax, "np": np}
    arrays = [jnp.ones((3, 3), dtype) for dtype in ("bfloat16", "float32", "int32")]
    assert found_in(eval(f"lambda h, w, i: {code}", names), *arrays) == expected


@pytest.mark.parametrize(("code", "expected"), (IN_BOTH | IN_TORCH).items())
def test_torch_expression(code, expected):
    if "layer_norm" in code and torch.zeros(()).is_cuda:
        pytest.skip("only the CPU's layer_norm takes float32 weights for a bfloat16 input")
    names = {"xp": torch, "torch": torch, "functional": functional}
    arrays = [torch.ones(3, 3, dtype=dtype) for dtype in (torch.bfloat16, torch.float, torch.int)]
    assert found_in(eval(f"lambda h, w, i: {code}", names), *arrays) == expected


def test_one_line_in_48_layers_is_one_finding_with_its_cause_and_fix(fw):
    def layer(x, table):
        return fw.cast(x * table, "bfloat16")  # <- here

    def network(x, table):
        for _ in range(48):
            x = layer(x, table)
        return x

    report = find_promotions(network, fw.constant([1, 2], "bfloat16"), fw.constant([1, 2]))
    (promotion,) = report.promotions
    assert (lines_of(promotion), promotion.count, promotion.op) == (marked_lines(layer), 48, "mul")
    assert promotion.cause == "`table`, a float32 array of shape (2,)"
    assert "`table." in promotion.advice
    assert [caller.source for caller in promotion.callers] == ["x = layer(x, table)"]


def test_source_is_escaped_in_html(fw):
    report = find_promotions(lambda h, w: h < w, fw.constant([1], "float16"), fw.constant([1]))
    assert "h &lt; w" in report._repr_html_()
