"""find_divergence on transformers' own pairs: they are the same, and a planted bug is named."""

import copy

import pytest
import torch
import transformers
from transformers.models.cohere.modeling_cohere import CohereLayerNorm

from edgewise import find_divergence, save_trace
from tests.stacks import pairs

HAS_FLAX = hasattr(transformers, "FlaxGPT2LMHeadModel")
needs_flax = pytest.mark.skipif(not HAS_FLAX, reason="transformers 5 has no Flax models")

KINDS = [
    (pairs.eager_against_sdpa, ["gpt2", "llama", "mistral", "bert", "vit"], ()),
    (pairs.whole_against_cached, ["gpt2", "llama", "gpt_neox", "opt", "qwen3"], ()),
    (pairs.torch_against_flax, ["gpt2", "llama", "gptj", "bert", "roberta"], needs_flax),
]
PAIRS = [
    pytest.param(kind, name, id=f"{kind.__name__}-{name}", marks=marks)
    for kind, names, marks in KINDS
    for name in names
]


def a_matrix_of(layer, weights):
    """The last of that layer."""
    inside = [
        path
        for path in weights
        if str(layer) in (path.split(".") if isinstance(path, str) else path)
    ]
    return [path for path in inside if weights[path].ndim == 2][-1]


@pytest.mark.sweep("name")
@pytest.mark.parametrize(("kind", "name"), PAIRS)
def test_a_pair_is_the_same_and_a_bug_in_each_layer_is_named(kind, name):
    for layer, dtype in enumerate([torch.float32, torch.bfloat16]):
        pair = kind(name, dtype)
        report = pair.compare()
        assert report.ok, str(report)
        path = a_matrix_of(layer, pair.weights)
        report = pair.with_bug_in(path)
        assert report.verdict == "different", str(report)
        assert f"{pairs.name_of(path)}`" in report.patterns[0], str(report)
        assert str(layer) in report.suspects[0].module.replace("/", ".").split("."), str(report)


@needs_flax
def test_another_gelu_in_a_bfloat16_port_is_named():
    """JAX rounds the constants of the tanh form to bfloat16, which must not hide the form."""
    pair = pairs.torch_against_flax("gpt2", torch.bfloat16)
    for block in pair.model.transformer.h:
        block.mlp.act = torch.nn.GELU()
    report = pair.compare()
    assert report.verdict == "different", str(report)
    assert any("act" in suspect.module for suspect in report.suspects), str(report)


def test_left_padding_without_positions_is_named_in_gpt2():
    model, batch = pairs.built("gpt2", torch.float32)
    ids = batch["input_ids"][:1]
    padded = torch.nn.functional.pad(ids, (3, 0))
    mask = (padded != 0).long()

    def batched(**options):
        return model(padded, attention_mask=mask, **options).logits[:, 3:]

    def compare(**options):
        return find_divergence(lambda: model(ids).logits, batched, candidate_kwargs=options)

    assert compare(position_ids=(mask.cumsum(1) - 1).clamp(min=0)).ok
    report = compare()
    assert "position_embeds" in report.suspects[0].source, str(report)


def test_left_padding_is_named_in_a_batch_whose_longest_row_is_right():
    model, batch = pairs.built("gpt2", torch.float32)
    row = batch["input_ids"][0].clamp(min=1)
    ids = torch.stack([row, *(torch.nn.functional.pad(row[n:], (n, 0)) for n in (2, 3))])

    def one_at_a_time():
        return torch.cat([model(row[row != 0][None]).logits[:, -1] for row in ids])

    def batched():
        return model(ids, attention_mask=(ids != 0).long()).logits[:, -1]

    report = find_divergence(one_at_a_time, batched)
    assert "position_embeds" in report.suspects[0].source, str(report)


def test_another_epsilon_is_shown_in_a_layer_norm_of_several_lines():
    model, batch = pairs.built("gpt2", torch.float32)
    fused = model.transformer.ln_f
    fused.bias.zero_()
    port = copy.deepcopy(model)

    def with_epsilon(eps):
        port.transformer.ln_f = CohereLayerNorm(fused.normalized_shape, eps).requires_grad_(False)
        port.transformer.ln_f.weight.copy_(fused.weight)
        return find_divergence(lambda: model(**batch).logits, lambda: port(**batch).logits)

    assert with_epsilon(fused.eps).ok
    report = with_epsilon(1e-2)
    constants = {value for suspect in report.suspects for value in suspect.constants}
    assert {fused.eps, 1e-2} <= constants, str(report)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_sampled_generation_against_its_scoring_pass(name):
    model, batch = pairs.built(name, torch.float32)
    prompt = batch["input_ids"][:, :4]

    def log_probs(logits, tokens):
        return logits.log_softmax(-1).gather(2, tokens[:, 4:, None])

    def rollout():
        torch.manual_seed(0)
        options = {"output_scores": True, "return_dict_in_generate": True, "pad_token_id": 0}
        options |= {"max_new_tokens": 4, "do_sample": True, "temperature": 0.7, "top_k": 0}
        result = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        return log_probs(torch.stack(result.scores, 1), result.sequences), result.sequences

    def compare(temperature):
        return find_divergence(
            lambda: rollout()[0],
            lambda: log_probs(model(tokens).logits[:, 3:-1] / temperature, tokens),
        )

    tokens = rollout()[1]
    assert compare(0.7).ok, str(compare(0.7))
    assert "self.temperature" in compare(1.0).suspects[1].source


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_the_ruined_layer_of_a_quantized_copy_is_named_live_and_from_a_trace(name, tmp_path):
    model, batch = pairs.built(name, torch.float32)
    quantized = copy.deepcopy(model)
    weights = {path: x for path, x in quantized.named_parameters() if x.ndim == 2}
    ruined = a_matrix_of(1, weights)
    for path, weight in weights.items():
        step = weight.abs().max() / (1 if path == ruined else 127)
        weight.copy_((weight / step).round() * step)
    save_trace(tmp_path / "model.trace", model, kwargs=batch)
    assert find_divergence(tmp_path / "model.trace", model, kwargs=batch).ok
    for reference in (model, tmp_path / "model.trace"):
        report = find_divergence(reference, quantized, kwargs=batch)
        assert report.modules[0].weights == (ruined,), str(report)
        assert report.logits.largest_change > 0


def test_a_causal_softmax_does_not_hide_a_small_bug_before_it():
    """With 16 heads in the batch, its sums and its largest values hardly depend on its scores."""

    def llama(activation):
        torch.manual_seed(1)
        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64}
        sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.1}
        config = transformers.LlamaConfig(
            **sizes, use_cache=False, hidden_act=activation, attn_implementation="eager"
        )
        return transformers.LlamaForCausalLM(config).eval()

    report = find_divergence(llama("gelu"), llama("gelu_pytorch_tanh"), torch.randint(64, (8, 16)))
    assert report.suspects[0].module == "model.layers.0.mlp.act_fn", str(report)
