import itertools
import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import jacfwd, jacrev, jvp, vmap
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from edgewise.recipes.torch import batch_norm, clip, linear
from tests.core.diagnostics import needs_inductor

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def linear_inputs(batch=(2, 3), bias=True, dtype=torch.float64):
    shapes = [(*batch, 4), (5, 4), (5,)][: 2 + bias]
    return tuple(torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes)


def gradients(output, inputs):
    return torch.autograd.grad(output.float().square().sum(), inputs)


@pytest.mark.sweep("batch")
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (2, 1, 3)])
def test_linear_derivatives(batch, bias, dtype):
    inputs = linear_inputs(batch, bias, dtype)
    assert_close(linear(*inputs), functional.linear(*inputs))
    assert gradcheck(
        linear,
        inputs,
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )
    assert gradgradcheck(linear, inputs, check_fwd_over_rev=True)


def test_linear_with_an_empty_batch():
    inputs = linear_inputs((0, 3))
    assert_close(gradients(linear(*inputs), inputs), tuple(map(torch.zeros_like, inputs)))


@pytest.mark.parametrize("needed", list(itertools.product([False, True], repeat=3))[1:])
def test_linear_computes_only_the_gradients_that_are_needed(needed):
    inputs = [t.detach().requires_grad_(n) for t, n in zip(linear_inputs(), needed, strict=True)]
    total = linear(*inputs).sum()
    with FlopCounterMode(display=False) as counter:
        total.backward()
    assert counter.get_total_flops() == sum(needed[:2]) * 2 * 6 * 4 * 5
    assert tuple(t.grad is not None for t in inputs) == needed


@pytest.mark.parametrize(("outer", "inner"), [(jacrev, jacrev), (jacrev, jacfwd), (jacfwd, jacrev)])
def test_linear_second_derivatives(outer, inner):
    w = torch.randn(3, 3, dtype=torch.float64)
    ours, builtin = (
        outer(inner(lambda w, f=f: f(w, w).tanh().sum()))(w) for f in (linear, functional.linear)
    )
    assert_close(ours, builtin)


@pytest.mark.parametrize("in_dims", list(itertools.product([0, None], repeat=3))[:-1])
def test_linear_under_vmap(in_dims):
    inputs = [
        t if dim is None else torch.stack([t, 2 * t])
        for t, dim in zip(linear_inputs(), in_dims, strict=True)
    ]
    ours, builtin = (vmap(f, in_dims)(*inputs) for f in (linear, functional.linear))
    assert_close(ours, builtin)
    assert_close(gradients(ours, inputs), gradients(builtin, inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bias", [False, True])
def test_linear_under_autocast(dtype, bias):
    inputs = linear_inputs(bias=bias, dtype=torch.float32)
    with torch.autocast(inputs[0].device.type, dtype):
        ours, builtin = linear(*inputs), functional.linear(*inputs)
        assert jvp(linear, inputs, inputs)[1].dtype == dtype
    assert_close(ours, builtin)
    assert_close(gradients(ours, inputs), gradients(builtin, inputs), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_inductor)])
def test_linear_under_compile(backend):
    inputs = linear_inputs(dtype=torch.float32)
    ours = torch.compile(lambda *args: linear(*args).tanh(), backend=backend)(*inputs)
    builtin = functional.linear(*inputs).tanh()
    assert_close(ours, builtin)
    assert_close(gradients(ours, inputs), gradients(builtin, inputs))


def test_linear_result_can_be_edited_in_place():
    inputs = linear_inputs()
    ours, builtin = (f(*inputs).relu_() for f in (linear, functional.linear))
    assert_close(gradients(ours, inputs), gradients(builtin, inputs))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [([(2, 4), (4, 5)], r"\(2, 4\) and \(4, 5\)"), ([(2, 4), (5, 4), (2, 5)], "bias must")],
)
def test_linear_names_a_wrong_shape(shapes, message):
    with pytest.raises(ValueError, match=message):
        linear(*map(torch.ones, shapes))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("at_bounds", [0.0, 0.25, 1.0])
