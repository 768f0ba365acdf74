"""Times check_grad beside the frameworks' own checkers, and beside plain passes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import torch
from torch.autograd import gradcheck

import edgewise as ew
from tests.benchmarks.timing import medians, verdict


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.tanh()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return grad * (1 - y * y)


def inputs(side):
    """Each checker gets the dtype that it is meant for."""
    torch.manual_seed(0)
    x = torch.randn(side, side)
    return x.clone().requires_grad_(), x.double().requires_grad_()


def against_gradcheck(side, rounds, **options):
    x32, x64 = inputs(side)
    times = medians(
        rounds,
        check_grad=lambda: ew.check_grad(Tanh.apply, x32),
        peer=lambda: gradcheck(Tanh.apply, (x64,), **options),
    )
    return {"elements": side * side, **times}


def torch_transformer(activation):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, activation=activation, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(1000, 128),
        torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False),
        torch.nn.Linear(128, 1000),
    )
    tokens = torch.randint(1000, (8, 65))

    def loss(model):
        logits = model(tokens[:, :-1])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    times = medians(
        3,
        check_grad=lambda: ew.check_grad(loss, model),
        peer=lambda: [torch.autograd.grad(loss(model), model.parameters()) for _ in range(10)],
    )
    count = sum(parameter.numel() for parameter in model.parameters())
    return {"elements": count, "check_grad": times["check_grad"], "peer": times["peer"] / 10}


def jax_transformer():
    import jax
    import optax
    from flax import linen

    class Transformer(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            x = linen.Embed(1000, 128)(tokens)
            for _ in range(4):
                x = linen.LayerNorm()(x + linen.MultiHeadDotProductAttention(4)(x))
                x = linen.LayerNorm()(x + linen.Dense(128)(linen.gelu(linen.Dense(512)(x))))
            return linen.Dense(1000)(x)

    tokens = jax.random.randint(jax.random.key(0), (8, 65), 0, 1000)
    model = Transformer()
    parameters = model.init(jax.random.key(1), tokens)

    @jax.jit
    def loss(parameters):
        logits = model.apply(parameters, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    gradient = jax.jit(jax.grad(loss))
    times = medians(
        3,
        check_grad=lambda: ew.check_grad(loss, parameters),
        peer=lambda: [jax.block_until_ready(gradient(parameters)) for _ in range(10)],
    )
    count = sum(leaf.size for leaf in jax.tree.leaves(parameters))
    return {"elements": count, "check_grad": times["check_grad"], "peer": times["peer"] / 10}


def bytes_per_element(side):
    """In a process of its own, since the peak never comes down."""
    code = f"import {__spec__.name} as bench; bench.print_peak_growth({side})"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    return json.loads(output) / side**2


def print_peak_growth(side):
    def peak():
        # getrusage would start from the parent's peak.
        status = Path("/proc/self/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

    ew.check_grad(Tanh.apply, inputs(4)[0])
    x = torch.randn(side, side, requires_grad=True)
    before = peak()
    ew.check_grad(Tanh.apply, x)
    print(peak() - before)


def run():
    default = against_gradcheck(64, rounds=5)
    fast = against_gradcheck(1000, rounds=15, fast_mode=True)
    speed_up = default["peer"] / default["check_grad"]
    slowdown = fast["check_grad"] / fast["peer"]
    rows = [
        row("`tanh`", default, "`gradcheck`", f"{speed_up:.0f} times faster", speed_up >= 200),
        row("`tanh`", fast, "`fast_mode`", f"{slowdown:.2f} times its time", slowdown <= 3),
    ]
    models = {
        "PyTorch transformer, GELU": torch_transformer("gelu"),
        "PyTorch transformer, ReLU": torch_transformer("relu"),
        "Flax transformer, jitted": jax_transformer(),
    }
    for name, times in models.items():
        passes = times["check_grad"] / times["peer"]
        rows.append(row(name, times, "one pass", f"{passes:.0f} passes", passes < 400))
    memory = [(f"{side**2:,}", f"{bytes_per_element(side):.0f}") for side in (1000, 2000, 4000)]
    return [
        (["Function", "Elements", "`check_grad`", "Peer", "Ratio", "Target"], rows),
        (["Elements", "Peak memory, in bytes an element"], memory),
    ]


def row(name, times, peer, ratio, is_met):
    own, others = (f"{1000 * times[key]:,.1f} ms" for key in ("check_grad", "peer"))
    return [name, f"{times['elements']:,}", own, f"{peer}, {others}", ratio, verdict(is_met)]
