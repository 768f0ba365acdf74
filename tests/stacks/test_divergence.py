"""find_divergence on transformers' own pairs: they are the same, and a planted fault is named."""

import copy

import pytest
import torch
import transformers
from transformers.models.cohere.modeling_cohere import CohereLayerNorm

from edgewise import find_divergence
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
def test_a_pair_is_the_same_and_a_fault_in_each_layer_is_named(kind, name):
    for layer, dtype in enumerate([torch.float32, torch.bfloat16]):
        pair = kind(name, dtype)
        report = pair.compare()
        assert report.ok, str(report)
        path = a_matrix_of(layer, pair.weights)
        report = pair.with_fault_in(path)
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
