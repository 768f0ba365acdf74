"""Times find_nonfinite and find_promotions beside plain runs and the frameworks' own switches."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import torch

import edgewise as ew
from tests.benchmarks import memory, models
from tests.benchmarks.nan_peers import report_of
from tests.benchmarks.timing import medians, verdict


def torch_step(offset):
    """An AdamW step. With an offset of zero, a root at zero spoils every gradient."""
    model, loss = models.torch_transformer()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(model, optimizer, offset):
        optimizer.zero_grad()
        value = loss(model)
        (value + (0 * value + offset).sqrt()).backward()
        optimizer.step()
        return value.detach()

    step(model, optimizer, 1.0)
    args = model, optimizer, offset
    return step, args, lambda: step(model, optimizer, 1.0), None


def jax_step(offset):
    parameters, loss = models.jax_transformer()
    optimizer = optax.adamw(1e-3)

    def total(parameters, offset):
        value = loss(parameters)
        return value + jnp.sqrt(0 * value + offset)

    @jax.jit
    def step(parameters, state, offset):
        value, gradients = jax.value_and_grad(total)(parameters, offset)
        updates, state = optimizer.update(gradients, state, parameters)
        return value, optax.apply_updates(parameters, updates), state

    args = parameters, optimizer.init(parameters), offset

    def plain():
        return jax.block_until_ready(step(*args))

    return step, args, plain, jax.disable_jit()(plain)


STEPS = {"PyTorch": torch_step, "JAX": jax_step}
SWITCHES = {"PyTorch": torch.autograd.detect_anomaly, "JAX": partial(jax.debug_nans, True)}


def row(framework, task, own, base_name, base, limit=None):
    times = f"{1000 * own:,.0f} ms", f"{base_name}, {1000 * base:,.0f} ms", f"{own / base:.2f}"
    return [framework, task, *times, f"{limit}: {verdict(own / base <= limit)}" if limit else ""]


def time_rows(framework):
    step, args, plain, _ = STEPS[framework](1.0)
    clean = medians(
        15,
        plain=plain,
        own=lambda: ew.find_nonfinite(step, *args),
        peer=lambda: report_of(SWITCHES[framework], plain),
    )
    unjitted = getattr(step, "__wrapped__", None)

    def trace():
        # A new function each time, or JAX would answer from its cache.
        return jax.make_jaxpr(lambda *args: unjitted(*args))(*args)

    promotions = medians(
        5,
        base=trace if unjitted else plain,
        own=lambda: ew.find_promotions(lambda *args: (unjitted or step)(*args), *args),
    )
    step, args, plain, eager = STEPS[framework](0.0)
    assert ew.find_nonfinite(step, *args).origin.phase == "backward"
    located = medians(5, eager=eager or plain, own=lambda: ew.find_nonfinite(step, *args))
    stopped = medians(3, peer=lambda: report_of(SWITCHES[framework], lambda: step(*args)))
    peer = "`detect_anomaly`" if framework == "PyTorch" else "`jax_debug_nans`"
    base = "a trace" if unjitted else "a plain run"
    return [
        row(framework, "`find_nonfinite`, clean", clean["own"], "a plain run", clean["plain"], 1.5),
        row(framework, f"{peer}, clean", clean["peer"], "a plain run", clean["plain"]),
        row(framework, "`find_nonfinite`, a NaN", located["own"], "eager", located["eager"], 10),
        row(framework, f"{peer}, a NaN", stopped["peer"], "eager", located["eager"]),
        row(framework, "`find_promotions`", promotions["own"], base, promotions["base"], 3),
    ]


def print_memory(framework, locates):
    step, args, plain, eager = STEPS[framework](0.0)
    memory.print_growth(partial(ew.find_nonfinite, step, *args) if locates else eager or plain)


def memory_row(framework):
    calls = [f"print_memory({framework!r}, {locates})" for locates in (True, False)]
    own, eager = (memory.peak_growth(__name__, call) / 2**20 for call in calls)
    ratio = own / eager
    return [framework, f"{own:.0f} MiB", f"{eager:.0f} MiB", f"{ratio:.2f}", verdict(ratio <= 3)]


def scan_rows():
    @jax.jit
    def decay(xs):
        return jax.lax.scan(lambda h, x: (0.9 * h + jnp.sqrt(x), h), jnp.ones(8), xs)

    inputs = {str(n): jnp.ones((n, 8)).at[-1].set(-1) for n in (1000, 10_000)}
    times = medians(3, **{n: partial(ew.find_nonfinite, decay, xs) for n, xs in inputs.items()})
    return [[f"{int(n):,}", f"{t:.2f} s", f"{1e6 * t / int(n):.0f} µs"] for n, t in times.items()]


def run():
    return [
        (
            ["Framework", "Task", "Time", "Against", "Ratio", "Target"],
            [row for framework in STEPS for row in time_rows(framework)],
        ),
        (
            ["Framework", "Memory to locate a NaN", "Of an eager run", "Ratio", "Target of 3"],
            [memory_row(framework) for framework in STEPS],
        ),
        (["Steps of a `scan`", "Time to locate a NaN", "For each step"], scan_rows()),
    ]
