"""A diagnostic follows one framework, and restores what the call changes in the other one too."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from edgewise import find_divergence, find_nonfinite, find_precision_loss
from tests.core.diagnostics import each_diagnostic, each_eager_diagnostic, needs_all_layouts
from tests.core.snapshots import assert_same, snapshot


def rng_state():
    return [state.tolist() for state in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())]


@each_diagnostic
def test_a_jax_step_that_augments_with_pytorch_is_healthy_and_keeps_its_rng_state(diagnose):
    generator = torch.Generator(torch.get_default_device()).manual_seed(1)

    def step(x):
        return jnp.sin(x + torch.rand(()).item() + torch.rand((), generator=generator).item())

    before = rng_state(), generator.get_state().tolist()
    report = diagnose(step, jnp.arange(3.0))
    assert report.ok, str(report)
    assert (rng_state(), generator.get_state().tolist()) == before


@each_diagnostic
def test_a_pytorch_model_that_a_jax_step_trains_is_restored(diagnose):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    optimizer, batch = torch.optim.Adam(model.parameters()), torch.randn(4, 3)

    def step(x):
        model(batch).square().sum().backward()
        optimizer.step()
        model[0].bias.data = model[0].bias.data + 1
        return jnp.sin(x)

    step(jnp.arange(3.0))
    before = snapshot((model, optimizer))
    diagnose(step, jnp.arange(3.0))
    assert_same(before, snapshot((model, optimizer)))


@pytest.mark.parametrize(
    "diagnose", [find_nonfinite, find_precision_loss, lambda fn, x: find_divergence(jnp.sin, fn, x)]
)
def test_a_tensor_that_a_jax_step_changes_is_unchecked(diagnose):
    total = torch.zeros(2)

    def step(x):
        total.add_(torch.nan)
        return jnp.sin(x)

    report = diagnose(step, jnp.arange(3.0))
    assert not report.ok
    assert "what fn changes in PyTorch (total)" in report.unchecked[0].what
    assert total.tolist() == [0, 0]


def test_tensors_that_a_jax_step_only_reads_do_not_count_as_changed():
    with torch.inference_mode():
        inference = torch.ones(2)
    tensors = [
        torch.tensor([torch.nan]),
        torch.ones(1).expand(3),
        torch.ones(()),
        inference,
    ]
    assert find_nonfinite(lambda x: x + len(tensors), jnp.ones(2)).ok


def test_an_expanded_tensor_is_restored():
    expanded = torch.zeros(1).expand(3)
    find_nonfinite(lambda x: x + expanded[:1].add_(1).item(), jnp.ones(2))
    assert expanded.tolist() == [0, 0, 0]


@each_eager_diagnostic
def test_what_a_pytorch_step_donates_or_writes_in_jax_is_restored(diagnose):
    state, ref = {"count": jnp.zeros(3)}, jax.new_ref(jnp.zeros(2))
    increment = jax.jit(lambda count: count + 1, donate_argnums=0)

    def step(x):
        state["count"] = increment(state["count"])
        ref[...] += 1
        return x.sin()

    diagnose(step, torch.randn(3, requires_grad=True))
    assert (state["count"].tolist(), ref[...].tolist()) == ([0, 0, 0], [0, 0])


def test_a_jitted_function_that_a_pytorch_step_has_called_before_is_unchecked():
    state, update = {"total": jnp.ones(2)}, jax.jit(lambda total: jnp.log(total - 2))

    def step(x):
        update(state["total"])
        return x.sin()

    step(torch.ones(2))
    report = find_nonfinite(step, torch.ones(2), framework="torch")
    assert "in JAX" in report.unchecked[0].what


def test_a_new_tensor_that_a_jax_step_stores_is_unchecked():
    state = {"ema": torch.ones(2)}

    def step(x):
        state["ema"] = state["ema"] * torch.nan
        return jnp.sin(x)

    assert "ema" in find_nonfinite(step, jnp.ones(2)).unchecked[0].what


@needs_all_layouts
def test_what_a_tensor_knows_besides_its_values_is_restored():
    table, weight = nn.Embedding(4, 2, sparse=True), torch.ones(2, requires_grad=True)
    table(torch.arange(2)).sum().backward()
    held, before = weight.square().sum(), table.weight.grad.to_dense()

    def step(x):
        table(torch.arange(2)).sum().backward()
        weight.register_hook(torch.zeros_like)
        table.weight.requires_grad_(False)
        torch.set_grad_enabled(False)
        weight.mul_(2)
        return jnp.sin(x)

    find_nonfinite(step, jnp.ones(2))
    assert (torch.is_grad_enabled(), table.weight.requires_grad) == (True, True)
    assert table.weight.grad.to_dense().equal(before)
    assert torch.autograd.grad(held, weight)[0].tolist() == [2, 2]


class Subclass(torch.Tensor):
    pass


def nested(layout):
    return torch.nested.nested_tensor([torch.zeros(2), torch.zeros(3)], layout=layout)


ZEROS = {
    "plain": lambda: torch.zeros(2),
    "complex": lambda: torch.zeros(2, dtype=torch.complex64).conj(),
    "subclass": lambda: torch.zeros(2).as_subclass(Subclass),
    "nested": lambda: nested(torch.strided),
    "jagged": lambda: nested(torch.jagged),
}


@needs_all_layouts
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("kind", ZEROS)
def test_a_jax_step_that_flips_only_the_signs_of_zeros_is_undone(kind):
    zeros = ZEROS[kind]()

    def signs():
        values = zeros.values() if zeros.is_nested else zeros.real
        return values.signbit().tolist()

    def step(x):
        zeros.mul_(-1)
        return jnp.sin(x)

    before = signs()
    assert find_nonfinite(lambda x: x + zeros.dim(), jnp.ones(2)).ok
    assert "what fn changes in PyTorch" in find_nonfinite(step, jnp.ones(2)).unchecked[0].what
    assert signs() == before


@pytest.mark.parametrize("build", [nn.LazyLinear, partial(nn.Linear, 2, device="meta")])
def test_a_jax_step_may_refer_to_a_model_that_has_no_weights_yet(build):
    model = build(2)
    assert find_nonfinite(lambda x: x + len(list(model.parameters())), jnp.ones(2)).ok
