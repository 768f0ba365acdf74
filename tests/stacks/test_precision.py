"""find_precision_loss on the architectures of transformers."""

import pytest
import torch

from edgewise import find_precision_loss
from tests.core.diagnostics import assert_ok
from tests.stacks.architectures import ARCHITECTURES
from tests.stacks.rotary import assert_blames_the_angles, under_autocast, unguard_rotary
from tests.stacks.states import untouched

# PyTorch says so of a normalization with float32 weights under autocast.
pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype between input and:UserWarning")


def built(name, mode):
    model, batch = ARCHITECTURES[name].build()
    for path, weight in model.named_parameters():
        if path.endswith(".gate.weight"):
            # An untrained router is tied between its experts, so rounding does choose others.
            weight.data *= 16
    if mode == "bfloat16":
        floats = [key for key, x in batch.items() if torch.is_tensor(x) and x.is_floating_point()]
        model, batch = model.bfloat16(), batch | {key: batch[key].bfloat16() for key in floats}

    def forward(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
            return model(**batch)

    return model, forward


@pytest.mark.sweep("name", keep=3)
@pytest.mark.parametrize("mode", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_healthy_model_and_its_gradient_lose_no_digits(name, mode):
    model, forward = built(name, mode)
    with untouched(model):
        report = find_precision_loss(forward, model, grad=lambda output: output.loss)
    assert_ok(report)
    assert 0 < report.error < (1e-4 if mode == "float32" else 0.3)


@pytest.mark.sweep("name")
@pytest.mark.parametrize("mode", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_step_loses_its_update_only_with_bfloat16_weights(name, mode):
    model, forward = built(name, mode)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def step(model):
        optimizer.zero_grad()
        forward(model).loss.backward()
        optimizer.step()

    step(model)
    report = find_precision_loss(step, model)
    if mode != "bfloat16":
        assert_ok(report)
        return
    assert [(c.source, c.cause) for c in report.culprits] == [("optimizer.step()", "absorption")]
    # The finding is real: the scale of the last normalization is where it started.
    scale = model.model.norm.weight if name == "llama" else model.transformer.ln_f.weight
    assert (scale == 1).all()


@pytest.mark.parametrize("grad", [False, lambda output: output.loss], ids=["forward", "backward"])
def test_the_rotary_bug_is_named_at_its_line(grad):
    # With the usual small weights, attention is even and no angle matters.
    model, batch = ARCHITECTURES["llama"].build(initializer_range=0.4, max_position_embeddings=8192)
    batch["position_ids"] = torch.arange(4000, 4006)[None]
    assert_ok(find_precision_loss(under_autocast, model, batch, grad=grad))
    unguard_rotary(model)
    assert_blames_the_angles(find_precision_loss(under_autocast, model, batch, grad=grad))
