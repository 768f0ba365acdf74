import copy
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen
from torch import Tensor, nn
from torch.nn import functional

from edgewise import find_promotions
from tests.cases.casebook import cases_about, marked_lines


def found(fn, *args):
    return [(p.before, p.after) for p in find_promotions(fn, *args).promotions]


def lines(report):
    return [(p.filename, p.lineno) for p in report.promotions]


@pytest.mark.filterwarnings("ignore:__array_wrap__ must accept:DeprecationWarning")
@pytest.mark.parametrize("case", cases_about("dtype"), ids=lambda case: case.name)
def test_a_known_case_is_found_at_its_line(case, pytestconfig):
    if case.needs_cpu and pytestconfig.getoption("--device") != "cpu":
        pytest.skip("NumPy cannot read a tensor on a GPU")
    with jax.enable_x64(case.x64):
        fn, args = case.build()
        report = find_promotions(fn, *args)
    assert lines(report)[:1] == marked_lines(case.build)
    assert report.ok == (case.truth == "clean")
    assert {(p.before, p.after) for p in report.promotions[:1]} <= {(case.before, case.after)}


UPCAST, FROM_INT = [("bfloat16", "float32")], [("int32", "float32")]
STORED = [("float32", "bfloat16")]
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
    "h.clone().add_(w)": STORED,
    "torch._foreach_add_([w.clone(), h.clone()], [w, w])": STORED,
    "torch._foreach_mul([h], [w])": UPCAST,
    "i.clone().__setitem__(0, w[0])": [("float32", "int32")],
    "torch.add(w, w, out=h.clone())": STORED,
    "h.clone().__setitem__(0, w[0])": STORED,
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
    assert found(eval(f"lambda h, w, i: {code}", names), *arrays) == expected


@pytest.mark.parametrize(("code", "expected"), (IN_BOTH | IN_TORCH).items())
def test_torch_expression(code, expected):
    if "layer_norm" in code and torch.zeros(()).is_cuda:
        pytest.skip("only the CPU's layer_norm takes float32 weights for a bfloat16 input")
    names = {"xp": torch, "torch": torch, "functional": functional}
    arrays = [torch.ones(3, 3, dtype=dtype) for dtype in (torch.bfloat16, torch.float, torch.int)]
    assert found(eval(f"lambda h, w, i: {code}", names), *arrays) == expected


def test_a_join_that_is_given_a_dtype():
    def fn(h, w):
        return jnp.array([h, w], jnp.float32), jnp.stack([h, w], dtype=jnp.float32)

    assert found(fn, jnp.ones(2, "bfloat16"), jnp.ones(2)) == []


def test_a_scatter_that_rounds_its_update():
    with pytest.warns(FutureWarning):
        assert found(
            lambda h: h.at[0].set(jnp.float32(1) * jnp.ones(3)), jnp.ones((2, 3), "bfloat16")
        )


def test_one_line_in_48_layers_is_one_finding_with_its_cause_and_fix(fw):
    def layer(x, table):
        return fw.cast(x * table, "bfloat16")  # <- here

    def network(x, table):
        for _ in range(48):
            x = layer(x, table)
        return x

    report = find_promotions(network, fw.constant([1, 2], "bfloat16"), fw.constant([1, 2]))
    (promotion,) = report.promotions
    assert (lines(report), promotion.count, promotion.op) == (marked_lines(layer), 48, "mul")
    assert promotion.cause == "`table`, a float32 array of shape (2,)"
    assert "`table." in promotion.advice
    assert [caller.source for caller in promotion.callers] == ["x = layer(x, table)"]


def upcasting(x):
    return (x * jnp.ones(())).astype(x.dtype)  # <- here


def with_jvp(x):
    rule = jax.custom_jvp(lambda x: x)
    rule.defjvps(lambda tangent, y, x: tangent * upcasting(x))
    return jax.grad(lambda x: rule(x).sum())(x)


def with_vjp(x, backward=upcasting):
    rule = jax.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (x, None), lambda _, grad: (backward(grad),))
    return jax.grad(lambda x: rule(x).sum())(x)