@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_clip_derivative(jacobian, at_bounds, dtype):
    # Neither bound is exact in binary, so each must be rounded as x was.
    x = torch.tensor([-1.0, 0.1, 0.5, 0.7, 2.0], dtype=dtype)
    assert_close(clip(x, 0.1, 0.7, at_bounds=at_bounds), x.clamp(0.1, 0.7), rtol=0, atol=0)
    derivatives = jacobian(lambda x: clip(x, 0.1, 0.7, at_bounds=at_bounds))(x).diagonal()
    assert derivatives.tolist() == [0, at_bounds, 1, at_bounds, 0]


def test_clip_gives_the_rest_of_the_gradient_to_the_bound():
    x = torch.tensor([-1.0, 0.0, 0.5, 1.0, 1.0, 2.0], requires_grad=True)
    low, high = (torch.tensor(bound, requires_grad=True) for bound in (0.0, 1.0))
    clip(x, low, high, at_bounds=0.25).sum().backward()
    assert (low.grad.item(), high.grad.item()) == (1.75, 2.5)


def test_clip_keeps_special_values():
    x = torch.tensor([math.nan, math.inf, -math.inf, 0.0])
    assert_close(clip(x, 0.0, math.inf, at_bounds=0.0), x.clamp(min=0.0), equal_nan=True)
    assert clip(x, math.nan, 0.0).isnan().all()
    assert clip(x[3], torch.tensor(0.0), torch.tensor(-1.0)) == -1
    assert_close(clip(torch.arange(4), 1, 2), torch.tensor([1, 1, 2, 2]))


def test_clip_refuses_bad_arguments():
    with pytest.raises(ValueError, match="low must not exceed high"):
        clip(torch.ones(1), 1.0, 0.0)
    with pytest.raises(ValueError, match="at_bounds"):
        clip(torch.ones(1), 0.0, 1.0, at_bounds=2.0)
    with pytest.raises(TypeError, match=r"math\.inf"):
        clip(torch.ones(1), 0.0, None)


@pytest.mark.parametrize("x_dtype", FLOATS)
@pytest.mark.parametrize("statistics_dtype", FLOATS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_batch_norm_rounds_once(axis, statistics_dtype, x_dtype):
    x = (100 + torch.randn(3, 4, 5)).to(x_dtype)
    mean, variance, offset, scale = (
        (start + torch.rand(x.shape[axis])).to(statistics_dtype) for start in (100, 0.5, 0, 1)
    )
    exact = (x.double().movedim(axis, -1) - mean.double()) / (variance.double() + 1e-3).sqrt()
    exact = (exact * scale.double() + offset.double()).movedim(-1, axis)
    tolerance = 1e-12 if x_dtype == torch.float64 else 1e-6
    assert_close(
        batch_norm(x, mean, variance, axis, offset, scale),
        exact.to(x_dtype),
        rtol=max(torch.finfo(x_dtype).eps, tolerance),
        atol=tolerance,
    )


def test_batch_norm_does_not_overflow_in_float16():
    x, mean, variance = (torch.tensor([v], dtype=torch.float16) for v in (6e4, -6e4, 1e4))
    assert batch_norm(x, mean, variance, 0).item() == 1200


def test_batch_norm_refuses_bad_arguments():
    x, ones = torch.ones(2, 3), torch.ones(3)
    with pytest.raises(TypeError, match="floating-point"):
        batch_norm(x.int(), ones, ones, 1)
    with pytest.raises(ValueError, match="axis 2"):
        batch_norm(x, ones, ones, 2)
    with pytest.raises(ValueError, match=r"scale must have shape \(3,\)"):
        batch_norm(x, ones, ones, 1, scale=torch.ones(2))
