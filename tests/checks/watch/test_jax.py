"""A plain step in JAX."""

import dataclasses
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from edgewise import NonfiniteError, find_nonfinite, watch
from edgewise._checks.watch.in_jax import steps
from tests.checks.watch.runs import caught
from tests.core.diagnostics import Cases, assert_born_in, each, needs_nnx
from tests.stacks.states import assert_same_bits, bits

ADAM = optax.adam(optax.linear_schedule(0.1, 0.01, 10))


def length(weights, x):
    return jnp.sqrt(jnp.square(x @ weights).sum(-1)).mean()  # <- here


def update(state, x):
    weights, moments, key = state
    key, own = jax.random.split(key)
    loss, gradient = jax.value_and_grad(length)(weights, x * jax.random.uniform(own, x.shape))
    updates, moments = ADAM.update(gradient, moments)
    return (optax.apply_updates(weights, updates), moments, key), loss


def first_state():
    return jnp.ones((3, 2)), ADAM.init(jnp.ones((3, 2))), jax.random.key(0)


def batches(count=7, bad=()):
    rows = np.random.default_rng(0).standard_normal((count, 4, 3), np.float32)
    rows[list(bad), 2] = 0
    return list(map(jnp.asarray, rows))


RUNS = Cases()


@RUNS.add
class Jitted:
    update = staticmethod(jax.jit(update))

    def __init__(self, wrap):
        self.state, self.step = first_state(), wrap(self.update)

    def take(self, x):
        self.state, _ = self.step(self.state, x)


@RUNS.add
class Eager(Jitted):
    update = staticmethod(update)


@RUNS.add
class Donating(Jitted):
    update = staticmethod(jax.jit(update, donate_argnums=0))


@RUNS.add
class DonatingItsOwnAttribute(Donating):
    def __init__(self, wrap):
        self.state, self.count, self.take = first_state(), 0, wrap(self.method)

    def method(self, x):
        self.count += 1
        self.state, _ = self.update(self.state, x * self.count)


@RUNS.add
class DonatingAtTimes(DonatingItsOwnAttribute):
    def method(self, x):
        self.count += 1
        if self.count % 2 == 0 or not x.all():
            self.state, _ = self.update(self.state, x)


@RUNS.add
class InARef:
    def __init__(self, wrap):
        self.weights = weights = jax.new_ref(jnp.ones((3, 2)))

        @jax.jit
        def take(x):
            weights[...] -= 0.1 * jax.grad(length)(weights[...], x)

        self.take = wrap(take)

    @property
    def state(self):
        return self.weights[...]


class WithNnx:
    def __init__(self, wrap):
        from flax import nnx

        self.model = nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0))
        self.optimizer = nnx.Optimizer(self.model, ADAM, wrt=nnx.Param)

        @nnx.jit(donate_argnums=(0, 1))
        def step(model, optimizer, x):
            optimizer.update(model, nnx.grad(lambda m: length(jnp.eye(3), m(x)))(model))

        self.step = wrap(step)

    def take(self, x):
        self.step(self.model, self.optimizer, x)

    @property
    def state(self):
        return jax.tree.leaves((self.model, self.optimizer))


def assert_bad_batches_are_skipped(case):
    bad, errors = (0, 5), []
    plain, run = case(lambda step: step), case(watch)
    for position, (x, same) in enumerate(zip(batches(bad=bad), batches(bad=bad), strict=True)):
        try:
            run.take(x)
            plain.take(same)
        except NonfiniteError as error:
            errors.append((position, error.step))
            assert_born_in(error.report, length)
            assert_same_bits(bits(error.arguments[-1]), bits(same))
        assert_same_bits(bits(run.state), bits(plain.state))
    assert errors == [(0, 0), (5, 4)]


@each(RUNS)
def test_continuing_after_an_error_equals_skipping_the_batch(case):
    assert_bad_batches_are_skipped(case)


@needs_nnx
def test_an_nnx_model_that_returns_nothing_is_watched():
    assert_bad_batches_are_skipped(WithNnx)