JAX_WRAPPERS = {
    "jit": jax.jit(jax.jit(upcasting)),
    "scan": lambda x: jax.lax.scan(lambda h, _: (upcasting(h), None), x, length=3),
    "while": lambda x: jax.lax.while_loop(lambda h: h[0] < 0, upcasting, x),
    "branch not taken": lambda x: jax.lax.cond(x[0] < 0, upcasting, abs, x),
    "vmap": jax.vmap(upcasting),
    "checkpoint": jax.grad(lambda x: jax.checkpoint(upcasting)(x).sum()),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "custom_vjp in jit": jax.jit(with_vjp),
    "jit in custom_vjp": partial(with_vjp, backward=jax.jit(upcasting)),
    "custom_vjp in scan": lambda x: jax.lax.scan(lambda h, _: (with_vjp(h), None), x, length=2),
    "python if": lambda x: upcasting(x) if x[0] > 0 else x,
    "donated": jax.jit(upcasting, donate_argnums=0),
}


@pytest.mark.parametrize("name", JAX_WRAPPERS)
def test_jax_sees_through(name):
    x = jnp.ones(2, "bfloat16")
    assert lines(find_promotions(JAX_WRAPPERS[name], x)) == marked_lines(upcasting)
    assert not x.is_deleted()


def test_a_backward_rule_may_cast_and_call_a_built_in_derivative():
    backward = jax.grad(lambda x: jnp.sin(x.astype("float32")).sum())
    assert find_promotions(partial(with_vjp, backward=backward), jnp.ones(2, "bfloat16")).ok


@pytest.mark.parametrize("dtype", [None, "bfloat16", "float32"])
@pytest.mark.parametrize("build", [linen.LayerNorm, partial(linen.Dense, 2)])
def test_a_linen_layer_is_found_only_if_it_was_given_no_dtype(build, dtype):
    layer, x = build(dtype=dtype), jnp.ones((2, 3), "bfloat16")
    assert found(layer.apply, layer.init(jax.random.key(0), x), x) == ([] if dtype else UPCAST)


def test_a_callback_is_listed_as_unchecked():
    report = find_promotions(lambda x: jax.pure_callback(np.sin, x, x), jnp.ones(2))
    assert (report.ok, report.promotions) == (False, ())
    assert "pure_callback" in report.unchecked[0].what


@pytest.mark.parametrize("name", ["erfcx", "fresnel", "hyp1f1", "wofz"])
def test_what_a_function_of_jax_converts_for_itself_is_no_promotion(name):
    function, x = getattr(jax.scipy.special, name), jnp.array([0.5, 1.5], "bfloat16")
    args = [x] * (3 if name == "hyp1f1" else 1)
    assert found(function, *args) == found(lambda *args: function(*args), *args) == []


@pytest.mark.parametrize("function", [jnp.add, jax.scipy.special.xlogy, jax.nn.leaky_relu])
def test_a_function_of_jax_given_directly_is_found_at_the_line_that_asked(function):
    report = find_promotions(function, jnp.ones(2, "bfloat16"), jnp.ones(2))
    (promotion,) = report.promotions
    assert promotion.source.startswith("report = find_promotions(function")


def increment(x):
    return x + 1


@pytest.mark.filterwarnings(
    "ignore:`torch.jit:DeprecationWarning", "ignore:`torch.jit:FutureWarning"
)
@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.jit.script(increment),
        lambda: torch.jit.trace(increment, torch.ones(2)),
        lambda: torch.jit.script(nn.Linear(2, 2)),
    ],
    ids=["function", "traced", "module"],
)
def test_torchscript_is_unchecked_only_if_it_runs(build):
    scripted, x = build(), torch.ones(2)
    expected = scripted(x)

    def fn(x, is_scripted):
        return scripted(x) if is_scripted else x * x

    assert find_promotions(fn, x, False).ok
    (unchecked,) = find_promotions(fn, x, True).unchecked
    assert "TorchScript" in unchecked.reason
    assert "return scripted(x)" in unchecked.what
    assert not find_promotions(scripted, x).ok
    assert scripted(x).equal(expected)


def test_both_halves_of_a_torch_function_and_the_module_path():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return (x * torch.ones(2)).to(x.dtype)  # <- here

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.ones(2, device=grad.device)  # <- here

    class Layer(nn.Module):
        def forward(self, x):
            return Scale.apply(x)

    model = nn.Sequential(nn.Identity(), nn.Sequential(Layer()))
    x = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    report = find_promotions(lambda model, x: model(x).sum().backward(), model, x)
    assert lines(report) == marked_lines(Scale)
    assert (report.promotions[0].module, x.grad) == ("1.0", None)


