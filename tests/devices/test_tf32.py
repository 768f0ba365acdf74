"""TF32 is ordinary rounding for the operations that use it, and is named where it matters."""

import itertools

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

import edgewise as ew
from tests.frameworks import normal


@pytest.fixture(autouse=True)
def tf32_products(needs_a_gpu):
    """As JAX has them by default."""
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def matrices(fw):
    return fw.array(normal(64, 64)), fw.array(normal(64, 64, seed=1))


def by_sums(a, b):
    return (a[:, :, None] * b).sum(1)


def test_a_product_is_no_culprit_and_tf32_is_named(matrices):
    report = ew.find_precision_loss(lambda a, b: a @ b, *matrices)
    assert (report.ok, report.results[0].dtype) == (True, "TF32")
    assert "comes from TF32" in report.notes[0]


def test_with_tf32_off_it_is_not_named(matrices):
    torch.set_float32_matmul_precision("highest")
    with jax.default_matmul_precision("highest"):
        report = ew.find_precision_loss(lambda a, b: a @ b, *matrices)
    assert (report.ok, report.error < 1e-6, "TF32" in str(report)) == (True, True, False)


def test_a_float32_line_after_a_product_is_still_held_to_float32(matrices):
    def loses_a_little(a, b):
        product = a @ b
        return (product + 2e5) - 2e5

    report = ew.find_precision_loss(loses_a_little, *matrices)
    assert report.error < report.results[0].limit
    assert [(c.dtype, "2e5" in c.source) for c in report.culprits] == [("float32", True)]


def test_tf32_is_the_culprit_where_its_rounding_is_magnified(fw):
    def rotate(positions, frequencies):
        angles = positions @ frequencies
        return fw.xp.cos(angles)

    positions, frequencies = fw.array(100 * abs(normal(64, 64))), fw.array(abs(normal(64, 64)) / 32)
    (culprit,) = ew.find_precision_loss(rotate, positions, frequencies).culprits
    assert (culprit.dtype, "@" in culprit.source) == ("TF32", True)
    assert '"highest"' in culprit.advice
    torch.set_float32_matmul_precision("highest")
    with jax.default_matmul_precision("highest"):
        assert ew.find_precision_loss(rotate, positions, frequencies).ok


def test_a_product_is_the_same_as_its_sums_and_tf32_is_named(matrices):
    report = ew.find_divergence(by_sums, lambda a, b: a @ b, *matrices)
    assert report.ok, str(report)
    assert "TF32 can explain this difference" in str(report)


def test_tf32_hides_no_difference_that_is_smaller_than_it(matrices):
    report = ew.find_divergence(by_sums, lambda a, b: a @ b * 1.00005, *matrices)
    assert report.verdict == "different"


def test_a_convolution_uses_it_by_default_and_the_advice_turns_it_off():
    torch.set_float32_matmul_precision("highest")
    x, weight = torch.randn(4, 64, 8, 8), torch.randn(64, 64, 3, 3)
    report = ew.find_precision_loss(F.conv2d, x, weight)
    assert (report.ok, "cudnn.allow_tf32 = False" in " ".join(report.notes)) == (True, True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert "TF32" not in str(ew.find_precision_loss(F.conv2d, x, weight))


def test_check_grad_allows_for_tf32_that_only_the_backward_pass_uses(fw, matrices):
    product = fw.with_backward(by_sums, lambda grad, a, b: (grad @ b.T, a.T @ grad))
    assert ew.check_grad(product, *matrices).ok


def test_check_grad_finds_a_float32_bug_beside_a_product(fw, matrices):
    square = fw.with_backward(lambda x: x * x, lambda grad, x: grad * 2 * ((x + 3e5) - 3e5))
    a, b = matrices
    report = ew.check_grad(lambda a: square(a) @ b, a, argnums=0, raise_exception=False)
    assert (report.verdict, "TF32" in str(report)) == ("wrong", False), str(report)


def test_compiled_code_in_float64_gets_no_allowance():
    calls = itertools.count()
    sine = torch.compile(torch.sin, backend="eager")
    x = torch.ones(3, dtype=torch.float64, requires_grad=True)
    report = ew.check_grad(lambda x: sine(x) * (1 + next(calls) / 1000), x, raise_exception=False)
    assert "two calls gave different results" in str(report)


def test_check_grad_makes_no_allowance_where_nothing_uses_tf32(fw):
    def derivative(x):
        return fw.xp.cos(x) * (1.0008 if "float32" in str(x.dtype) else 1)

    sine = fw.with_backward(fw.xp.sin, lambda grad, x: grad * derivative(x))
    assert ew.check_grad(sine, fw.array(normal(20)), raise_exception=False).verdict == "wrong"


@pytest.mark.parametrize(
    ("precision", "is_named"),
    [(None, True), ("high", True), ("highest", False), ("F32_F32_F32", False)],
)
def test_the_precision_of_one_jax_product_decides(precision, is_named):
    a = jnp.asarray(normal(64, 64), "float32")
    report = ew.find_precision_loss(lambda a: jnp.matmul(a, a, precision=precision), a)
    assert (report.ok, report.results[0].dtype == "TF32") == (True, is_named)