def test_donation_still_happens_and_the_arguments_of_the_error_can_be_used_again():
    step, state = watch(Donating.update), first_state()
    new, _ = step(state, batches()[0])
    assert state[0].is_deleted()
    error = caught(step, new, x=batches(bad=[0])[0])
    assert_born_in(find_nonfinite(step, *error.arguments, kwargs=error.keywords), length)
    assert Donating.update(*error.arguments, **error.keywords)[1] > 0


def test_a_step_that_does_not_donate_is_not_copied_nor_is_a_frozen_argument(monkeypatch):
    copied, copy = [], steps._copied
    monkeypatch.setattr(steps, "_copied", lambda group: copied.append(len(group)) or copy(group))
    for donated, expected in [((), []), (0, [1])]:
        step = watch(jax.jit(lambda w, frozen: w + frozen, donate_argnums=donated))
        weights, frozen = jnp.ones(3), jnp.ones(3)
        for _ in range(5):
            copied.clear()
            weights = step(weights, frozen)
        assert copied == expected


def test_a_first_donation_that_comes_late_is_reported_as_not_restored():
    donating = jax.jit(jnp.log, donate_argnums=0)
    step, x = watch(lambda x, donates: donating(x) if donates else -x), jnp.ones(2)
    for _ in range(5):
        x = step(x, False)
    error = caught(step, x, True)
    assert not error.report.ok
    assert "could not be restored: argument 0" in " ".join(error.report.notes)


def test_masks_and_a_best_loss_of_infinity_are_no_alarm_and_change_nothing():
    def run(wrap):
        history = []

        def step(state, x):
            history.append(len(history))
            new = {"weights": state["weights"] * 0.5, "best": state["best"], "worst": -np.inf}
            return new, jnp.where(x > 0, x, -jnp.inf), jnp.where(x > 0, x, -jnp.inf)[0]

        step, state = wrap(step), {"weights": jnp.ones(2), "best": jnp.array(jnp.inf)}
        for x in batches(4):
            state, *masked = step(state, x)
        return step, state, bits([state, masked, history])

    step, state, watched = run(watch)
    assert_same_bits(watched, run(lambda step: step)[2])
    assert caught(step, state | {"weights": jnp.full(2, jnp.nan)}, batches()[0]).step == 4


@pytest.mark.parametrize("sign", [1, -1])
def test_a_weight_that_becomes_infinite_is_an_alarm_beside_a_best_loss_of_infinity(sign):
    def step(best, weights):
        return best, weights + sign * jax.grad(lambda w: jnp.sqrt(w).sum())(weights)  # <- here

    assert_born_in(caught(watch(jax.jit(step)), jnp.array(jnp.inf), jnp.zeros(2)).report, step)


def test_a_nan_that_the_optimizer_makes_has_its_line_and_loses_nothing():
    def step(weights, moments):
        updates, moments = optax.adam(0.1, eps=0).update(0 * weights, moments)
        return weights + updates, moments

    weights = jnp.ones(2)
    error = caught(
        watch(jax.jit(step, donate_argnums=0)), weights, optax.adam(0.1, eps=0).init(weights)
    )
    assert "optax" in error.report.origin.filename
    assert weights.tolist() == [1, 1]
    assert not error.report.notes


@dataclasses.dataclass
class Box:
    value: object


@pytest.mark.parametrize(
    "wrap",
    [Box, float, np.asarray, lambda x: {1: x, "a": 0}, lambda x: Box(float(x))],
    ids=["object", "float", "numpy", "mixed keys", "float in an object"],
)
def test_a_result_is_tested_whatever_holds_it(wrap):
    step = watch(lambda x: wrap(jnp.log(x)))
    step(jnp.array(1.0))
    assert caught(step, jnp.array(-1.0)).report.origin.op == "log"


def test_no_old_state_is_kept_alive():
    run = Jitted(watch)
    for x in batches(5):
        old = weakref.ref(run.state[0])
        run.take(x)
        assert old() is None


def test_watch_inside_jit_is_refused():
    with pytest.raises(TypeError, match="watch outermost"):
        jax.jit(watch(update))(first_state(), batches()[0])
