"""
Catch a transposed gradient before you train (PyTorch)
======================================================

A PyTorch layer with a square weight returns the transpose of its gradient. No shape check
objects, so the only sign is the loss, unless you call ``gradcheck``.

The guide to :doc:`custom Functions </guides/torch-custom-function>` explains the fault.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch

from edgewise import claim
from edgewise.recipes.torch import linear


class ForgotTranspose(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, x.T @ grad  # the second should be grad.T @ x


layers = {"mended": linear, "transposed gradient": ForgotTranspose.apply}

# %%
# Fit a linear map with each layer. The target is nearly symmetric, so the transposed gradient
# starts out pointing the right way.

rng = np.random.default_rng(0)
x, base, skew = (torch.tensor(rng.normal(size=(rows, 8))).float() for rows in (256, 8, 8))
target = x @ (base + base.T + 0.02 * skew).T


def train(layer):
    weight = torch.zeros(8, 8, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.2)
    losses = []
    for _ in range(120):
        optimizer.zero_grad()
        loss = (layer(x, weight) - target).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


losses = {name: train(layer) for name, layer in layers.items()}

# sphinx_gallery_alt_text = "Both losses fall at first, and then the faulty one climbs."
figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
for name, curve in losses.items():
    axes.semilogy(curve, label=name, linewidth=2)
axes.set(xlabel="step", ylabel="loss", title="A wrong gradient that looks right at first")
axes.legend()
plt.show()

mended, faulty = losses.values()
claim(
    f"The faulty layer's loss falls from {faulty[0]:.1f} to {min(faulty):.2f}, then climbs to "
    f"{faulty[-1]:.0f}. The mended layer's ends at {mended[-1]:.1e}.",
    min(faulty) < faulty[0] / 5 and faulty[-1] > faulty[0] and mended[-1] < 0.01,
)

# %%
# ``gradcheck`` tells them apart with no training, on a few float64 numbers.

inputs = [torch.tensor(rng.normal(size=s), requires_grad=True) for s in [(2, 3), (3, 3)]]
passes = [torch.autograd.gradcheck(f, inputs, raise_exception=False) for f in layers.values()]
claim("`gradcheck` passes the mended layer and fails the faulty one.", passes == [True, False])
