"""
Find the wrong rule in a model (JAX)
====================================

One activation in a JAX network has a hand-written derivative with a term missing. Check the whole
model once, and the report names that rule. A gradient flows backwards, so every layer before the
rule is wrong and every layer after it is right.

The guide to :doc:`checking a gradient </guides/check-a-gradient>` explains the report.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import edgewise as ew


@jax.custom_jvp
def fused_silu(x):
    return x * jax.nn.sigmoid(x)


@fused_silu.defjvp
def fused_silu_jvp(primals, tangents):
    (x,), (dx,) = primals, tangents
    gate = jax.nn.sigmoid(x)
    return x * gate, gate * dx  # should be gate * (1 + x * (1 - gate)) * dx


rng = np.random.default_rng(0)
weights = [jnp.asarray(rng.normal(size=(32, 32)) / 4, jnp.float32) for _ in range(6)]
batch = jnp.asarray(rng.normal(size=(64, 32)), jnp.float32)
activations = [jnp.tanh, jnp.tanh, jnp.tanh, fused_silu, jnp.tanh, jnp.tanh]


def loss(weights, activations):
    x = batch
    for weight, activation in zip(weights, activations, strict=True):
        x = activation(x @ weight)
    return jnp.mean((x - batch) ** 2)


report = ew.check_grad(loss, weights, activations, raise_exception=False)
print(report)

# %%
# The four arrays nearest to the rule have a mismatch each, and any before those would be
# ``unchecked``. Each right array has the smallest error that would have shown.

wrong = {m.path: abs(m.claimed / m.measured - 1) for m in report.mismatches}
right = {array.path: array.resolution for array in report.checked}

# sphinx_gallery_alt_text = "The first four layers have large errors, and the last two are right."
figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
axes.bar(wrong.keys(), wrong.values(), color="tab:red", label="wrong, by this much at one element")
axes.bar(right.keys(), right.values(), color="tab:green", label="right, to within this")
axes.set(yscale="log", ylim=(1e-5, 30), xlabel="layer", ylabel="relative error of the gradient")
axes.set_title("The wrong rule is just after the last wrong layer")
axes.legend()
plt.show()

ew.claim(
    f"The wrong rule is `fused_silu_jvp`, and the last wrong layer is `weights{max(wrong)}`.",
    list(wrong) == ["[0]", "[1]", "[2]", "[3]"]
    and [rule.source for rule in report.wrong_rules] == ["def fused_silu_jvp(primals, tangents):"],
)

# %%
# With the built-in activation in its place, every layer passes.

activations[3] = jax.nn.silu
report = ew.check_grad(loss, weights, activations)
print(report)
ew.claim("All six layers are right.", report.verdict == "ok" and len(report.checked) == 6)
