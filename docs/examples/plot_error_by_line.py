"""
Plot the error that each line causes (PyTorch)
==============================================

A diffusion model's noise schedule is computed in bfloat16. ``by_line=True`` measures what each
line's rounding does to the result, before and after the schedule is moved to float32.

:doc:`My model is worse in bfloat16 </guides/worse-in-bfloat16>` has more such faults.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch

from edgewise import claim, find_precision_loss


def add_noise(images, noise, steps, schedule_dtype):
    betas = torch.linspace(1e-4, 0.02, 1000).to(schedule_dtype)
    alphas = 1 - betas
    kept = alphas.cumprod(0)[steps, None]
    signal = kept.sqrt().to(images.dtype) * images
    added = (1 - kept).sqrt().to(images.dtype) * noise
    noised = signal + added
    return noised


torch.manual_seed(0)
images, noise = torch.randn(2, 16, 64).bfloat16()
steps = torch.arange(20, 100, 5)
before, after = (
    find_precision_loss(add_noise, images, noise, steps, dtype, by_line=True)
    for dtype in (torch.bfloat16, torch.float32)
)
print(before)

# %%
# Each bar is the error of the result if that line alone rounds, and all others run in float64.

# sphinx_gallery_alt_text = "The line of alphas causes far the most error, until it is float32."
figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
names = [line.source.partition(" =")[0] for line in before.lines]
for shift, label, report in [(-0.2, "bfloat16 schedule", before), (0.2, "float32 schedule", after)]:
    errors = [line.error for line in report.lines]
    axes.barh(np.arange(len(names)) + shift, errors, height=0.4, label=label, log=True)
axes.axvline(before.results[0].limit, color="gray", linestyle="--", label="ordinary up to here")
axes.set_yticks(range(len(names)), names)
axes.invert_yaxis()
axes.set(xlabel="relative error of the result", ylabel="the line that computes")
figure.legend(loc="outside upper center", ncols=2)
plt.show()

claim(
    f"The result is off by {before.error:.0%}, and the worst line is `1 - betas`, where the small "
    "betas are absorbed.",
    before.error > 0.1
    and max(before.lines, key=lambda line: line.error).source == "alphas = 1 - betas"
    and (before.culprits[0].source, before.culprits[0].cause)
    == ("alphas = 1 - betas", "absorption"),
)
claim(
    f"With the schedule in float32 it is off by {after.error:.1%}, and no line is above the limit.",
    after.ok and all(line.error < after.results[0].limit for line in after.lines),
)
