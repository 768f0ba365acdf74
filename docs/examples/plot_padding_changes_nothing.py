"""
Test that padding changes nothing (PyTorch)
===========================================

A text encoder should give a sentence the same vector however much padding follows it. This one
masks its attention, and then takes the mean over all positions. The test pads one sentence more and
more, and names the line that lets the padding in.

The guide to :doc:`answers that depend on the batch </guides/batches>` has the other causes.
"""

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn

import edgewise as ew

torch.manual_seed(0)
embed, attention = nn.Embedding(50, 16), nn.MultiheadAttention(16, 2, batch_first=True)


def hidden_states(ids):
    x = embed(ids)
    return x + attention(x, x, x, key_padding_mask=ids == 0)[0]


def leaky(ids):
    return hidden_states(ids).mean(1)


def masked(ids):
    real = (ids != 0)[..., None]
    return (hidden_states(ids) * real).sum(1) / real.sum(1)


def with_padding(encode, amount):
    ids = torch.tensor([[7, 31, 4, 18, 25, 9]])
    return ew.find_divergence(encode, encode, ids, candidate_args=[F.pad(ids, (0, amount))])


amounts = [1, 4, 16, 64]
reports = {encode: [with_padding(encode, n) for n in amounts] for encode in (leaky, masked)}
print(reports[leaky][0])

ew.claim(
    "With any of these amounts of padding, the plain mean is named and the masked one passes.",
    all(report.suspects[0].op == "mean" for report in reports[leaky])
    and all(report.ok for report in reports[masked]),
)

# %%
# The verdict needs no tolerance. The gaps show why none is needed: one is a fault, and the other
# is rounding or nothing. In a test suite, call ``report.raise_if_failed()``.

# sphinx_gallery_alt_text = "The plain mean's gap is large, and the masked mean's stays near zero."
figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
for encode, found in reports.items():
    axes.plot(amounts, [report.gap.size for report in found], "o-", label=encode.__name__)
axes.set_yscale("symlog", linthresh=1e-7)
axes.set(xscale="log", xlabel="tokens of padding", ylabel="gap to the sentence alone")
axes.set_title("Only the masked mean ignores the padding")
axes.legend()
plt.show()
