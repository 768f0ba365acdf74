"""Times find_nonfinite and find_promotions beside plain runs and the frameworks' own switches."""

import contextlib
import re
import traceback
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import optax
import torch

import edgewise as ew
from tests.benchmarks import memory, models
from tests.benchmarks.timing import medians, verdict
from tests.cases.casebook import cases_about, marked_lines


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


def switch(framework):
    return torch.autograd.detect_anomaly() if framework == "PyTorch" else jax.debug_nans(True)


def with_switch(framework, function):
    """The text of what the framework's own switch reports, or nothing."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with switch(framework):
                function()
        except (RuntimeError, FloatingPointError) as error:
            return "".join([*traceback.format_exception(error), *(str(w.message) for w in caught)])
    return ""


def row(framework, task, own, base_name, base, limit=None):
    times = f"{1000 * own:,.0f} ms", f"{base_name}, {1000 * base:,.0f} ms", f"{own / base:.2f}"
    return [framework, task, *times, f"{limit}: {verdict(own / base <= limit)}" if limit else ""]


def time_rows(framework):
    step, args, plain, _ = STEPS[framework](1.0)
    clean = medians(
        15,
        plain=plain,
        own=lambda: ew.find_nonfinite(step, *args),
        peer=lambda: with_switch(framework, plain),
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
    stopped = medians(3, peer=lambda: with_switch(framework, lambda: step(*args)))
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


def switch_is_right(case):
    """Silent on a clean program, or with the right line anywhere in what it reports."""
    fn, args = case.build()

    def run():
        if case.framework == "torch":
            result = fn(*args)
            return result.sum().backward() if case.grad else None
        jax.block_until_ready(fn(*args))
        with contextlib.suppress(ValueError):  # a while loop has no gradient
            return case.grad and jax.block_until_ready(
                jax.grad(lambda x: fn(x, *args[1:]).sum())(args[0])
            )

    text = with_switch("PyTorch" if case.framework == "torch" else "JAX", run)
    if case.truth == "clean":
        return not text
    ((name, line),) = marked_lines(case.build)
    return re.search(rf'{re.escape(name)}(", line |:){line}\b', text) is not None


def own_is_right(case):
    fn, args = case.build()
    origin = ew.find_nonfinite(fn, *args, grad=case.grad).origin
    return ([(origin.filename, origin.lineno)] if origin else []) == marked_lines(case.build)


def answer_row(framework, peer):
    cases = [c for c in cases_about("nan") if c.framework == framework and c.truth != "input"]
    scores = [
        f"{sum(map(judge, cases))} of {len(cases)}" for judge in (own_is_right, switch_is_right)
    ]
    return [peer, scores[1], scores[0]]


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
        (
            ["Switch", "Its right answers", "Those of `find_nonfinite`"],
            [answer_row("torch", "`detect_anomaly`"), answer_row("jax", "`jax_debug_nans`")],
        ),
    ]
