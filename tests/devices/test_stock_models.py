"""Stock models get a real answer from each diagnostic, in float32 and under autocast."""

import copy

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import edgewise as ew
from tests.core.diagnostics import assert_ok
from tests.devices import models
from tests.devices.models import loss_function, training_step

DTYPES = [None, torch.bfloat16, torch.float16]
# Each model in float32 and in one 16-bit dtype.
CASES = [
    pytest.param(build, dtype, id=f"{build.__name__}-{dtype or 'float32'}")
    for number, build in enumerate(models.MODELS)
    for dtype in (None, DTYPES[1 + number % 2])
]
stock = pytest.mark.parametrize(("build", "dtype"), CASES)


class TooSteep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 1.05 * grad


@stock
def test_check_grad_passes_it(build, dtype):
    task = build()
    assert_ok(ew.check_grad(loss_function(task, dtype), task.model, task.batch))


@stock
def test_its_training_step_is_healthy(build, dtype):
    task = build()
    step = training_step(task, dtype)
    step(task.batch)
    assert_ok(ew.find_nonfinite(step, task.batch))
    assert_ok(ew.find_precision_loss(step, task.batch))
    assert_ok(ew.find_promotions(loss_function(task, dtype), task.model, task.batch))


@stock
def test_it_is_the_same_as_its_copy(build, dtype):
    task = build()
    loss, copied = loss_function(task, dtype), (copy.deepcopy(task.model), task.batch)
    assert_ok(
        ew.find_divergence(loss, loss, task.model, task.batch, candidate_args=copied, grad=True)
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_wrong_rule_after_attention_with_dropout_is_found(dtype):
    task = models.encoder()
    loss = loss_function(task, dtype)
    x = task.batch.requires_grad_()
    report = ew.check_grad(
        lambda x: loss(task.model, TooSteep.apply(x)), x, argnums=0, raise_exception=False
    )
    assert report.verdict == "wrong", str(report)


KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_the_dropout_of_each_fused_attention_is_repeated_in_float64(kernel, is_causal):
    def attend(query, key, value):
        with sdpa_kernel(kernel):
            result = F.scaled_dot_product_attention(query, key, value, None, 0.3, is_causal)
        # This mask repeats only if the rerun advances the RNG state as the fused kernel did.
        return F.dropout(result.contiguous(), 0.3)

    # The mask is read in three blocks of columns, and the last is a partial one.
    inputs = [torch.randn(1, 2, 40, 16, dtype=torch.bfloat16).requires_grad_() for _ in range(3)]
    report = ew.find_precision_loss(attend, *inputs, grad=True)
    assert (report.ok, report.error < 0.02) == (True, True), str(report)
    report = ew.check_grad(attend, *inputs)
    assert "could not be run in higher precision" not in str(report)


def test_a_checkpoint_repeats_the_dropout_of_attention():
    task = models.encoder()

    def recomputed(x):
        return torch.utils.checkpoint.checkpoint(task.model, x, use_reentrant=False)

    assert_ok(ew.check_grad(recomputed, task.batch.requires_grad_(), argnums=0))
    assert_ok(ew.find_precision_loss(recomputed, task.batch, grad=True))


@pytest.mark.parametrize("recomputes", [False, True])
def test_dropout_of_one_shape_in_two_dtypes_keeps_both_masks(recomputes):
    def dropped_twice(x):
        return F.dropout(F.dropout(x).sin().half()).float().sin()

    def fn(x):
        if recomputes:
            return torch.utils.checkpoint.checkpoint(dropped_twice, x, use_reentrant=False)
        return dropped_twice(x)

    report = ew.check_grad(fn, torch.randn(8, 16, requires_grad=True))
    assert_ok(report)
    assert "could not be run in higher precision" not in str(report)


def test_a_nan_after_attention_is_not_blamed_on_its_padding():
    layer, x, _ = models.encoder()
    report = ew.find_nonfinite(lambda x: (layer(x) * 0).square().sum().sqrt(), x, grad=True)
    assert report.origin.op == "sqrt", str(report)


def test_a_nan_that_goes_through_attention_keeps_its_origin():
    layer, x, _ = models.encoder()
    x[0, 3, 5] = -10
    report = ew.find_nonfinite(lambda x: layer((x + 9).log()).sum(), x, grad=True)
    assert (report.origin.op, report.origin.index) == ("log", (0, 3, 5))


def test_an_overflow_inside_attention_is_named():
    x = torch.full((1, 1, 4, 8), 1e30)
    report = ew.find_nonfinite(F.scaled_dot_product_attention, x, x, x)
    assert "attention" in report.origin.op


def test_an_lstm_without_dropout_uses_no_random_numbers_and_runs_in_float64():
    lstm, x = nn.LSTM(8, 8), torch.randn(5, 2, 8)
    cell = nn.LSTMCell(8, 8)
    cell.load_state_dict({name[:-3]: value for name, value in lstm.state_dict().items()})

    def by_cells(x):
        state = None
        for row in x:
            state = cell(row, state)
        return state[0]

    assert_ok(ew.find_divergence(by_cells, lambda x: lstm(x)[0][-1], x))
    report = ew.find_precision_loss(lambda x: lstm.half()(x)[0], x.half(), grad=True, by_line=True)
    assert 0 < max(line.error for line in report.lines) < 0.01


def test_dropout_inside_cudnn_is_unchecked_and_the_advice_works():
    lstm, x = nn.LSTM(8, 8, 2, dropout=0.5), torch.randn(5, 2, 8)
    assert_ok(ew.check_grad(lstm, x))
    report = ew.find_precision_loss(lstm, x, grad=lambda y: y[0])
    assert not report.culprits
    assert "cudnn.flags(enabled=False)" in report.unchecked[0].reason
    with torch.backends.cudnn.flags(enabled=False):
        assert_ok(ew.find_precision_loss(lstm, x, grad=lambda y: y[0]))


def test_a_jax_layer_that_is_large_enough_to_stay_on_the_device():
    def layer(weight, x):
        return jax.nn.gelu(x @ weight / 12)

    weight, x = jax.random.normal(jax.random.key(0), (2, 160, 160))
    assert_ok(ew.check_grad(layer, weight, x))
    assert_ok(ew.find_precision_loss(layer, weight, x, grad=True))
    assert_ok(ew.find_divergence(layer, jax.jit(layer), weight, x))
    assert ew.find_nonfinite(lambda x: layer(weight, jax.numpy.log(x)), x).origin.op == "log"


def left_padded_llama(ignores_first_token, wrap=lambda x: x):
    """The last padded position attends to nothing, and predicts the first real token."""
    model, ids, _ = models.llama()
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    labels = ids.masked_fill(mask == 0, -100)
    if ignores_first_token:
        labels[1, 3] = -100
    model.model.norm.register_forward_hook(lambda _, __, hidden: wrap(hidden))
    task = models.Task(model, ids, lambda model, ids: model(ids, mask, labels=labels).loss)
    return ew.check_grad(loss_function(task, torch.bfloat16), model, ids, raise_exception=False)


def test_a_loss_that_reads_a_fully_masked_row_is_not_wrong_and_the_advice_helps():
    report = left_padded_llama(ignores_first_token=False)
    assert report.verdict in ("ok", "undecided"), str(report)
    assert all("-100" in item.reason for item in report.unchecked), str(report)
    assert_ok(left_padded_llama(ignores_first_token=True))


def test_a_fully_masked_row_hides_no_wrong_rule():
    report = left_padded_llama(ignores_first_token=False, wrap=TooSteep.apply)
    assert (report.verdict, len(report.wrong_rules)) == ("wrong", 1), str(report)


@pytest.mark.parametrize("kernel", [KERNELS[0], KERNELS[2]], ids=lambda kernel: kernel.name)
def test_a_masked_row_that_is_not_read_excuses_no_bug_of_the_dtype(kernel):
    keep = torch.ones(8, 8, dtype=torch.bool).tril()
    keep[0] = False

    def attend(query, key, value):
        if value.dtype == torch.bfloat16:
            value = (value + value.detach()) / 2
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(query, key, value, keep)[:, :, 1:]

    inputs = [torch.randn(1, 2, 8, 16, dtype=torch.bfloat16).requires_grad_() for _ in range(3)]
    report = ew.check_grad(attend, *inputs, raise_exception=False)
    assert [mismatch.argnum for mismatch in report.mismatches] == [2], str(report)
