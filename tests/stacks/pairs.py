"""transformers' own pairs: two ways to run one model, each with a way to plant a bug in it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import torch
import transformers

from edgewise import find_divergence
from tests.stacks.architectures import ARCHITECTURES, cache_keyword

LAYERS = 2
_DEPTHS = ("n_layer", "num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers")


@dataclass
class Pair:
    reference: Callable
    candidate: Callable
    # Of the candidate, by path. A bug is planted by replacing one.
    weights: dict
    replace: Callable
    framework: object = "torch"
    # The reference's.
    model: object = None

    def compare(self):
        return find_divergence(self.reference, self.candidate, framework=self.framework)

    def with_bug_in(self, path):
        """The report while one weight is off by 2%, which bfloat16's rounding would hide."""
        self.replace(path, self.weights[path] * 1.02)
        try:
            return self.compare()
        finally:
            self.replace(path, self.weights[path])


def built(name, dtype, **settings):
    architecture = ARCHITECTURES[name]
    depths = {key: LAYERS for key in _DEPTHS if key in architecture.settings}
    model, batch = architecture.build(**depths, **settings)
    for weight in model.parameters():
        # A fresh model this small is nearly linear, and its biases are all zero.
        weight.data += torch.randn_like(weight) * 0.2
    labels = batch.pop("labels")
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = labels
    batch = {key: x.to(dtype) if x.is_floating_point() else x for key, x in batch.items()}
    return model.eval().requires_grad_(False).to(dtype), batch


def _in_torch(reference, candidate, model):
    weights = {path: weight.data for path, weight in model.named_parameters()}
    return Pair(
        reference, candidate, weights, lambda path, x: setattr(model.get_parameter(path), "data", x)
    )


def eager_against_sdpa(name, dtype):
    eager, batch = built(name, dtype, attn_implementation="eager")
    fused, _ = built(name, dtype, attn_implementation="sdpa")
    return _in_torch(lambda: eager(**batch).logits, lambda: fused(**batch).logits, fused)


def whole_against_cached(name, dtype):
    model, batch = built(name, dtype)
    decoder, ids = copy.deepcopy(model), batch["input_ids"][:1]
    keyword = cache_keyword(model)

    def cached():
        cache, logits = None, []
        for part in ids.split([4, 1, 1], dim=1):
            output = decoder(part, **{keyword: cache}, use_cache=True)
            cache = output[keyword]
            logits.append(output.logits)
        return torch.cat(logits, dim=1)

    return _in_torch(lambda: model(ids, use_cache=False).logits, cached, decoder)


def torch_against_flax(name, dtype, **settings):
    from flax.traverse_util import flatten_dict, unflatten_dict
    from transformers.modeling_flax_pytorch_utils import convert_pytorch_state_dict_to_flax

    model, batch = built(name, dtype, attn_implementation="eager", **settings)
    own = jnp.dtype(str(dtype).removeprefix("torch."))
    port = getattr(transformers, f"Flax{type(model).__name__}")(
        model.config, dtype=own, _do_init=False
    )
    # The converter looks up the names that the port has, and needs no values for that.
    port._params, port._is_initialized = port.params_shape_tree, True
    state = {path: weight.float() for path, weight in model.state_dict().items()}
    converted = flatten_dict(convert_pytorch_state_dict_to_flax(state, port))
    weights = {path: jnp.asarray(converted[path], own) for path in sorted(port.required_params)}
    params = unflatten_dict(weights)
    inputs = {
        key: jnp.asarray(x.float(), own) if x.is_floating_point() else jnp.asarray(x.int())
        for key, x in batch.items()
    }
    forward = jax.jit(lambda params: port(**inputs, params=params).logits)

    def replace(path, weight):
        params.update(unflatten_dict(flatten_dict(params) | {path: weight}))

    sides = lambda: model(**batch).logits, lambda: forward(params)
    return Pair(*sides, weights, replace, ("torch", "jax"), model)


def name_of(path):
    """As a report has it."""
    return path if isinstance(path, str) else "".join(f"[{key!r}]" for key in path)
