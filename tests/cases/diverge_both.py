"""Ports between PyTorch and JAX: some faithful, some not, and one that only rounds badly."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax import lax

from tests.cases.casebook import Pair, case


def sampler(seed):
    rng = np.random.default_rng(seed)
    return lambda *shape: rng.standard_normal(shape).astype(np.float32)


def weights(draw, **shapes):
    """Weights in PyTorch's layout, outputs first, scaled to keep activations near one."""
    return {
        name: draw(*shape) / math.sqrt(math.prod(shape[1:] or shape))
        for name, shape in shapes.items()
    }


def to_torch(*trees, grad=False):
    return jax.tree.map(lambda array: torch.tensor(array, requires_grad=grad), trees)


def to_jax(*trees):
    return jax.tree.map(jnp.array, trees)


def transposed(w):
    """The same weights in JAX's layout: (inputs, outputs) for a matrix, HWIO for a convolution."""
    return {
        name: value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
        for name, value in w.items()
    }


@case("both", "same", grad=False)
def convolutions_channels_first_against_channels_last():
    """A strided, group-normalised residual network in NCHW, and its faithful port to NHWC."""
    draw = sampler(0)
    w = weights(
        draw, stem=(8, 3, 3, 3), bias=(8,), depthwise=(8, 1, 3, 3), point=(8, 8, 1, 1), head=(5, 8)
    )
    images, layout = draw(2, 3, 12, 12), ("NHWC", "HWIO", "NHWC")

    def reference(w, images):
        stem = F.conv2d(images, w["stem"], w["bias"], stride=2, padding=1)
        normed = F.group_norm(stem, 2)
        active = F.relu(normed)
        local = F.conv2d(active, w["depthwise"], padding=1, groups=8)
        stream = active + F.conv2d(F.hardswish(local), w["point"])
        small = F.max_pool2d(stream, 2)
        pooled = F.adaptive_avg_pool2d(small, 1).flatten(1)
        return F.linear(pooled, w["head"])

    def candidate(w, images):
        stem = lax.conv_general_dilated(
            images, w["stem"], (2, 2), [(1, 1), (1, 1)], dimension_numbers=layout
        )
        groups = (stem + w["bias"]).reshape(2, 36, 2, 4)
        centred = groups - groups.mean((1, 3), keepdims=True)
        normed = centred * lax.rsqrt(jnp.square(centred).mean((1, 3), keepdims=True) + 1e-5)
        active = jnp.maximum(normed, 0).reshape(2, 6, 6, 8)
        edged = jnp.pad(active, ((0, 0), (1, 1), (1, 1), (0, 0)))
        local = sum(
            edged[:, i : i + 6, j : j + 6] * w["depthwise"][i, j, 0]
            for i in range(3)
            for j in range(3)
        )
        stream = active + (local * jnp.clip(local + 3, 0, 6) / 6) @ w["point"][0, 0]
        small = stream.reshape(2, 3, 2, 3, 2, 8).max((2, 4))
        return small.mean((1, 2)) @ w["head"]

    return Pair(
        reference,
        candidate,
        to_torch(w, images),
        to_jax(transposed(w), images.transpose(0, 2, 3, 1)),
    )


@case("both", "same", grad=True)
def lstm_cell_against_scan():
    """PyTorch's own LSTM cell in a loop, and a scan over the gates written out, with the same
    weights."""
    draw = sampler(1)
    w = weights(draw, embed=(6, 4), inputs=(32, 6), state=(32, 8), bias=(32,), head=(1, 8))
    xs, labels = draw(5, 3, 4), np.array([True, False, True])

    def reference(w, xs, labels):
        embedded = F.linear(xs, w["embed"]).tanh()
        state, outputs = (xs.new_zeros(3, 8), xs.new_zeros(3, 8)), []
        for x in embedded:
            state = torch.lstm_cell(
                x, state, w["inputs"], w["state"], w["bias"], torch.zeros_like(w["bias"])
            )
            outputs.append(state[0])
        pooled = torch.stack(outputs).mean(0)
        logits = F.linear(pooled, w["head"])[:, 0]
        return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))

    def candidate(w, xs, labels):
        def step(state, driven):
            hidden, cell = state
            enter, forget, fresh, leave = jnp.split(driven + hidden @ w["state"].T, 4, -1)
            cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(enter) * jnp.tanh(fresh)
            hidden = jax.nn.sigmoid(leave) * jnp.tanh(cell)
            return (hidden, cell), hidden @ w["head"][0]

        driven = jnp.tanh(xs @ w["embed"].T) @ w["inputs"].T + w["bias"]
        _, votes = lax.scan(step, (jnp.zeros((3, 8), xs.dtype),) * 2, driven)
        logits = votes.sum(0) / 5
        return jnp.mean(jax.nn.softplus(jnp.where(labels, -logits, logits)))

    return Pair(
        reference,
        candidate,
        (*to_torch(w, xs, grad=True), torch.tensor(labels)),
        to_jax(w, xs, labels),
    )


