"""Every diagnostic on Flax NNX, whose models change in place."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest

from edgewise import find_nonfinite, find_perturbation, find_promotions
from tests.cases.casebook import marked_lines
from tests.core.diagnostics import HAS_NNX
from tests.core.snapshots import assert_same, snapshot
from tests.frameworks import Jax, check, normal

if not HAS_NNX:
    pytest.skip("this flax.nnx imports a name that JAX 0.12.2 removed", allow_module_level=True)

from flax import nnx

array = Jax().array
doubled = Jax().with_slope(lambda x: x, lambda x: 2.0)


def square_root(x):
    return jnp.sqrt(x)  # <- here


class Block(nnx.Module):
    def __init__(self, transform_gain=lambda x: x):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout, self.gain = nnx.Dropout(0.3, rngs=rngs), nnx.Param(jnp.ones(4))
        self.transform_gain = transform_gain

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x))) * self.transform_gain(self.gain[...])

    def loss(self, x):
        return jnp.sin(self(x)).mean()


@pytest.mark.parametrize("given", ["as fn", "as a method", "as an argument"])
def test_a_wrong_gradient_is_found_in_a_stateful_model_and_the_state_is_restored(given):
    model, x = Block(doubled), array(normal(6, 3))
    before = snapshot(model)
    fn, args = {
        "as fn": (model, [x]),
        "as a method": (model.loss, [x]),
        "as an argument": (nnx.jit(Block.loss), [model, x]),
    }[given]
    report = check(fn, *args)
    assert [m.path for m in report.mismatches] == ["gain"]
    assert (report.measured_in, report.unchecked) == ("float64", ())
    assert_same(before, snapshot(model))


def test_an_nnx_step_that_writes_nan_into_its_model_is_found_and_undone():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda m: square_root(m(x) ** 2).sum())(model)
        optimizer.update(model, gradients)
        return loss

    origin = find_nonfinite(step, model, optimizer, jnp.zeros((1, 2))).origin
    assert origin.phase == "backward"
    assert [(origin.filename, origin.lineno)] == marked_lines(square_root)
    assert origin.reaches.startswith("argument 0 ")
    assert jnp.isfinite(model.kernel[...]).all()
    assert optimizer.step[...] == 0


def test_a_captured_nnx_model_that_changes_gets_its_answer_and_is_restored():
    norm, x = nnx.BatchNorm(1, rngs=nnx.Rngs(0)), array([[1.0], [2.0], [4.0]])
    origin = find_nonfinite(lambda x: norm(square_root(x)), -x).origin
    assert [(origin.filename, origin.lineno)] == marked_lines(square_root)
    assert find_promotions(lambda x: norm(square_root(x)), x).ok
    assert check(lambda x: norm(doubled(x)), x).verdict == "wrong"
    assert norm.mean[...] == 0


def test_state_that_a_step_changes_is_a_result_and_is_restored():
    x = jnp.arange(1.0, 257)
    state = nnx.Variable(x)

    def step(state, squared):
        norm = jnp.sqrt(squared)
        jax.debug.print("{}", norm)
        state[...] = state[...] / norm

    (difference,) = find_perturbation(step, state, x * x).differences
    assert difference.output.startswith("argument 0")
    assert (state[...] == x).all()


@pytest.mark.parametrize("dtype", [None, "bfloat16", "float32"])
@pytest.mark.parametrize("build", [partial(nnx.LayerNorm, 3), partial(nnx.Linear, 3, 2)])
def test_a_layer_upcasts_only_if_it_was_given_no_dtype(build, dtype):
    report = find_promotions(build(dtype=dtype, rngs=nnx.Rngs(0)), jnp.ones((2, 3), "bfloat16"))
    upcasts = [] if dtype else [("bfloat16", "float32")]
    assert [(p.before, p.after) for p in report.promotions] == upcasts
