"""How many kernels the first call of a diagnostic compiles in JAX, and on which thread."""

import threading
from collections import Counter
from contextlib import contextmanager
from itertools import count
from queue import SimpleQueue

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import edgewise as ew
from edgewise._backends.jax import ahead

SHAPES = 20
# No other test may have compiled an op for these lengths.
_LENGTHS = count(1301)


def arrays_of_new_shapes():
    return [jax.device_put(np.full(next(_LENGTHS), 1e-6, "float32")) for _ in range(SHAPES)]


@contextmanager
def compilations():
    """Gives a counter that has, after the block, the name of each program that was compiled."""
    # A diagnostic would undo what is added to a list.
    seen, names = SimpleQueue(), Counter()

    def listen(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            seen.put(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    names.update(seen.get() for _ in range(seen.qsize()))


@pytest.fixture
def waits_for_its_threads(monkeypatch):
    """Keeps the run from reaching a kernel first. Gives a reader of what was precompiled."""
    submit, compiled = ahead._submit, SimpleQueue()

    def submit_and_wait(pool, *args):
        with compilations() as names:
            submit(pool, *args)
            pool.shutdown()
        compiled.put(names)

    monkeypatch.setattr(ahead, "_submit", submit_and_wait)
    monkeypatch.setattr(ahead, "_cores", lambda: 2)
    return lambda: sum((compiled.get() for _ in range(compiled.qsize())), Counter())


def test_arithmetic_on_a_cpu_is_not_compiled():
    if jax.default_backend() != "cpu":
        pytest.skip("an accelerator runs every op itself")
    step = jax.jit(lambda arrays: [jnp.sqrt(0.5 * x - 1) / 3 for x in arrays])
    with compilations() as names:
        assert ew.find_nonfinite(step, arrays_of_new_shapes()).origin.op == "sqrt"
    assert names.total() < SHAPES


def test_the_search_for_a_nan_finds_its_kernels_compiled(waits_for_its_threads):
    step = jax.jit(lambda arrays: [jnp.log(jnp.sin(x) - 1) for x in arrays])
    with compilations() as names:
        assert ew.find_nonfinite(step, arrays_of_new_shapes()).origin.op == "log"
    assert waits_for_its_threads()["jit(sin)"] == names["jit(sin)"] == SHAPES


def test_the_search_for_precision_loss_finds_both_dtypes_compiled(waits_for_its_threads):
    step = jax.jit(lambda arrays: [jnp.exp(x) - 1 for x in arrays])
    with compilations() as names:
        assert ew.find_precision_loss(step, arrays_of_new_shapes()).culprits[0].op == "exp"
    # On an accelerator, one more run measures the memory.
    assert waits_for_its_threads()["jit(exp)"] == names["jit(exp)"] >= 2 * SHAPES


def test_a_clean_call_compiles_its_ops_only_in_float64(waits_for_its_threads):
    if jax.default_backend() != "cpu":
        pytest.skip("on an accelerator, one more run measures the memory")
    step = jax.jit(lambda arrays: [jnp.exp(x) + 1 for x in arrays])
    with compilations() as names:
        assert ew.find_precision_loss(step, arrays_of_new_shapes()).ok
    assert waits_for_its_threads()["jit(exp)"] == names["jit(exp)"] == SHAPES


def test_a_branch_that_is_not_taken_is_not_compiled(waits_for_its_threads):
    @jax.jit
    def step(arrays):
        logarithms = [jnp.log(x - 1) for x in arrays]
        return [jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, x) for x in logarithms]

    with compilations() as names:
        assert not ew.find_nonfinite(step, arrays_of_new_shapes()).ok
    assert waits_for_its_threads()["jit(log)"] == SHAPES
    assert not names["jit(sin)"]


def test_no_thread_is_left_after_an_error(monkeypatch):
    monkeypatch.setattr(ahead, "_cores", lambda: 2)
    arrays = arrays_of_new_shapes()
    jaxpr = jax.make_jaxpr(lambda arrays: [jnp.sin(jnp.cos(x)) for x in arrays])(arrays)
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), ahead.compiling(jaxpr, arrays, [ahead.as_written]):
        raise KeyboardInterrupt
    assert set(threading.enumerate()) <= before