@case("both", "same", grad=False)
def encoder_layer_against_flax_modules():
    """A stock TransformerEncoderLayer and a Flax module that loads its weights; both capture
    them."""
    draw = sampler(2)
    layer = torch.nn.TransformerEncoderLayer(
        16, 2, 24, dropout=0.0, activation="gelu", batch_first=True
    ).eval()
    w = weights(draw, **{name: value.shape for name, value in layer.state_dict().items()})
    w["norm1.weight"] += 1
    w["norm2.weight"] += 1
    layer.load_state_dict(*to_torch(w))

    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, x):
            q, k, v = (t.reshape(3, 5, 2, 8) for t in jnp.split(nn.Dense(48, name="qkv")(x), 3, -1))
            mixed = nn.dot_product_attention(q, k, v).reshape(3, 5, 16)
            x = x + nn.Dense(16, name="out")(mixed)
            x = nn.LayerNorm(epsilon=1e-5, name="norm1")(x)
            wide = nn.Dense(24, name="up")(x)
            active = nn.gelu(wide, approximate=False)
            x = x + nn.Dense(16, name="down")(active)
            return nn.LayerNorm(epsilon=1e-5, name="norm2")(x)

    dense = {
        "qkv": "self_attn.in_proj_",
        "out": "self_attn.out_proj.",
        "up": "linear1.",
        "down": "linear2.",
    }
    params = {
        name: {"kernel": w[f"{key}weight"].T, "bias": w[f"{key}bias"]}
        for name, key in dense.items()
    }
    params |= {
        name: {"scale": w[f"{name}.weight"], "bias": w[f"{name}.bias"]}
        for name in ("norm1", "norm2")
    }
    (variables,), x = to_jax({"params": params}), draw(3, 5, 16)

    def reference(x):
        return layer(x)

    def candidate(x):
        return Encoder().apply(variables, x)

    return Pair(reference, candidate, to_torch(x), to_jax(x))


@case("both", "different", grad=False)
def layer_norm_keeps_the_flax_epsilon():
    """The port sets the epsilon of its first norm to PyTorch's 1e-5 and leaves the second at
    Flax's 1e-6."""
    draw = sampler(3)
    w, x = (
        weights(draw, up=(24, 12), down=(12, 24), hidden=(16, 12), head=(4, 16)),
        0.1 * draw(6, 12),
    )

    def reference(w, x):
        first = F.layer_norm(x, (12,))
        wide = F.silu(F.linear(first, w["up"]))
        update = F.linear(wide, w["down"])
        stream = x + 0.25 * update
        second = F.layer_norm(stream, (12,))  # <- here
        hidden = F.linear(second, w["hidden"]).tanh()
        logits = F.linear(hidden, w["head"])
        return logits.log_softmax(-1)

    def candidate(w, x):
        first = nn.LayerNorm(epsilon=1e-5, use_scale=False, use_bias=False).apply({}, x)
        wide = first @ w["up"]
        update = (wide * nn.sigmoid(wide)) @ w["down"]
        stream = update / 4 + x
        second = nn.LayerNorm(use_scale=False, use_bias=False).apply({}, stream)  # <- here
        hidden = jnp.tanh(jnp.einsum("bi,io->bo", second, w["hidden"]))
        logits = hidden @ w["head"]
        return logits - jax.nn.logsumexp(logits, -1, keepdims=True)

    return Pair(reference, candidate, to_torch(w, x), to_jax(transposed(w), x))


