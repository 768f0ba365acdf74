"""What cannot be run or compared in float64 is listed as unchecked, and hides no other bug."""

import itertools
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.extend.core import Primitive

from edgewise import find_precision_loss
from tests.cases.casebook import marked_lines
from tests.checks.precision.answers import SMALL, gain
from tests.core.diagnostics import assert_ok, lines_of


def assert_unchecked(report, words):
    assert (report.ok, report.culprits) == (False, ()), str(report)
    assert any(words in str(item) for item in report.unchecked), str(report)


def test_a_kernel_with_no_float64_is_unchecked(fw):
    assert_unchecked(
        find_precision_loss(fw.in_numpy(np.sin, "float32"), fw.constant(SMALL)), "float64"
    )


def test_a_custom_op_is_unchecked():
    @torch.library.custom_op("edgewise_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    assert_unchecked(find_precision_loss(doubled, torch.ones(2)), "doubled")


def test_a_bug_beside_a_kernel_is_found_all_the_same():
    def both(x):
        return gain(jnp, x) * jax.pure_callback(np.cos, x, x)

    report = find_precision_loss(both, jnp.asarray(SMALL))
    assert (lines_of(*report.culprits), len(report.unchecked)) == (marked_lines(gain), 1)


def test_runs_that_differ_are_unchecked_and_no_line_is_blamed():
    scales = itertools.count(1)
    report = find_precision_loss(lambda x: x.exp() * next(scales), torch.ones(2))
    assert_unchecked(report, "differs from run to run")


def test_a_timer_is_left_out():
    log = types.SimpleNamespace(seconds=0.0)
    ticks = itertools.count()

    def timed(x):
        log.seconds = time.perf_counter() % 1 + next(ticks)
        return x.exp()

    report = find_precision_loss(timed, torch.ones(2))
    assert_ok(report)
    assert "timer" in str(report)


def test_a_loss_that_only_compiled_code_has_is_unchecked():
    def rounds_to_bfloat16(graph, _):
        return lambda *args: [x.bfloat16().float() for x in graph(*args)]

    compiled = torch.compile(lambda x: x.exp(), backend=rounds_to_bfloat16)
    assert_unchecked(find_precision_loss(compiled, torch.randn(8)), "compiled code")


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: None, "nor changes any numbers"),
        (lambda x: (-x).sqrt(), "find_nonfinite"),
        (lambda x: x.exp().log() - x, "zero in float64"),
        (lambda x: (y for y in x), "does not hold its values"),
    ],
)
def test_what_cannot_be_compared_is_unchecked(fn, words):
    assert_unchecked(find_precision_loss(fn, torch.linspace(0.1, 0.9, 9)), words)


def test_a_step_that_the_scaler_skips_is_unchecked():
    weight = torch.ones(2, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler(weight.device.type)

    def step(x):
        scaler.scale((weight.half() * x).float().sum()).backward()
        scaler.step(optimizer)

    assert_unchecked(find_precision_loss(step, torch.ones(2).half()), "GradScaler")


def test_an_exception_of_fn_comes_through_and_one_in_float64_alone_does_not():
    def testing(x):
        if (x + 1e-9).sum().item() != 2:
            raise KeyError("not two")
        return x + 1

    assert_unchecked(find_precision_loss(testing, torch.ones(2)), "KeyError")
    with pytest.raises(KeyError, match="not two"):
        find_precision_loss(testing, torch.ones(3))


def test_no_error_is_stated_for_what_numpy_computed():
    x = torch.tensor([1e-6, 3e-6])
    for finish in (torch.as_tensor, np.asarray):
        report = find_precision_loss(lambda x, f=finish: f(np.exp(x.cpu().numpy()) - 1), x)
        assert (report.ok, np.isnan(report.error)) == (False, True), str(report)


def test_an_array_that_is_only_handed_to_numpy_is_ok(fw):
    def exported(x):
        return np.asarray(jnp.sin(x)) if fw.xp is jnp else x.sin().cpu().numpy()

    assert_ok(find_precision_loss(exported, fw.constant([0.3, 0.7])))


def test_lines_beside_a_primitive_with_its_dtype_on_record_are_searched():
    def run(x, *, dtype_name):
        assert x.dtype.name == dtype_name
        return 2 * x

    doubled = Primitive("doubled")
    doubled.def_impl(run)

    def growth(x):
        return jnp.exp(doubled.bind(x, dtype_name=x.dtype.name)) - 1  # <- here

    report = find_precision_loss(growth, jnp.array([1e-6, 3e-6]))
    assert lines_of(*report.culprits) == marked_lines(growth), str(report)
    assert "doubled" in report.unchecked[0].what
