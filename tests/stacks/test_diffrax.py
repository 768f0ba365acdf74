"""A neural differential equation, and a solver that gives up."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

from edgewise import find_nonfinite
from tests.core.diagnostics import assert_ok
from tests.stacks.networks import examples
from tests.stacks.promises import Run, assert_born_in, each_jax_promise, report_on


class Field(eqx.Module):
    layer: eqx.nn.Linear
    bug: object

    def __call__(self, t, y, args):
        return jnp.tanh(self.bug(jax.vmap(self.layer)(y)))


@eqx.filter_jit
def solve(field, y0):
    # With fixed steps the gradient is that of the solution as computed.
    term = diffrax.ODETerm(field)
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 1.0, 0.25, y0, max_steps=4).ys


@eqx.filter_jit
def train_step(field, y0):
    loss, gradients = eqx.filter_value_and_grad(lambda f: jnp.mean(solve(f, y0) ** 2))(field)
    return eqx.apply_updates(field, jax.tree.map(lambda g: -0.1 * g, gradients)), loss


class NeuralOde(Run):
    upstream = "layer"

    def __init__(self, bug):
        self.field = Field(eqx.nn.Linear(3, 3, key=jax.random.key(0)), bug)
        self.y0, _ = examples(jnp.asarray)

    def train(self):
        self.field, loss = super().train()
        return loss

    def step(self):
        return train_step, self.field, self.y0

    def forward(self):
        return solve, self.field, self.y0

    def state(self):
        return self.field


@each_jax_promise
def test_a_neural_ode_is_diagnosed(assert_promise):
    assert_promise(NeuralOde)


def growth(t, size, capacity):
    return size * jnp.log(capacity / size)  # <- here


def final_size(capacity):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(growth),
        diffrax.Bosh3(),
        t0=0.0,
        t1=1.0,
        dt0=0.1,
        y0=jnp.ones(2),
        args=capacity,
        stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-3),
        max_steps=12,
    )
    return solution.ys


def test_an_adaptive_solver_that_succeeds_is_ok():
    assert_ok(find_nonfinite(final_size, jnp.array([2.0, 3.0]), grad=True))


def test_a_nan_that_makes_the_solver_raise_is_traced_to_its_line():
    capacity = jnp.array([2.0, -3.0])
    with pytest.raises(eqx.EquinoxRuntimeError, match="maximum number of solver steps"):
        final_size(capacity)
    with pytest.raises(eqx.EquinoxRuntimeError, match="maximum number of solver steps") as caught:
        find_nonfinite(final_size, capacity)
    assert_born_in(report_on(caught.value), growth)
