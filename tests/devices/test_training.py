"""`check_training` with what only a GPU has: its generator, cuDNN, fused kernels and float16."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.checks.training.in_torch import (
    PROGRAMS,
    Model,
    classify,
    fit,
    language_model,
    last_state,
    mlp,
    next_token_loss,
)
from tests.checks.training.programs import assert_found, checked


@pytest.mark.parametrize(("program", "allowed", "kind"), PROGRAMS.bugs)
@pytest.mark.sweep("program", "allowed", "kind", keep=10)
def test_a_bug_is_found(program, allowed, kind):
    assert_found(program, allowed, kind)


def test_the_dropout_state_of_cudnn_does_not_advance():
    def program():
        rnn = nn.LSTM(6, 6, num_layers=2, dropout=0.5, batch_first=True)
        return fit(Model(last_state, rnn=rnn, head=mlp()), lambda model: classify(model, 5, 6))

    report = checked(program)
    assert report.ok, report


def test_fused_attention_with_dropout():
    def program(is_buggy):
        def mix(model, x):
            heads, options = [x[:, None]] * 3, {"dropout_p": 0.1, "is_causal": not is_buggy}
            return F.scaled_dot_product_attention(*heads, **options)[:, 0]  # here

        return fit(language_model(mix), next_token_loss)

    assert_found(program, {"leaked target"}, "leaked target")


def test_float16_with_a_scale_that_overflows_at_first():
    def program():
        model, scaler = mlp(nn.Dropout()), torch.amp.GradScaler("cuda", 2.0**20)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(16):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = classify(model)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**20
        return model

    report = checked(program)
    assert report.ok, report