def test_autocast_is_quiet_but_hides_no_float64():
    model = nn.TransformerEncoderLayer(8, 2, 16)

    def fn(x, weights):
        with torch.autocast(x.device.type, torch.bfloat16):
            return (model(x) + model.linear2(model.linear1(x))) * weights

    assert found(fn, torch.ones(3, 8), torch.ones(8)) == []
    assert found(fn, torch.ones(3, 8), torch.ones(8).double()) == [("float32", "float64")]


def test_a_result_of_autocast_that_is_upcast_again_gets_a_note():
    layer = nn.Linear(2, 2)

    def fn(x, table):
        with torch.autocast(x.device.type, torch.bfloat16):
            return layer(x).softmax(-1), layer(x) * torch.tensor(2.0), layer(x) + table(x)

    x = torch.ones(3, 2)
    report = find_promotions(fn, x, lambda x: x)
    (note,) = (note for note in report.notes if "upcasts" in note)
    assert (report.ok, fn(x, lambda x: x)[2].dtype) == (True, torch.float32)
    assert "`add` upcasts a bfloat16 result again" in note
    assert "shape (3, 2)" in note
    assert note.endswith("layer(x) + table(x)")
    # The note's advice, applied.
    assert fn(x, Tensor.bfloat16)[2].dtype == torch.bfloat16
    assert not any("upcasts" in note for note in find_promotions(fn, x, Tensor.bfloat16).notes)


@pytest.mark.parametrize(
    "code",
    [
        *("h + s", "s - h", "s / h", "h > s", "h.clamp(min=s)", "torch.where(h > 0, s, h)"),
        *("h.clone().add_(s)", "h.clone().fill_(s)", "h.clone().__setitem__(0, s)"),
        "torch._foreach_add([h], s)",
    ],
)
def test_a_tensor_with_no_dimensions_is_found_only_where_its_value_is_lost(code):
    fn, h = eval(f"lambda h, s: {code}", {"torch": torch}), torch.ones(2, dtype=torch.float16)
    for lost in (1e-8, 1e-7, -7e4)[: 2 if "foreach" in code else 3]:
        assert found(fn, h, torch.tensor(lost)) == [("float32", "float16")]
    for kept in (0.0, 0.1, 1e-4, 6e4, -torch.inf, torch.nan):
        assert found(fn, h, torch.tensor(kept)) == []


@pytest.mark.parametrize(
    ("vector", "number", "value", "becomes"),
    [
        (torch.float16, torch.float32, 1e5, "100000 becomes inf"),
        (torch.bfloat16, torch.float32, torch.finfo().min, "-3.40282e+38 becomes -inf"),
        (torch.float32, torch.float64, 1e-50, "1e-50 becomes 0"),
        (torch.uint8, torch.int64, 300, "300 becomes 44"),
    ],
)
def test_a_lost_value_is_shown(vector, number, value, becomes):
    x, shift = torch.zeros(2, dtype=vector), torch.tensor(value, dtype=number)
    (promotion,) = find_promotions(lambda x, shift: x + shift, x, shift).promotions
    assert becomes in promotion.advice
    assert promotion.cause.startswith("`x`, a")
    assert (x + shift)[0].item() == float(becomes.split()[-1])


@pytest.mark.parametrize(
    "code", ["h * s", "s * h", "h.clone().mul_(s)", "h / (1 / s)", "torch._foreach_mul([h], s)[0]"]
)
def test_a_product_is_found_only_if_its_kernel_downcasts_the_number(code):
    fn = eval(f"lambda h, s: {code}", {"torch": torch})
    h, s = torch.full((2,), 2.0**-10, dtype=torch.float16), torch.tensor(2.0**17)
    assert find_promotions(fn, h, s).ok == (fn(h, s) == 2**7).all()


def test_a_compiled_bfloat16_training_step_is_clean_and_is_undone():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()).bfloat16()
    optimizer, compiled = torch.optim.AdamW(model.parameters()), torch.compile(model)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def step(x):
        compiled(x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    assert find_promotions(step, torch.ones(3, 2).bfloat16()).ok
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state
    assert torch.get_rng_state().equal(state)


def test_source_is_escaped_in_html(fw):
    report = find_promotions(lambda h, w: h < w, fw.constant([1], "float16"), fw.constant([1]))
    assert "h &lt; w" in report._repr_html_()
