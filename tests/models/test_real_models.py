"""Models that were written by others. `nox -s models` installs them, and downloads some."""

from functools import partial
from importlib.metadata import version

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
import torch
import transformers
from equimo.models import VisionTransformer

from edgewise import find_nonfinite, find_precision_loss, find_promotions
from tests.cases.casebook import marked_lines
from tests.stacks.rotary import assert_blames_the_angles, under_autocast, unguard_rotary

pytestmark = pytest.mark.filterwarnings("ignore")
TEXT = "A print can change the result of a compiled function, and so can a cast."
ANSWER = "Ein Ausdruck kann das Ergebnis einer Funktion verändern."
DISTILGPT2 = "distilbert/distilgpt2"
HEALTHY = [DISTILGPT2, "google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"]


def promoted(x, table):
    return x * table  # <- here


def sqrt_at_zero(x, sqrt):
    return x + sqrt(x - x)  # <- here


def at(finding):
    return [(finding.filename, finding.lineno)]


def assert_short(report):
    print(report)
    assert len(report.promotions) <= 5
    assert len(str(report).splitlines()) < 40


@pytest.fixture(params=["sdpa", "eager"])
def distilgpt2(request):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        DISTILGPT2, dtype=torch.bfloat16, attn_implementation=request.param
    )
    tokens = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)([TEXT] * 2, return_tensors="pt")
    tokens["attention_mask"][1, :5] = 0
    return model, lambda model: model(**tokens, labels=tokens["input_ids"]).loss


def test_distilgpt2_is_finite_and_each_planted_bug_is_named(distilgpt2):
    model, loss = distilgpt2
    assert find_nonfinite(loss, model, grad=True).ok
    assert_short(find_promotions(loss, model))

    mlp = model.transformer.h[3].mlp
    with mlp.register_forward_hook(lambda _, __, y: promoted(y, torch.ones(768)).bfloat16()):
        found = find_promotions(loss, model).promotions
    assert [p.module for p in found if at(p) == marked_lines(promoted)] == ["transformer.h.3.mlp"]
    with mlp.register_forward_hook(lambda _, __, y: sqrt_at_zero(y, torch.sqrt)):
        origin = find_nonfinite(loss, model, grad=True).origin
    assert (origin.phase, at(origin)) == ("backward", marked_lines(sqrt_at_zero))
    assert origin.module == "transformer.h.3.mlp"

    mlp.c_fc.bias.data[7] = 3.3e38
    origin = find_nonfinite(loss, model).origin
    nonfinite_in = []

    def record(name, module, inputs, output):
        if isinstance(output, torch.Tensor) and not output.isfinite().all():
            nonfinite_in.append(name)

    for name, module in model.named_modules():
        module.register_forward_hook(partial(record, name))
    loss(model)
    assert ("transformers" in origin.filename, origin.module) == (True, nonfinite_in[0])


def test_the_rotary_bug_in_a_pretrained_llama():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)([TEXT], return_tensors="pt")
    positions = 4000 + torch.arange(tokens["input_ids"].shape[1])[None]
    batch = {**tokens, "position_ids": positions}
    report = find_precision_loss(under_autocast, model, batch)
    print(report)
    assert report.ok

    unguard_rotary(model)
    report = find_precision_loss(under_autocast, model, batch)
    print(report)
    assert_blames_the_angles(report)


