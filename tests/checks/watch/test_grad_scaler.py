"""A step that a GradScaler skips is no alarm, unless it skips them all or the loss is bad."""

from edgewise import watch
from tests.checks.watch.runs import (
    batches,
    caught,
    distance,
    trained,
)
from tests.checks.watch.variants import Scaled
from tests.core.diagnostics import assert_born_in, each
from tests.stacks.states import assert_same_bits


class ScaledAndFused(Scaled):
    optimizer_options = (("fused", True),)


class ScaledTooHigh(Scaled):
    first_scale = 2.0**36


class NeedsAScaleBelowOne(Scaled):
    def loss(self, x, y):
        return super().loss(x, y) * 1e7


@each([Scaled, ScaledAndFused, ScaledTooHigh, NeedsAScaleBelowOne])
def test_steps_that_a_scaler_skips_are_no_alarm(case):
    data = batches(32, bad=[29])
    plain = case()
    expected, _ = trained(plain, plain.step, data)
    run = case()
    state, errors = trained(run, watch(run.step), data)
    assert not errors
    assert run.scaler.get_scale() < run.first_scale
    assert run.optimizer.state[run.model[0].weight]["step"] > 0
    assert_same_bits(state, expected)


@each([Scaled, ScaledAndFused])
def test_a_scaler_that_skips_every_step_is_an_alarm(case):
    run, data = case(), batches(8, bad=range(8))
    step = watch(run.step)
    assert not trained(run, step, data[:7])[1]
    before = run.state()
    error = caught(step, *data[7])
    assert_born_in(error.report, distance)
    assert "GradScaler has skipped 8 steps" in str(error)
    assert "be restored" not in " ".join(str(error).split())
    assert_same_bits(run.state(), before)


def test_a_bad_loss_is_an_alarm_under_a_scaler_too():
    run, (x, y) = Scaled(), batches(1)[0]
    step = watch(run.step)
    step(x, y)
    before = run.state()
    assert caught(step, x, y / 0 * 0).report.origin.argnum == 1
    assert_same_bits(run.state(), before)
