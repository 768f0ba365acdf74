"""The float64 run equals a program written in float64. With rounding, it equals the plain call."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from edgewise._core.backend import backend_for
from edgewise._core.call import describe_call
from edgewise._core.loss import loss_for


def outputs_of(fn, *args, how="plain", grad=False):
    call = describe_call(fn, args, None, None)
    backend = backend_for(call, None)
    journal, loss = backend.Journal(call), loss_for(grad, is_random=True)
    with journal.undoing():
        if how != "plain":
            observer = (lambda op: op.run_with_rounding()) if how == "rounded" else None
            outputs = backend.run_in_float64(journal, loss, observer)
        else:
            outputs = backend.run(journal, loss)
        assert not outputs.unchecked
        return {name: x.item for name, x in outputs.on_host(backend.arrays).named.items()}


def assert_same(got, expected, tolerance):
    assert list(got) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(got[name], values, tolerance, tolerance, err_msg=name)


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv1d(4, 4, 3), torch.nn.BatchNorm1d(4)
        self.lstm = torch.nn.LSTM(4, 4, batch_first=True)
        self.attention = torch.nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        x = self.lstm(self.norm(self.conv(x)).relu_().mT)[0]
        x = self.attention(x, x, x, need_weights=False)[0].clone()
        x[:, 1:3] *= torch.fft.rfft(x + 1, dim=1).conj().abs()[:, :2]
        return x + torch.arange(4, device=x.device) / 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("left", "right"),
    [((24, 8), (3, 8, 8)), ((3, 8, 8), (8, 24)), ((8, 24), (24, 8)), ((3, 8, 8), (3, 8, 8))],
    ids=str,
)
def test_a_grouped_matmul_runs_in_float64_though_it_has_no_kernel(left, right, dtype):
    ends = None if len(left) == len(right) == 3 else torch.tensor([8, 8, 24], dtype=torch.int32)

    def squares(left, right):
        return torch.nn.functional.grouped_mm(left, right, offs=ends).square()

    args = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in (left, right)]
    plain, upcast, rounded = (
        outputs_of(squares, *args, how=how, grad=torch.sum)
        for how in ("plain", "float64", "rounded")
    )
    assert_same(rounded, plain, 1e-12)
    for name, values in plain.items():
        error = np.linalg.norm(upcast[name] - values) / np.linalg.norm(values)
        assert 0 < error < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    "options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
def test_a_torch_training_step_equals_its_copy_in_float64(options):
    def step(model, optimizer, x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    model, x = Mixed(), torch.randn(3, 4, 8)
    runs = []
    for own, data, how in (
        (model, x, "float64"),
        (copy.deepcopy(model).double(), x.double(), "plain"),
    ):
        optimizer = torch.optim.SGD(own.parameters(), 0.1, 0.9, **options)
        runs.append(outputs_of(step, own, optimizer, data, how=how))
    assert_same(*runs, 1e-12)


@pytest.mark.parametrize("grad", [False, True])
def test_torch_with_rounding_equals_the_plain_call_under_dropout_and_autocast(grad):
    def fn(x, weight):
        with torch.autocast(x.device.type, torch.bfloat16):
            hidden = torch.nn.functional.dropout(x @ weight, 0.5)
            assert hidden.dtype == torch.bfloat16
            out = hidden.new_empty(0)
            torch.mul(hidden.detach(), 3, out=out)
            return hidden.exp() + out + torch.randn_like(hidden)

    args = torch.randn(5, 4), torch.randn(4, 4).mul(0.3).requires_grad_()
    plain = outputs_of(fn, *args, grad=grad)
    assert_same(outputs_of(fn, *args, how="rounded", grad=grad), plain, 0)
    upcast = outputs_of(fn, *args, how="float64", grad=grad)
    assert_same(upcast, plain, 0.2)
    assert (upcast["the result"] != plain["the result"]).any()


def jax_program(x):
    def step(total, row):
        return total * 0.999 + row, total

    total, rows = jax.lax.scan(jax.checkpoint(step), x[0], x)
    return jax.lax.cond(total[0] > 0, jnp.sin, jnp.sin, rows.at[1].add(total))


@pytest.mark.parametrize("grad", [False, True])
def test_jax_equals_the_program_in_float64_constants_included(grad):
    x = jnp.asarray(np.linspace(0, 1, 6).reshape(3, 2), jnp.bfloat16)
    upcast = outputs_of(jax.jit(jax_program), x, how="float64", grad=grad)
    with jax.enable_x64(True):
        expected = outputs_of(jax_program, x.astype(jnp.float64), grad=grad)
    # 0.999 is a float32 constant. As bfloat16's 1.0 it would be off by 1e-3.
    assert_same(upcast, expected, 1e-6)


def test_a_jax_ref_accumulates_in_float64():
    def fn(total, x):
        total[...] += x
        total[0] = total[0] + x[0]

    args = jax.new_ref(jnp.ones(2)), jnp.full(2, 2.0**-30)
    (values,) = outputs_of(fn, *args, how="float64").values()
    assert list(values) == [1 + 2.0**-29, 1 + 2.0**-30]


def test_a_new_buffer_starts_as_zeros_and_a_resized_one_keeps_its_values():
    def fn(x):
        # Its memory is likely to be given to the buffer.
        (x + 7).sum()
        return torch.empty_like(x), (2 * x).resize_(32)

    buffer, resized = outputs_of(fn, torch.ones(64), how="float64").values()
    assert (set(buffer.tolist()), set(resized.tolist())) == ({0}, {2})