@case("both", "different", source="google/gemma_pytorch#33", grad=False)
def gelu_defaults_differ():
    """The original in JAX uses the tanh form by default; its port to PyTorch uses the error
    function."""
    draw = sampler(4)
    w = weights(draw, gain=(12,), gate=(32, 12), up=(32, 12), down=(12, 32))
    table, ids = draw(20, 12) / math.sqrt(12), np.array([[3, 17, 8, 0, 11], [5, 5, 19, 2, 14]])
    w["table"] = table

    def reference(w, ids):
        x = w["table"][ids] * math.sqrt(12)
        normed = x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * (1 + w["gain"])
        gate = jnp.einsum("bti,oi->bto", normed, w["gate"])
        up = jnp.einsum("bti,oi->bto", normed, w["up"])
        active = jax.nn.gelu(gate)  # <- here
        x = x + jnp.einsum("bti,oi->bto", active * up, w["down"])
        logits = x @ w["table"].T
        return 5 * jnp.tanh(logits / 5)

    def candidate(w, ids):
        x = F.embedding(ids, w["table"] * 12**0.5)
        normed = F.rms_norm(x, (12,), w["gain"] + 1, eps=1e-6)
        gate, up = F.linear(normed, torch.cat([w["gate"], w["up"]])).chunk(2, -1)
        active = F.gelu(gate)  # <- here
        update = F.linear(up * active, w["down"])
        stream = update + x
        logits = F.linear(stream, w["table"])
        return logits.mul(0.2).tanh().mul(5)

    return Pair(reference, candidate, to_jax(w, ids), to_torch(w, ids))


@case("both", "different", grad=False)
def same_padding_with_stride_two():
    """SAME equals a padding of one at stride 1; at stride 2 on an even size it pads only the far
    edges."""
    draw = sampler(5)
    w = weights(
        draw, stem=(6, 3, 3, 3), bias=(6,), shrink=(8, 6, 3, 3), last=(8, 8, 3, 3), head=(4, 8)
    )
    images, layout = draw(2, 3, 8, 8), ("NHWC", "HWIO", "NHWC")

    def reference(w, images):
        stem = F.conv2d(images, w["stem"], w["bias"], padding=1)
        active = F.leaky_relu(stem, 0.1)
        small = F.conv2d(active, w["shrink"], stride=2, padding=1)  # <- here
        small = F.silu(small)
        update = F.conv2d(small, w["last"], padding=1)
        stream = F.relu(small + update)
        pooled = stream.mean((2, 3))
        return F.linear(pooled, w["head"])

    def candidate(w, images):
        stem = (
            lax.conv_general_dilated(images, w["stem"], (1, 1), "SAME", dimension_numbers=layout)
            + w["bias"]
        )
        active = jnp.maximum(stem, 0.1 * stem)
        small = lax.conv_general_dilated(  # <- here
            active, w["shrink"], (2, 2), "SAME", dimension_numbers=layout
        )
        small = small * jax.nn.sigmoid(small)
        update = lax.conv_general_dilated(
            small, w["last"], (1, 1), "SAME", dimension_numbers=layout
        )
        stream = jax.nn.relu(update + small)
        votes = stream @ w["head"]
        return votes.sum((1, 2)) / 16

    return Pair(
        reference,
        candidate,
        to_torch(w, images),
        to_jax(transposed(w), images.transpose(0, 2, 3, 1)),
    )


