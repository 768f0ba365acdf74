"""
Find the one print that matters (JAX)
=====================================

A JAX pipeline makes two dozen debug prints, and gives other bins than it does without
them. Find the one that is to blame, and keep the rest.

The guide to :doc:`debug prints </guides/debug-print>` explains how a print can do this.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import edgewise as ew


def bins(x, energy, watched):
    def watch(name, value):
        if name in watched:
            jax.debug.print(name + ": {}", value.max())

    for number in range(22):
        x = jnp.roll(x, 1)
        energy = jnp.roll(energy, 1)
        watch(f"stage {number}", x)
    amplitude = jnp.sqrt(energy)
    watch("amplitude", amplitude)
    result = jnp.floor(x / amplitude)
    watch("result", result)
    return result


everything = {"amplitude", "result", *(f"stage {number}" for number in range(22))}
amplitudes = jnp.arange(1.0, 241.0)
args = amplitudes * jnp.tile(jnp.arange(1.0, 7.0), 40), amplitudes**2

report = ew.find_perturbation(bins, *args, everything)
print(report)

(culprit,) = report.culprits
ew.claim(
    "Every print is the same line of `watch`, and the report tells them apart by their callers.",
    culprit.callers[0].source == 'watch("amplitude", amplitude)',
)

# %%
# Take that one out, and the others leave the bins as they are with no print at all.

fewer = everything - {"amplitude"}
ew.claim("The other 23 change nothing.", ew.find_perturbation(bins, *args, fewer).ok)

compiled = jax.jit(bins, static_argnames="watched")
runs = {"without it": frozenset(), "with it": frozenset({"amplitude"})}
# sphinx_gallery_alt_text = "Counts of values in each bin, which differ with and without one print."
figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
for shift, (label, watched) in zip([-0.2, 0.2], runs.items(), strict=True):
    counts = np.bincount(np.asarray(compiled(*args, watched), int), minlength=7)
    axes.bar(np.arange(7) + shift, counts, width=0.4, label=label)
axes.set(xlabel="bin", ylabel="values", ylim=(0, 60), title="One print moves values between bins")
axes.legend(ncols=2)
plt.show()
