"""Debug prints and callbacks in JAX code, which change what XLA fuses and rewrites."""

import itertools
import queue
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from edgewise import find_perturbation
from edgewise._checks.perturbation.in_jax import variants
from edgewise._core import progress
from tests.cases.casebook import marked_lines
from tests.checks.perturbation.answers import X, blamed


def ratio(x, squared, watch=lambda norm: jax.debug.print("{}", norm)):  # <- here
    norm = jnp.sqrt(squared)
    watch(norm)
    return x / norm


def in_a_rule(x, squared):
    rule = jax.custom_vjp(lambda x: x)

    def backward(x, grad):
        jax.debug.print("{}", grad)
        return (grad * ratio(x, squared),)

    rule.defvjp(lambda x: (x, x), backward)
    return jax.grad(lambda x: rule(x).sum())(x)


WRAPPERS = {
    "jitted": jax.jit(ratio, donate_argnums=0),
    "nested jit": lambda x, s: -jax.jit(jax.jit(ratio))(x, s),
    "scan": lambda x, s: jax.lax.map(lambda row: ratio(*row), (x.reshape(4, 64), s.reshape(4, 64))),
    "while": lambda x, s: jax.lax.while_loop(
        lambda c: c[0] < 1, lambda c: (c[0] + 1, ratio(x, c[1])), (0, s)
    ),
    "cond": lambda x, s: jax.lax.cond(x[0] > 0, ratio, jnp.add, x, s),
    "checkpoint": jax.checkpoint(ratio),
    "gradient": lambda x, s: jax.grad(lambda w: (ratio(x, s) * w).sum())(x),
    "backward rule": in_a_rule,
    "a step that logs": lambda x, s: np.asarray(jax.jit(ratio)(x, s)).tolist(),
    "an eager loop": lambda x, s: np.asarray(
        jax.lax.map(lambda row: ratio(*row), (x[None], s[None]))
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_print_is_found_inside(name, capfd):
    x = jnp.asarray(X)
    report = find_perturbation(WRAPPERS[name], x, x * x)
    assert (report.changed, blamed(report)) == (True, marked_lines(ratio)), str(report)
    assert report.cause == "algebraic rewrite"
    assert "callback" not in report.silent_code.partition("ENTRY")[2]
    assert (capfd.readouterr().out, x.is_deleted()) == ("", False)


def test_callbacks_and_breakpoints_count_and_do_not_run(capfd):
    # A diagnostic would restore a list, which would then be empty even if the callback ran.
    seen = queue.SimpleQueue()
    for watch in (
        lambda norm: jax.debug.callback(lambda norm: seen.put(norm), norm),
        lambda norm: jax.debug.breakpoint(num_frames=1),
        lambda norm: jax.debug.print("{}", norm, ordered=True),
    ):
        assert find_perturbation(ratio, X, X * X, watch, framework="jax").changed
    jax.effects_barrier()
    assert (seen.empty(), capfd.readouterr().out) == (True, "")


def test_a_breakpoint_with_a_token():
    def fn(x, squared):
        return x / jax.debug.breakpoint(token=jnp.sqrt(squared), num_frames=1)  # <- here

    assert blamed(find_perturbation(fn, jnp.asarray(X), X * X)) == marked_lines(fn)


def test_one_among_dozens_with_linear_work_and_progress(monkeypatch, capsys):
    harmless = "".join(f"    jax.debug.print('{{}}', x[{i}])\n" for i in range(24))
    names = {"jax": jax, "ratio": ratio}
    exec(f"def fn(x, squared):\n{harmless}    return ratio(x, squared)", names)
    compilations, compile_ = [], variants._Variants._executable
    monkeypatch.setattr(
        variants._Variants, "_executable", lambda *a: compilations.append(1) or compile_(*a)
    )
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.delenv("EDGEWISE_PROGRESS")
    report = find_perturbation(names["fn"], jnp.asarray(X), X * X)
    assert (len(report.statements), blamed(report)) == (25, marked_lines(ratio))
    assert 0 < len(compilations) <= 25 + 17
    assert "statement 25 of 25" in capsys.readouterr().err


def test_statements_that_matter_only_together():
    op_by_op = X / jnp.sqrt(X * X)

    def fn(x, squared):
        def is_exact(x, squared, watch):
            return (ratio(x, squared, watch) == op_by_op).all()

        jax.debug.print("{}", x)
        one = is_exact(x, squared, lambda norm: jax.debug.print("{}", norm))  # <- here
        other = is_exact(2 * x, 4 * squared, lambda norm: jax.debug.print("{}", norm))  # <- here
        return one & other

    assert blamed(find_perturbation(fn, jnp.asarray(X), X * X)) == marked_lines(fn)


def test_a_cause_that_no_experiment_shows_is_unknown(monkeypatch):
    monkeypatch.setattr(variants, "_OPTIMIZATIONS", {"x": {"xla_disable_hlo_passes": "none"}})
    assert find_perturbation(ratio, jnp.asarray(X), X * X).cause == "unknown"


def test_no_statement_says_so_and_still_compares_with_eager():
    report = find_perturbation(ratio, jnp.asarray(X), X * X, lambda norm: None)
    assert (report.changed, report.ok, report.cause, report.statements) == (False, True, None, ())
    assert "no debug statement" in str(report)
    assert report.eager_to_silent[0].count > 0
    assert report.far_from_eager == ()


def test_the_same_call_gives_the_same_report():
    first, second = (find_perturbation(ratio, jnp.asarray(X), X * X) for _ in range(2))
    assert (first, first.eager_to_printing) == (second, ())
    assert "lambda norm" in first._repr_html_()


@pytest.mark.parametrize("when", ["running", "tracing"])
def test_a_function_that_varies_is_not_blamed_on_its_print(when):
    counter = itertools.count(1)

    def fn(x):
        if when == "tracing":
            return ratio(x, x * x) * next(counter)
        return ratio(x, x * x) * jax.pure_callback(lambda: np.float32(next(counter)), X[0])

    report = find_perturbation(fn, jnp.asarray(X))
    assert (report.changed, report.ok, report.culprits, report.cause) == (None, False, (), None)
    assert "differs from run to run" in " ".join(str(report).split())


def test_a_function_with_nothing_to_compare_is_refused():
    with pytest.raises(TypeError, match="at least one array"):
        find_perturbation(lambda x: None, jnp.ones(2))


def test_a_timer_that_the_step_stores_is_left_out_with_a_note():
    timers = {}

    def step(x):
        timers["last"] = time.perf_counter()
        return float(jax.jit(jnp.sum)(x))

    report = find_perturbation(step, jnp.ones(3))
    assert report.ok, str(report)
    assert "timers['last']" in report.notes[0]
