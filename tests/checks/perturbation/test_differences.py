"""How a difference is measured, and when a compiled result counts as far from the eager one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from edgewise import find_perturbation
from edgewise._checks.perturbation.differences import differences
from edgewise._core.outputs import Output, Outputs
from tests.checks.perturbation.answers import X, on_gpu


@pytest.mark.parametrize(
    ("dtype", "eps"),
    [("bfloat16", 2**-7), ("float16", 2**-10), ("float32", 2**-23), ("float64", 2**-52)],
)
def test_how_a_difference_is_measured(dtype, eps):
    def run(*values):
        array = np.array(values, dtype if dtype == "float64" else "float32")
        return Outputs({"y": Output(array, "result", dtype)})

    (found,) = differences(run(-1, 4, np.nan, 2, 0), run(-1 - 3 * eps, 4, 1, np.inf, -0.0))
    assert (found.count, found.size, found.ulps, found.appeared, found.vanished) == (4, 5, 3, 1, 1)
    assert found.scaled_error == 3 * eps / 4


MAGNIFIERS = {
    "a rounding to an integer": jnp.floor,
    "a difference of near equals": lambda y: y - 1,
    "the edge of a domain": lambda y: jnp.sqrt(y - 1),
    "a tie": lambda y: (y >= 1).sum(),
}


@pytest.mark.parametrize("name", MAGNIFIERS)
@pytest.mark.parametrize("prints", [False, True])
def test_a_result_that_is_far_from_the_eager_one_is_the_headline(name, prints):
    def fn(x, squared):
        if prints:
            jax.debug.print("{}", x)
        return MAGNIFIERS[name](x / jnp.sqrt(squared)), x / jnp.sqrt(squared)

    args = jnp.asarray(X), jnp.asarray(X * X)
    report = find_perturbation(fn, *args)
    assert (report.changed, report.ok, len(report.eager_to_silent)) == (False, True, 2)
    assert str(report).startswith("The compiled result is far from the eager one")
    (far,) = report.far_from_eager
    eager, compiled = (np.asarray(f(*args)[0])[far.index] for f in (fn, jax.jit(fn)))
    np.testing.assert_equal((far.output, far.before, far.after), ("result [0]", eager, compiled))


def off_by(factor):
    """A compiler that gets every result wrong by a factor."""
    return lambda graph, _: lambda *args: [result * factor for result in graph(*args)]


@pytest.mark.parametrize(
    ("inside", "error", "is_far"),
    [
        (torch.float32, 2e-4, False),
        (torch.float32, 5e-4, True),
        (torch.bfloat16, 0.07, False),
        (torch.bfloat16, 0.12, True),
    ],
)
def test_far_is_half_the_digits_of_the_least_precise_dtype_inside(inside, error, is_far):
    fn = torch.compile(lambda x: x.to(inside).sin().float(), backend=off_by(1 + error))
    report = find_perturbation(fn, torch.ones(2))
    assert (len(report.eager_to_silent), len(report.far_from_eager)) == (1, is_far)
    assert ("far from" in str(report), report.notes) == (is_far, ())


def test_an_array_that_is_all_rounding_beside_the_others_is_not_far():
    def fn(x, squared):
        return x, 2 * x, x / jnp.sqrt(squared) - 1

    report = find_perturbation(fn, jnp.asarray(X), X * X)
    (difference,) = report.eager_to_silent
    # On a CPU the eager result is zero. On a GPU it is rounding error too, of either sign.
    is_all_rounding = difference.scaled_error >= 1 if on_gpu() else difference.scaled_error == 1
    assert (is_all_rounding, report.far_from_eager) == (True, ())


def test_random_numbers_are_named_when_the_result_is_far():
    # The compiler of PyTorch 2.11 ignores the default device here.
    fn = torch.compile(lambda x: x + torch.rand(2, device=x.device), backend=off_by(2))
    assert "random numbers" in find_perturbation(fn, torch.ones(2)).notes[0]
