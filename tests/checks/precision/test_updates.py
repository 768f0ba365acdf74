"""Updates of weights, averages and counters that are too small for their dtype."""

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from torch import nn

from edgewise import find_precision_loss
from tests.cases.casebook import marked_lines
from tests.checks.precision.answers import assert_blames, half
from tests.core.diagnostics import assert_ok, lines_of


def test_a_clock_that_stalls_beside_state_that_moves(fw):
    def step(state):
        return {"t": state["t"] + 1e-3, "x": state["x"] * 0.9}  # <- here

    state = {"t": fw.constant(1e5), "x": fw.constant([0.3, 0.7])}
    assert_blames(find_precision_loss(step, state), step, "absorption")


def test_an_average_of_which_a_few_elements_still_move():
    def follow(average, weights):
        average.mul_(0.999).add_(weights, alpha=0.001)  # <- here

    average = half(1024)
    assert_blames(
        find_precision_loss(follow, average, average + half(1024, scale=0.3)), follow, "absorption"
    )


def test_a_lost_update_is_not_excused_by_a_bias_whose_gradient_is_zero():
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.BatchNorm1d(32)).bfloat16()
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        model(x).float().sin().square().mean().backward()
        optimizer.step()  # <- here

    assert marked_lines(step)[0] in lines_of(*find_precision_loss(step, half(64, 16)).culprits)


def training(dtype, autocast=None, **options):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 2)).to(dtype)
    optimizer, x = torch.optim.AdamW(model.parameters(), 1e-4, **options), torch.randn(32, 8)
    scaler = torch.amp.GradScaler(x.device.type, 256, enabled=autocast == torch.float16)

    def step():
        with torch.autocast(x.device.type, autocast, enabled=bool(autocast)):
            loss = model(x.to(dtype)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)  # <- here
        scaler.update()
        optimizer.zero_grad()
        return loss.item()

    step()
    return step


@pytest.mark.parametrize("kernel", ["foreach", "fused", "amsgrad"])
def test_an_update_that_bfloat16_weights_lose_is_found(kernel):
    report = find_precision_loss(training(torch.bfloat16, **{kernel: True}), framework="torch")
    assert_blames(report, training, "absorption")
    assert report.culprits[0].result.startswith("the update of model.")
    assert "Keep these arrays in float32" in report.culprits[0].advice


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16], ids=str)
def test_a_step_on_float32_weights_is_ok_although_a_bias_has_no_gradient(autocast):
    assert_ok(find_precision_loss(training(torch.float32, autocast), framework="torch"))


def test_a_fused_optimizer_under_a_scaler_runs_in_float64():
    step = training(torch.float32, torch.float16, fused=True)
    assert_ok(find_precision_loss(step, framework="torch"))


def test_a_fused_optimizer_whose_learning_rate_is_a_tensor_runs_in_float64():
    weight = torch.randn(8, requires_grad=True)
    optimizer = torch.optim.Adam([weight], torch.tensor(0.01), fused=True)
    weight.grad = torch.randn(8)
    optimizer.step()
    assert_ok(find_precision_loss(optimizer.step, framework="torch"))


def test_a_bfloat16_copy_of_float32_weights_is_no_lost_update():
    def step(master, copy, gradient):
        copy.copy_(master.add_(gradient, alpha=-1e-5))

    master = torch.randn(8, 8)
    assert_ok(find_precision_loss(step, master, master.bfloat16(), half(8, 8)))


def test_kahan_summation_is_no_lost_update():
    def step(weight, lost, update):
        before = weight.clone()
        weight += lost.add_(update)
        lost -= weight - before

    assert_ok(find_precision_loss(step, half(32, mean=4), half(32, scale=0), half(32, scale=1e-4)))


def test_a_float32_counter_that_stops_is_a_lost_update():
    def count(total):
        total += 1  # <- here

    assert_ok(find_precision_loss(count, torch.tensor(2.0**23)))
    assert_blames(find_precision_loss(count, torch.tensor(2.0**24)), count, "absorption")


def test_a_residual_layer_that_adds_little_is_no_lost_update():
    assert_ok(find_precision_loss(lambda x: x + 1e-4 * x.sin(), half(32)))


def test_a_bare_result_that_stays_at_its_input_gets_a_note_whose_advice_works():
    def follow(average, weights):
        return average.lerp(weights, 1e-3)  # <- here

    # Not random: an element below 2 that is far from its weight would move.
    average, weights = torch.linspace(2, 6, 32).bfloat16(), torch.linspace(7, 3, 32).bfloat16()
    (note,) = find_precision_loss(follow, average, weights).notes
    assert "return it in a dict" in note
    assert not find_precision_loss(follow, average.float(), weights.float()).notes
    report = find_precision_loss(lambda old: {"w": follow(old["w"], weights)}, {"w": average})
    assert_blames(report, follow, "absorption")


def test_a_jitted_optax_step_that_donates_its_weights():
    optimizer = optax.sgd(1e-4)

    @jax.jit(donate_argnums=0)
    def step(weights):
        gradients = jax.grad(lambda w: jnp.sin(w["w"]).sum())(weights)
        updates, _ = optimizer.update(gradients, optimizer.init(weights))
        return optax.apply_updates(weights, updates)  # <- here

    weights = {"w": jnp.linspace(0.5, 1, 8, dtype=jnp.bfloat16)}
    (culprit,) = find_precision_loss(step, weights).culprits
    assert (culprit.cause, "optax" in culprit.filename) == ("absorption", True)
    assert marked_lines(test_a_jitted_optax_step_that_donates_its_weights)[0] in lines_of(
        *culprit.callers
    )
    assert_ok(find_precision_loss(step, {"w": weights["w"].astype(jnp.float32)}))


def test_a_ref_that_no_update_moves():
    def add(total, x):
        total[...] += x  # <- here

    total, x = jax.new_ref(jnp.full(8, 100, jnp.bfloat16)), jnp.full(8, 0.01, jnp.bfloat16)
    assert_blames(find_precision_loss(add, total, x), add, "absorption")


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_a_total_that_stalls_in_a_jitted_loop(loop):
    def add(total):
        return total + 0.003  # <- here

    @jax.jit
    def run(start):
        if loop == "scan":
            return jax.lax.scan(lambda total, _: (add(total), None), start, length=40)[0]
        return jax.lax.while_loop(lambda c: c[0] < 40, lambda c: (c[0] + 1, add(c[1])), (0, start))

    assert_blames(find_precision_loss(run, jnp.ones(8, jnp.bfloat16)), add, "absorption")
    assert_ok(find_precision_loss(run, jnp.ones(8)))
