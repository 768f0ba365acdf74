"""find_divergence on a pretrained model: a trace, a rollout and a quantized copy."""

import copy

import pytest
import torch
import transformers

from edgewise import find_divergence, save_trace

NAME = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def prompts():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer(["Hello there, my good old friend", "The"], return_tensors="pt", padding=True)


def test_the_layer_that_three_bits_ruin_is_named_live_and_from_a_trace(model, prompts, tmp_path):
    quantized, ruined = copy.deepcopy(model), "transformer.h.3.mlp.c_fc"
    for name, layer in quantized.named_modules():
        if isinstance(layer, transformers.Conv1D):
            step = layer.weight.abs().amax(0) / (3 if name == ruined else 127)
            layer.weight.copy_((layer.weight / step).round() * step)
    ids, path = prompts.input_ids[:1], tmp_path / "distilgpt2.trace"
    save_trace(path, model, ids)
    assert find_divergence(path, copy.deepcopy(model).bfloat16(), ids).ok
    for reference in (model, path):
        report = find_divergence(reference, quantized, ids)
        assert report.modules[0].module == report.suspects[0].module == ruined, str(report)


def test_a_rollout_against_a_scoring_pass_without_positions(model, prompts):
    def log_probs(logits, tokens):
        return logits.log_softmax(-1).gather(2, tokens[:, -5:, None])

    def rollout():
        torch.manual_seed(0)
        options = {"output_scores": True, "return_dict_in_generate": True, "pad_token_id": 50256}
        result = model.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=5, **options)
        return log_probs(torch.stack(result.scores, 1), result.sequences), result.sequences

    def compare(positions):
        def score():
            logits = model(tokens, attention_mask=mask, position_ids=positions).logits
            return log_probs(logits[:, -6:-1], tokens)

        return find_divergence(lambda: rollout()[0], score)

    tokens = rollout()[1]
    mask = torch.cat([prompts.attention_mask, torch.ones_like(tokens[:, -5:])], 1)
    assert compare((mask.cumsum(1) - 1).clamp(min=0)).ok
    report = compare(None)
    assert "inputs_embeds + position_embeds" in report.suspects[0].source, str(report)
    assert report.logits.largest_change > 1
