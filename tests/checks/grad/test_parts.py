"""Large arrays on the host are processed in chunks, which must change no result."""

import tracemalloc

import jax
import numpy as np
import pytest

from edgewise._checks.grad import probes, vectors
from edgewise._checks.grad.distances import Exact
from edgewise._checks.grad.in_jax.vectors import ArraySpace
from edgewise._checks.grad.point import Autodiff, Point, Weights
from edgewise._checks.grad.probes import Inputs
from edgewise._checks.grad.vectors import lay_out
from edgewise._limits import devices_of
from tests.frameworks import check, normal

LARGE = 2**20


@pytest.fixture
def uncached(monkeypatch):
    """Directions are made as for a large model."""
    monkeypatch.setattr(probes, "_CACHED", 0)


def inputs_of(values):
    array = jax.device_put(values.astype(np.float32), jax.devices("cpu")[0])
    if devices_of(array) != {"cpu"}:
        pytest.skip("only arrays on the host are split")
    leaves = lay_out([(0, "", array.shape, "float32")])
    space = ArraySpace(leaves, [array])
    return Inputs(leaves, space, space.read, False, bool), leaves[0]


def most_bytes_in(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["broad", "relative"])
def test_a_step_in_chunks_is_the_step_of_the_whole_and_makes_no_copy(uncached, name):
    values = normal(LARGE + 5)
    values[[3, -2]] = 0, np.inf
    inputs, leaf = inputs_of(values)
    direction, x = getattr(inputs, name), inputs.x(leaf)
    expected = x + 0.25 * direction.unscaled(leaf)
    assert most_bytes_in(lambda: direction.move(x, leaf, 0.25, inputs.space)) < x.nbytes / 2
    np.testing.assert_array_equal(x, expected)


def test_a_derivative_in_chunks_is_that_of_the_whole_and_makes_no_copy(uncached):
    inputs, leaf = inputs_of(normal(LARGE + 5))
    gradient, direction = normal(leaf.size, seed=1), inputs.broad

    class Program:
        def vjp(self, *_):
            return [gradient]

    point = Point(Program(), "reverse", inputs.space, [leaf], inputs.x, np.array([], int))
    rule, terms = Autodiff(point, Weights(np.ones(1))), gradient * direction.unscaled(leaf)
    assert most_bytes_in(lambda: rule.sum_and_norm(direction)) < gradient.nbytes / 2
    assert rule.sum_and_norm(direction) == pytest.approx((terms.sum(), np.linalg.norm(terms)))


@pytest.mark.parametrize("width", [1, 300, 70_000])
@pytest.mark.parametrize("where", [np.s_[-1, :], np.s_[:, -1], np.s_[-1, -1]])
def test_a_distance_in_chunks_is_that_of_the_whole(monkeypatch, width, where):
    values = normal(630_000)
    error = 1e-6 * normal(630_000, seed=1)
    error.reshape(-1, width)[where] += 0.1
    exact = Exact(values, width, np)
    in_parts = exact.distance(error)
    assert most_bytes_in(lambda: exact.distance(error)) < values.nbytes
    monkeypatch.setattr(vectors, "_PART", len(values))
    assert in_parts == pytest.approx(exact.distance(error))


def test_jax_takes_a_float64_input_without_another_copy():
    inputs, leaf = inputs_of(normal(LARGE))
    values = inputs.x(leaf)
    with jax.enable_x64(True):
        on_host = jax.device_put(values, jax.devices("cpu")[0])
        assert on_host.unsafe_buffer_pointer() == values.ctypes.data


@pytest.mark.parametrize("bug", [0.0, 0.5])
def test_a_bug_in_the_last_chunk_is_found(uncached, monkeypatch, bug):
    monkeypatch.setattr(vectors, "_PART", 64)
    x = jax.numpy.asarray(normal(1000), np.float32)

    def fn(x):
        return (x.at[-1].add(bug * (x - jax.lax.stop_gradient(x))[-1]) ** 2).sum()

    assert [m.index for m in check(fn, x).mismatches] == ([(999,)] if bug else [])
