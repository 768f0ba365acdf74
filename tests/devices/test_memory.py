"""On a device that is nearly full, a check either works or is refused before it runs out."""

import gc
import queue
import re

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

import edgewise as ew
from tests.devices.models import Task, loss_function, training_step


@pytest.fixture(autouse=True)
def only_this_test_frees_memory(stand_in):
    """Garbage of earlier tests would count as room once it is collected."""
    gc.collect()


def mlp(width, rows, offset=0.0):
    """With an `offset` it loses digits, and find_precision_loss has to search."""
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.GELU())]

    def loss_of(model, x):
        return ((model(x).float() + offset) - offset).square().mean().sqrt()

    return Task(nn.Sequential(*layers), torch.randn(rows, width), loss_of)


def attention():
    layer = nn.TransformerEncoderLayer(32, 4, 32, activation="gelu", batch_first=True)
    return Task(layer, torch.randn(2, 192, 32), lambda model, x: model(x).sin().mean())


def peak_of(work):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


def tensors_of(model):
    return [x.to("cpu", copy=True) for weight in model.parameters() for x in (weight, weight.grad)]


@pytest.mark.parametrize("is_bad", [False, True], ids=["healthy", "nan"])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("sizes", [(256, 4), (16, 8000)], ids=["weights", "activations"])
def test_find_nonfinite_works_on_a_step_that_fills_four_fifths(sizes, optimizer, is_bad, stand_in):
    task = mlp(*sizes)
    train = training_step(task, optimizer=optimizer)

    def step(x):
        return train(x.sqrt())

    x = task.batch.abs_()
    step(x)
    with stand_in.limited_to(peak_of(lambda: step(x)) / 0.8):
        before = tensors_of(task.model)
        x[1, 2] = -1 if is_bad else 1
        report = ew.find_nonfinite(step, x)
        assert all(map(torch.equal, before, tensors_of(task.model)))
    assert not report.unchecked, str(report)
    assert (report.origin and report.origin.op) == ("sqrt" if is_bad else None)


LOOKUPS = {
    "index": lambda logits, labels: logits[torch.arange(len(labels)), labels],
    "max": lambda logits, labels: logits.max(1).values,
    "gather": lambda logits, labels: logits.gather(1, labels[:, None]),
    "index_select": lambda logits, labels: logits.index_select(1, labels[:2]),
}


@pytest.mark.parametrize("pick", LOOKUPS.values(), ids=LOOKUPS)
def test_the_derivative_of_a_lookup_takes_no_more_than_in_a_plain_step(pick, stand_in):
    head, x, labels = nn.Linear(4, 4000), torch.randn(256, 4), torch.randint(4000, (256,))

    def step(x):
        head.zero_grad()
        pick(head(x), labels).sum().backward()

    step(x)
    with stand_in.limited_to(peak_of(lambda: step(x)) / 0.8):
        assert ew.find_nonfinite(step, x).ok


