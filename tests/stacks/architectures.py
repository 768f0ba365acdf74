"""Architectures of transformers 4 and 5, tiny and with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.stacks.bugs import plant

VOCABULARY = 24


def _tokens(length):
    # The first three are special tokens.
    return torch.randint(3, VOCABULARY, (2, length))


def _text():
    mask = torch.ones(2, 6, dtype=torch.long)
    mask[1, 4:] = 0
    ids = _tokens(6) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _translation():
    return _text() | {"labels": _tokens(4)}


def _images():
    return {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}


def _captions():
    text = _text()
    del text["labels"]
    return text | {"pixel_values": torch.randn(2, 3, 8, 8), "return_loss": True}


def _waveforms():
    return {"input_values": torch.randn(2, 40), "labels": torch.tensor([0, 1])}


def _transcribed_waveforms():
    return _waveforms() | {"labels": _tokens(3)}


def _transcribed_spectrograms():
    return {"input_features": torch.randn(2, 4, 12), "labels": _tokens(4)}


@dataclass(frozen=True)
class Architecture:
    class_name: str
    make_batch: Callable
    settings: dict

    def build(self, **settings):
        """The model in training mode, and a batch with which it returns a loss. Both are seeded."""
        torch.manual_seed(0)
        model_class = getattr(transformers, self.class_name)
        model = model_class(model_class.config_class(**self.settings | settings))
        return model.train(), self.make_batch()


def cache_keyword(model):
    """Later releases of transformers 5 rename the argument."""
    return "cache" if "cache" in signature(model.forward).parameters else "past_key_values"


def first_projection(model, batch):
    """The name of the first linear or convolutional layer that runs: a place for a bug."""
    names = []
    hooks = [
        module.register_forward_hook(lambda *_, name=name: names.append(name))
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | Conv1D)
    ]
    with torch.no_grad():
        model(**batch)
    for hook in hooks:
        hook.remove()
    return names[0]


_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_BLOCK = _LAYER | {"intermediate_size": 12}
_TEXT = _TOKENS | _BLOCK | {"max_position_embeddings": 16}
_GROUPED = _TEXT | {"num_key_value_heads": 1, "head_dim": 4}
# A grouped product needs rows of whole multiples of 16 bytes.
_EXPERTS = _GROUPED | {"intermediate_size": 16}
_GPT = _TOKENS | {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16}
_STATE_SPACE = _TOKENS | {"hidden_size": 8, "num_hidden_layers": 1, "state_size": 4}
_T5 = _TOKENS | {
    "d_model": 8,
    "d_kv": 4,
    "d_ff": 12,
    "num_layers": 1,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
_TWO_SIDED = _TOKENS | {
    "d_model": 8,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 12,
    "decoder_ffn_dim": 12,
    "decoder_start_token_id": 1,
}
_PATCHES = _BLOCK | {"image_size": 8, "patch_size": 4}
_STAGES = {"hidden_sizes": [4, 8], "depths": [1, 1]}
_WAVES = _TOKENS | {
    **_BLOCK,
    "conv_dim": (4, 4),
    "conv_kernel": (4, 3),
    "conv_stride": (2, 2),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "classifier_proj_size": 4,
    # Nine frames are too few to mask, and one layer is too few to drop.
    "mask_time_prob": 0.0,
    "layerdrop": 0.0,
}

ARCHITECTURES = {
    # Causal language models.
    "gpt2": Architecture("GPT2LMHeadModel", _text, _GPT),
    "gptj": Architecture("GPTJForCausalLM", _text, _GPT | {"rotary_dim": 2}),
    "gpt_neox": Architecture("GPTNeoXForCausalLM", _text, _TEXT | {"hidden_size": 16}),
    "opt": Architecture("OPTForCausalLM", _text, _TEXT | {"ffn_dim": 12}),
    "bloom": Architecture("BloomForCausalLM", _text, _TOKENS | _LAYER),
    "falcon": Architecture("FalconForCausalLM", _text, _TOKENS | _LAYER),
    "llama": Architecture("LlamaForCausalLM", _text, _GROUPED),
    "mistral": Architecture("MistralForCausalLM", _text, _GROUPED | {"sliding_window": 3}),
    "qwen3": Architecture("Qwen3ForCausalLM", _text, _GROUPED),
    "gemma2": Architecture("Gemma2ForCausalLM", _text, _GROUPED | {"query_pre_attn_scalar": 4}),
    "phi3": Architecture("Phi3ForCausalLM", _text, _GROUPED),
    # Mixtures of experts.
    "mixtral": Architecture(
        "MixtralForCausalLM",
        _text,
        _EXPERTS | {"num_local_experts": 3, "output_router_logits": True},
    ),
    "qwen2_moe": Architecture(
        "Qwen2MoeForCausalLM",
        _text,
        _EXPERTS
        | {"num_experts": 3, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 4},
    ),
    # State-space models.
    "mamba": Architecture("MambaForCausalLM", _text, _STATE_SPACE),
    "mamba2": Architecture(
        "Mamba2ForCausalLM",
        _text,
        _STATE_SPACE | {"num_heads": 4, "head_dim": 4, "n_groups": 1, "chunk_size": 4},
    ),
    # Encoders.
    "bert": Architecture("BertForMaskedLM", _text, _TEXT),
    "roberta": Architecture("RobertaForMaskedLM", _text, _TEXT),
    "albert": Architecture("AlbertForMaskedLM", _text, _TEXT | {"embedding_size": 4}),
    "distilbert": Architecture("DistilBertForMaskedLM", _text, _TEXT | {"hidden_dim": 12}),
    # Encoder-decoders.
    "t5": Architecture("T5ForConditionalGeneration", _translation, _T5),
    "bart": Architecture(
        "BartForConditionalGeneration", _translation, _TWO_SIDED | {"max_position_embeddings": 16}
    ),
    # Vision.
    "vit": Architecture("ViTForImageClassification", _images, _PATCHES),
    "swin": Architecture(
        "SwinForImageClassification",
        _images,
        {"image_size": 8, "patch_size": 2, "window_size": 2}
        | {"embed_dim": 8, "depths": [2], "num_heads": [2], "mlp_ratio": 1.0},
    ),
    "convnext": Architecture(
        "ConvNextForImageClassification",
        _images,
        _STAGES | {"num_stages": 2, "patch_size": 2, "layer_scale_init_value": 0.5},
    ),
    "resnet": Architecture(
        "ResNetForImageClassification",
        _images,
        {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"},
    ),
    "clip": Architecture(
        "CLIPModel",
        _captions,
        {"text_config": _TEXT, "vision_config": _PATCHES, "projection_dim": 4},
    ),
    # Audio.
    "wav2vec2": Architecture("Wav2Vec2ForCTC", _transcribed_waveforms, _WAVES),
    "hubert": Architecture("HubertForSequenceClassification", _waveforms, _WAVES),
    "whisper": Architecture(
        "WhisperForConditionalGeneration",
        _transcribed_spectrograms,
        _TWO_SIDED | {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 8},
    ),
}


def planted(name, bug):
    """A model with `bug` in its first projection, a batch, and the name of that layer."""
    model, batch = ARCHITECTURES[name].build()
    site = first_projection(model, batch)
    plant(bug, model.get_submodule(site))
    return model, batch, site