def pretrained(name, dtype):
    """A model, and a function of it that returns its main output and a loss."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer([TEXT], return_tensors="pt")
    kind = {"gpt2": "AutoModelForCausalLM", "t5": "AutoModelForSeq2SeqLM"}
    loader = next((loader for key, loader in kind.items() if key in name), "AutoModel")
    model = getattr(transformers, loader).from_pretrained(name, dtype=dtype)

    def forward(model):
        if loader == "AutoModel":
            hidden = model(**tokens).last_hidden_state
            return hidden, hidden.float().mean(1).square().sum()
        labels = tokenizer(text_target=ANSWER, return_tensors="pt")["input_ids"]
        output = model(**tokens, labels=labels if "t5" in name else tokens["input_ids"])
        return output.logits, output.loss

    return model, forward


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_pretrained_model_and_its_gradients_are_ok(name, dtype):
    model, forward = pretrained(name, dtype)
    report = find_precision_loss(forward, model, grad=lambda outputs: outputs[1])
    print(report)
    assert report.ok


class InFloat32(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, hidden):
        return hidden.float() @ self.head.weight.float().T


def test_the_bfloat16_head_of_distilgpt2_loses_digits_in_its_log_probabilities():
    model, forward = pretrained(DISTILGPT2, torch.bfloat16)

    def log_probabilities(model):
        return forward(model)[0].float().log_softmax(-1)

    report = find_precision_loss(log_probabilities, model)
    print(report)
    assert [culprit.module for culprit in report.culprits] == ["lm_head"]
    assert "in float32" in report.culprits[0].advice
    model.lm_head = InFloat32(model.lm_head)
    report = find_precision_loss(log_probabilities, model)
    print(report)
    assert report.ok


def test_an_overflow_behind_the_clamp_of_t5_is_named():
    model, forward = pretrained("google-t5/t5-small", torch.float16)
    model.half()
    assert find_precision_loss(forward, model).ok
    model.encoder.block[5].layer[1].DenseReluDense.wo.weight.data *= 8
    report = find_precision_loss(forward, model)
    print(report)
    assert {culprit.cause for culprit in report.culprits} & {"guard", "overflow"}
    assert "float64" not in " ".join(culprit.advice for culprit in report.culprits)


def flax_gpt2(activation):
    from transformers.models.gpt2 import modeling_flax_gpt2

    modeling_flax_gpt2.ACT2FN["planted"] = activation
    config = transformers.GPT2Config(
        vocab_size=99, n_embd=32, n_layer=4, n_head=2, activation_function="planted"
    )
    model = transformers.FlaxGPT2LMHeadModel(config, dtype=jnp.bfloat16)
    tokens = jnp.arange(24).reshape(2, 12)

    def loss(parameters):
        logits = model(tokens, params=parameters).logits.astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    return jax.jit(loss), model.to_bf16(model.params)


def equinox_vit(activation):
    model = VisionTransformer(
        *(16, 3, 32, 4, [2], [4]), num_classes=10, act_layer=activation, key=jax.random.key(0)
    )
    model = jax.tree.map(lambda x: x.astype("bfloat16") if eqx.is_inexact_array(x) else x, model)
    image = jax.random.normal(jax.random.key(1), (3, 16, 16), "bfloat16")

    def loss(model):
        return model(image, key=jax.random.key(2)).astype(jnp.float32).var()

    return eqx.filter_jit(loss), model


@pytest.mark.parametrize("build", [flax_gpt2, equinox_vit])
def test_a_jax_transformer_is_finite_and_each_planted_bug_is_named(build):
    assert find_nonfinite(*build(jax.nn.gelu), grad=True).ok
    assert_short(find_promotions(*build(jax.nn.gelu)))

    found = find_promotions(*build(lambda x: promoted(x, jnp.ones(1)).astype(x.dtype))).promotions
    assert [p.count for p in found if at(p) == marked_lines(promoted)] == [4]
    origin = find_nonfinite(*build(lambda x: sqrt_at_zero(x, jnp.sqrt)), grad=True).origin
    assert (origin.phase, at(origin)) == ("backward", marked_lines(sqrt_at_zero))


def test_the_optax_release_with_swapped_arguments():
    assert version("optax") == "0.2.6"
    optimizer = optax.scale_by_distance_over_gradients()

    @jax.jit
    def step(weights, state):
        gradients = jax.grad(lambda w: (w**2).sum() / 2)(weights)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    weights = jnp.array([3.0, -4.0])
    report = find_nonfinite(step, weights, optimizer.init(weights))
    print(report)
    origin = report.origin
    assert (origin.phase, origin.op, origin.operands) == ("forward", "sqrt", (-4,))
    assert "optax" in origin.filename
    assert "jnp.sqrt(g_sos + eps)" in origin.source