def test_a_rule_keeps_the_zeros_that_it_scatters_into():
    class Kept(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            order = torch.arange(3, device=grad.device)
            zeros = torch.zeros_like(grad)
            return zeros.scatter(0, order, grad) + zeros

    assert ew.check_grad(Kept.apply, torch.randn(3, requires_grad=True)).ok


def test_watch_saves_a_large_buffer_on_the_host(stand_in):
    model, cache = nn.Linear(4, 4), torch.zeros(2**20, 4)
    optimizer = torch.optim.SGD(model.parameters())

    @ew.watch
    def step(x):
        cache[0] = x
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    with stand_in.limited_to(torch.cuda.memory_allocated() + cache.nbytes / 4):
        step(torch.ones(4))
        with pytest.raises(ew.NonfiniteError):
            step(torch.full((4,), torch.nan))
    assert cache[0].tolist() == [1] * 4


def test_a_gradient_that_the_caller_holds_keeps_its_identity_and_values(stand_in):
    task = mlp(256, 4)
    loss = loss_function(task)
    loss(task.model, task.batch).backward()
    held, before = [weight.grad for weight in task.model.parameters()], tensors_of(task.model)
    with stand_in.limited_to(2 * torch.cuda.memory_allocated()):
        assert ew.find_nonfinite(lambda x: loss(task.model, x).backward(), task.batch).ok
    assert all(w.grad is old for w, old in zip(task.model.parameters(), held, strict=True))
    assert all(map(torch.equal, before, tensors_of(task.model)))


LATE = {}


def test_a_gradient_that_is_cleared_before_its_weight_is_reached_is_restored(stand_in):
    flat, weight = torch.ones(2**16), torch.zeros(2**16, requires_grad=True)
    weight.grad, LATE["weight"] = flat[:], weight

    def step(flat):
        flat.zero_()
        _reach_the_weight()

    with stand_in.limited_to(torch.cuda.memory_allocated() + 8 * flat.nbytes):
        assert ew.find_nonfinite(step, flat).ok
    assert LATE.pop("weight").grad.min() == 1


def _reach_the_weight():
    LATE["weight"].sum().backward()


def test_donated_jax_arrays_are_restored_from_the_host(stand_in):
    step = jax.jit(lambda state: jax.tree.map(jnp.log, state), donate_argnums=0)
    state = {"free": jnp.full(2**20, -1.0, "float32"), "count": jnp.asarray(2.0)}
    state["placed"] = jax.device_put(jnp.ones(2**20, "bfloat16"), jax.devices()[0])

    def described():
        return {name: (x.aval, x.committed, x.sum().item()) for name, x in state.items()}

    def in_use():
        return jax.devices()[0].memory_stats()["bytes_in_use"]

    def measured(state):
        seen.put(in_use())
        return step(state)

    before, at_start, seen = described(), in_use(), queue.SimpleQueue()
    with stand_in.limited_to(at_start + torch.cuda.memory_allocated() + 2**17):
        assert ew.find_nonfinite(measured, state).origin.op == "log"
    assert seen.get() < at_start + 2**10
    assert described() == before


def _step(task):
    step = training_step(task)
    step(task.batch)
    return step


CHECKS = {
    "check_grad": lambda task, step: ew.check_grad(
        loss_function(task, torch.bfloat16), task.model, task.batch, raise_exception=False
    ),
    "find_precision_loss": lambda task, step: ew.find_precision_loss(step, task.batch),
    "find_divergence": lambda task, step: ew.find_divergence(step, step, task.batch),
}
TASKS = {
    "weights": lambda: mlp(256, 4),
    "activations": lambda: mlp(16, 12000),
    "attention": attention,
}
CASES = {f"{a}-{b}": (CHECKS[a], TASKS[b]) for a in CHECKS for b in TASKS} | {
    "search-weights": (CHECKS["find_precision_loss"], lambda: mlp(256, 4, 1e5)),
    "search-activations": (CHECKS["find_precision_loss"], lambda: mlp(16, 12000, 1e5)),
    "second order": (
        lambda task, _: ew.check_grad(loss_function(task), task.model, task.batch, order=2),
        TASKS["activations"],
    ),
}


@pytest.mark.parametrize(("check", "build"), CASES.values(), ids=CASES)
def test_an_estimate_is_not_below_what_the_check_takes_nor_far_above(check, build, stand_in):
    task = build()
    step = _step(task)
    before = peak_of(lambda: None)
    used = peak_of(lambda: check(task, step)) - before
    with stand_in.limited_to(before + 0.99 * used), pytest.raises(MemoryError) as caught:
        check(task, step)
    estimate = re.search(
        r"needs up to ([\d.]+) MiB on the device.*Check a smaller part", str(caught.value)
    )
    assert float(estimate[1]) * 2**20 < 4 * used


@pytest.mark.parametrize(
    "check",
    [ew.check_grad, ew.find_precision_loss, lambda fn, x: ew.find_divergence(fn, fn, x)],
    ids=["check_grad", "find_precision_loss", "find_divergence"],
)
def test_the_activations_of_a_jax_call_count(check, stand_in):
    def pairwise(x):
        return jnp.tanh(jnp.sin(x[:, None] * x) @ jnp.cos(x[:, None] + x)).sum()

    x = jnp.linspace(0, 1, 1024)
    # Each of its matrices takes 4 MiB, and its input and result next to nothing.
    in_use = jax.devices()[0].memory_stats()["bytes_in_use"] + torch.cuda.memory_allocated()
    with stand_in.limited_to(in_use + 2**24), pytest.raises(MemoryError, match="on the device"):
        check(pairwise, x)


def test_running_out_of_memory_is_not_taken_for_the_edge_of_the_domain(stand_in):
    def greedy_when_moved(x):
        return x.sin() + (0 if x[0] == 1 else torch.zeros(2**24)[0])

    capacity = torch.cuda.memory_allocated() + 2**25
    with stand_in.limited_to(capacity), pytest.raises(torch.OutOfMemoryError):
        ew.check_grad(greedy_when_moved, torch.ones(3, requires_grad=True))
