"""Transformers of about a million parameters, and a training step for each."""

import jax
import optax
import torch
from flax import linen

VOCABULARY, WIDTH, BATCH = 1000, 128, (8, 65)


def torch_transformer(activation="gelu", batch=BATCH):
    """The model, and its loss on a fixed batch as a function of it."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, 512, activation=activation, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(VOCABULARY, WIDTH),
        torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False),
        torch.nn.Linear(WIDTH, VOCABULARY),
    )
    tokens = torch.randint(VOCABULARY, batch)

    def loss(model):
        logits = model(tokens[:, :-1])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    return model, loss


class Transformer(linen.Module):
    layers: int

    @linen.compact
    def __call__(self, tokens):
        x = linen.Embed(VOCABULARY, WIDTH)(tokens)
        for _ in range(self.layers):
            x = linen.LayerNorm()(x + linen.MultiHeadDotProductAttention(4)(x))
            x = linen.LayerNorm()(x + linen.Dense(WIDTH)(linen.gelu(linen.Dense(512)(x))))
        return linen.Dense(VOCABULARY)(x)


def jax_transformer(batch=BATCH, layers=4):
    """The parameters, and the loss on a fixed batch as a function of them."""
    tokens = jax.random.randint(jax.random.key(0), batch, 0, VOCABULARY)
    model = Transformer(layers)

    def loss(parameters):
        logits = model.apply(parameters, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return jax.jit(model.init)(jax.random.key(1), tokens), loss
