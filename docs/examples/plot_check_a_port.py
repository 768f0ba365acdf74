"""
Check a port (PyTorch)
======================

A checkpoint of four layers is ported to a hand-written model that keeps its matrices the other way
round. The converter transposes each one whose shape does not fit, and a square one always fits.
Compare the two models, fix what is named, and ask again.

For a port to JAX, pass its inputs as ``candidate_args``, as the
:doc:`guide to porting </guides/porting>` does.
"""

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn

import edgewise as ew

torch.manual_seed(0)
original = nn.Sequential(
    *(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 32), nn.LayerNorm(32)),
    *(nn.Linear(32, 16), nn.GELU(), nn.Linear(16, 4)),
)
layers = {"up": original[0], "mix": original[2], "down": original[4], "head": original[6]}
biases = {name: layer.bias.detach() for name, layer in layers.items()}
kernels = {}
for name, layer in layers.items():
    fits = layer.weight.shape == (layer.in_features, layer.out_features)
    kernels[name] = layer.weight.detach() if fits else layer.weight.detach().T
settings = {"eps": 1e-6}


def port(x):
    x = F.gelu(x @ kernels["up"] + biases["up"])
    x = x @ kernels["mix"] + biases["mix"]
    x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + settings["eps"]).rsqrt()
    x = F.gelu(x @ kernels["down"] + biases["down"])
    return x @ kernels["head"] + biases["head"]


batch = torch.randn(16, 12)
as_ported = ew.find_divergence(original, port, batch)
print(as_ported)

# %%
# A second fault was hidden behind the first.

kernels["mix"] = kernels["mix"].T
transposed = ew.find_divergence(original, port, batch)
print(transposed)

settings["eps"] = 1e-5
mended = ew.find_divergence(original, port, batch)
print(mended)

ew.claim(
    "The square matrix is named first, and then the epsilon. With both mended, the two agree.",
    'kernels["mix"]' in as_ported.suspects[0].source
    and {1e-5, 1e-6} <= {value for line in transposed.suspects for value in line.constants}
    and mended.ok,
)

# %%
# The epsilon's gap would pass a test with a tolerance of 0.001.

reports = {"as ported": as_ported, "transposed": transposed, "and the epsilon": mended}
gaps = [report.gap.size for report in reports.values()]
ew.claim(f"That gap is {gaps[1]:.0e}.", gaps[1] < 1e-3)

# sphinx_gallery_alt_text = "Each mend shrinks the gap by orders of magnitude, down to rounding."
figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
bars = axes.bar(reports.keys(), gaps, color=["tab:red", "tab:red", "tab:green"])
axes.bar_label(bars, [report.verdict for report in reports.values()])
axes.set(yscale="log", ylabel="gap between the two models", title="Two faults, one after the other")
plt.show()
