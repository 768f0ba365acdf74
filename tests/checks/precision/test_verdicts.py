"""What is a finding and what is ordinary, in programs that look alike."""

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from torch import nn
from torch.nn import functional

from edgewise import find_precision_loss
from tests.cases.casebook import marked_lines
from tests.core.diagnostics import assert_ok, lines_of


def half(*shape, mean=0.0, scale=1.0):
    return (mean + scale * torch.randn(shape)).bfloat16()


def assert_blames(report, function, cause):
    assert lines_of(*report.culprits) == marked_lines(function), str(report)
    assert report.culprits[0].cause == cause, str(report)
    assert not report.unchecked, str(report)


def assert_ordinary(report, note):
    """It is far off, so the verdict took a search."""
    assert_ok(report)
    assert any(result.error > result.limit for result in report.results), str(report)
    assert any(note in text for text in report.notes), str(report)


def deep(x, weight, layers):
    for _ in range(layers):
        x = torch.tanh(x @ weight)
    return x


def test_roundings_that_a_deep_network_adds_up_are_ordinary():
    assert_ordinary(find_precision_loss(deep, half(8, 64), half(64, 64, scale=0.25), 19), "add up")


def test_a_few_near_ties_that_a_router_flips_are_ordinary():
    def route(x, router, experts):
        shares, chosen = (x @ router).softmax(-1).topk(2)
        return (shares[..., None] * experts[chosen]).sum(1) + x / 8

    args = half(512, 16), half(16, 16, scale=0.1), half(16, 16)
    assert_ordinary(find_precision_loss(route, *args), "almost tied")


def test_quantization_of_rounded_values_is_ordinary():
    def quantize(x, weight):
        hidden = x @ weight
        return (hidden * (7 / hidden.abs().max())).round().to(torch.int8)

    report = find_precision_loss(quantize, half(64, 16), half(16, 16))
    assert (report.ok, report.error > 0) == (True, True), str(report)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float16, torch.bfloat16], ids=str)
def test_a_cast_that_the_program_asks_for_is_ordinary(dtype):
    x, weight = torch.randn(8, 16), torch.randn(16, 16)
    assert_ok(find_precision_loss(lambda x: x @ weight.to(dtype).float(), x))


def test_a_cancellation_that_does_not_reach_the_result_is_no_finding():
    assert_ok(find_precision_loss(lambda x: x + ((x + 1e-6) - x), torch.randn(64)))


def test_positions_that_come_out_equal_are_no_near_ties():
    def causal(values):
        positions = torch.arange(2000, 2064).to(values.dtype)  # <- here
        return (positions[:, None] >= positions).to(values.dtype) @ values

    assert_blames(find_precision_loss(causal, half(64, 8)), causal, "integers")


def test_a_clock_that_stops_is_found_although_it_changes_the_number_of_steps():
    def run(time):
        for _ in range(60):
            if time < 8.5:
                time = time + 0.02  # <- here
        return (time - 7.75).float()

    assert_blames(find_precision_loss(run, torch.tensor(7.75).bfloat16()), run, "absorption")


def test_an_overflow_that_makes_a_nan_is_named():
    def softmax(x):
        weights = x.exp()  # <- here
        return weights / weights.sum()

    report = find_precision_loss(softmax, torch.tensor([1.0, 12.0]).half())
    assert_blames(report, softmax, "overflow")
    assert report.error == float("inf")


def test_a_float32_result_is_held_to_float32_beside_a_bfloat16_one():
    def both(x, small):
        return (x @ x).tanh(), small.exp() - 1  # <- here

    report = find_precision_loss(both, half(8, 8), 1e-4 * torch.randn(8))
    assert_blames(report, both, "cancellation")
    assert report.culprits[0].result == "result [1]"
    assert {r.name: r.dtype for r in report.results} == {
        "result [0]": "bfloat16",
        "result [1]": "float32",
    }


def test_a_number_that_python_carries_keeps_its_dtypes_allowance():
    assert_ok(find_precision_loss(lambda x, y: y * x.exp().sum().item(), half(8), torch.randn(8)))


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo().min, -torch.inf])
def test_a_mask_does_not_hide_the_error_of_other_elements(mask):
    def masked(x):
        return (1e5 * (x.exp() - 1)).masked_fill(x < 0, mask)  # <- here

    assert_blames(find_precision_loss(masked, 1e-5 * torch.randn(32)), masked, "cancellation")


def test_two_bugs_come_worst_first_with_their_shares():
    def two(x):
        slight = (x + 3e4) - 3e4  # <- here
        fine = x.tanh()
        gross = (x + 24e4) - 24e4  # <- here
        return slight + fine + gross

    report = find_precision_loss(two, torch.randn(200))
    assert lines_of(*report.culprits) == marked_lines(two)[::-1]
    # The gap between floats is eight times as wide at the second.
    assert [c.share for c in report.culprits] == pytest.approx([1, 1 / 8], rel=0.2)


def test_dropout_has_the_same_mask_in_every_run_and_hides_nothing():
    def dropped(x):
        return functional.dropout(x, 0.5).exp() - 1  # <- here

    assert_ok(find_precision_loss(dropped, torch.randn(64)))
    assert_blames(find_precision_loss(dropped, 1e-5 * torch.randn(64)), dropped, "cancellation")


def test_a_compiled_function_is_searched_op_by_op():
    def gain(x):
        return x.exp() - 1  # <- here

    compiled = torch.compile(gain, backend="eager")
    assert_blames(find_precision_loss(compiled, 1e-5 * torch.randn(8)), gain, "cancellation")


def test_the_signs_of_eigenvectors_are_no_lost_digits():
    def axes(matrices):
        return torch.linalg.eigh(matrices).eigenvectors

    def with_fixed_signs(matrices):
        vectors = axes(matrices)
        return vectors * vectors.gather(-2, vectors.abs().argmax(-2, keepdim=True)).sign()

    noise = torch.randn(
        64, 12, 12, generator=torch.Generator(torch.get_default_device()).manual_seed(0)
    )
    turns = torch.linalg.qr(noise).Q
    matrices = turns * torch.arange(1, 13) @ turns.mT
    is_flipped = ((axes(matrices) * axes(matrices.double())).sum(-2) < 0).any()
    report = find_precision_loss(axes, matrices)
    assert not report.culprits, str(report)
    assert ["signs" in entry.reason for entry in report.unchecked] == [True] * int(is_flipped)
    assert_ok(find_precision_loss(with_fixed_signs, matrices))


# Updates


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
    assert lines_of(*find_precision_loss(count, torch.tensor(2.0**24)).culprits) == marked_lines(
        count
    )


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