@case("both", "different", path="w2", grad=False)
def square_kernel_not_transposed():
    """The converter transposes a kernel only when its shape does not fit, and a square one
    always fits."""
    draw = sampler(6)
    w, x = (
        weights(draw, w1=(16, 7), b1=(16,), w2=(16, 16), b2=(16,), w3=(10, 16), w4=(3, 10)),
        draw(5, 7),
    )
    wanted = {name: value.shape[::-1] for name, value in w.items()}
    loaded = {name: value if value.shape == wanted[name] else value.T for name, value in w.items()}

    def reference(w, x):
        first = F.linear(x, w["w1"], w["b1"])
        first = F.softplus(first)
        second = F.linear(first, w["w2"], w["b2"])
        stream = first + second.tanh()
        normed = F.layer_norm(stream, (16,))
        third = F.elu(F.linear(normed, w["w3"]))
        logits = F.linear(third, w["w4"])
        return logits.softmax(-1)

    def candidate(w, x):
        first = jnp.logaddexp(x @ w["w1"] + w["b1"], 0.0)
        second = first @ w["w2"] + w["b2"]
        stream = jnp.tanh(second) + first
        normed = (stream - stream.mean(-1, keepdims=True)) / jnp.sqrt(
            stream.var(-1, keepdims=True) + 1e-5
        )
        third = normed @ w["w3"]
        third = jnp.where(third > 0, third, jnp.expm1(third))
        logits = third @ w["w4"]
        return jnp.exp(jax.nn.log_softmax(logits))

    return Pair(reference, candidate, to_torch(w, x), to_jax(loaded, x))


@case("both", "different", source="LBANN/lbann#2024", grad=False)
def variance_is_unbiased_in_the_port():
    """var divides by n in JAX and by n - 1 in PyTorch, here in an instance norm over 40 frames."""
    draw = sampler(7)
    w, x = weights(draw, mix=(8, 5), bias=(8,), gain=(8,), attend=(8,), head=(3, 8)), draw(2, 40, 5)

    def reference(w, x):
        hidden = jax.nn.softplus(x @ w["mix"] + w["bias"])
        mean = hidden.mean(1, keepdims=True)
        variance = hidden.var(1, keepdims=True)  # <- here
        normed = (hidden - mean) / jnp.sqrt(variance + 1e-5)
        scaled = normed * (1 + w["gain"])
        attention = jax.nn.softmax(scaled @ w["attend"], axis=1)
        pooled = jnp.einsum("bt,btc->bc", attention, scaled)
        return pooled @ w["head"]

    def candidate(w, x):
        hidden = F.softplus(F.conv1d(x.mT, w["mix"][..., None], w["bias"]))
        centred = hidden - hidden.mean(-1, keepdim=True)
        variance = hidden.var(-1, keepdim=True)  # <- here
        scale = (variance + 1e-5).rsqrt() * (1 + w["gain"][:, None])  # <- here
        scaled = centred * scale
        attention = (w["attend"] @ scaled).softmax(-1)
        pooled = (scaled * attention[:, None]).sum(-1)
        return F.linear(pooled, w["head"])

    return Pair(reference, candidate, to_jax(transposed(w), x), to_torch(w, x))


@case("both", "precision", grad=False)
def distances_expanded_far_from_the_origin():
    """The port gets squared distances from norms and a product, for nearby points with
    coordinates near 300."""
    draw = sampler(8)
    w = weights(draw, encode=(10, 4), values=(6, 10), head=(2, 6))
    inputs = 300 + draw(7, 3), 300 + draw(9, 3), draw(9, 4)

    def reference(w, queries, sites, features):
        encoded = F.linear(features, w["encode"]).tanh()
        values = F.linear(encoded, w["values"])
        offsets = queries[:, None] - sites
        squared = offsets.square().sum(-1)
        closeness = (-squared / 2).softmax(-1)
        blended = closeness @ values
        active = F.silu(blended)
        return F.linear(active, w["head"])

    def candidate(w, queries, sites, features):
        encoded = jnp.tanh(features @ w["encode"])
        values = jnp.einsum("si,io->so", encoded, w["values"])
        norms = jnp.sum(queries**2, 1)[:, None] + jnp.sum(sites**2, 1)  # <- here
        squared = norms - 2 * queries @ sites.T  # <- here
        kernel = jnp.exp(-0.5 * squared)
        blended = kernel @ values / kernel.sum(1, keepdims=True)
        active = blended * jax.nn.sigmoid(blended)
        return active @ w["head"]

    return Pair(reference, candidate, to_torch(w, *inputs), to_jax(transposed(w), *inputs))
