"""
Find the NaN in a training step (PyTorch)
=========================================

A PyTorch run goes well for a hundred steps, and then its loss is NaN. Watch its step, and the
first bad one is replayed with the random draws that it had.

The guide to :doc:`hunting a NaN </guides/hunt-a-nan>` has the usual causes.
"""

import matplotlib.pyplot as plt
import torch

import edgewise as ew

torch.manual_seed(0)
inputs = torch.randn(160, 32, 8)
targets = (inputs[..., 0] > 0).float()
inputs[100, 3] *= 1e4  # one example was recorded in other units


def naive_loss(logits, target):
    probability = logits.sigmoid()
    return -(target * probability.log() + (1 - target) * (1 - probability).log()).mean()


def step(model, optimizer, loss_of, x, target):
    optimizer.zero_grad()
    loss = loss_of(model(x).squeeze(-1), target)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.item()


def train(loss_of):
    """The losses, and a report on the first bad step if there is one."""
    torch.manual_seed(1)
    layers = torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    watched, losses = ew.watch(step), []
    for x, target in zip(inputs, targets, strict=True):
        try:
            losses.append(watched(model, optimizer, loss_of, x, target))
        except ew.NonfiniteError as error:
            return losses, error.report
    return losses, None


losses, report = train(naive_loss)
print(report)

ew.claim(
    f"Step {len(losses)} takes the logarithm of zero, for example {report.origin.index[0]} of "
    "its batch.",
    (len(losses), report.origin.op, report.origin.index) == (100, "log", (3,)),
)

# %%
# The sigmoid of a large logit rounds to exactly zero or one. A loss that takes the logits does
# not go through it.

mended, no_report = train(torch.nn.functional.binary_cross_entropy_with_logits)

# sphinx_gallery_alt_text = "One loss curve ends at step 100, and the mended one goes on."
figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
axes.plot(mended, label="loss from the logits", linewidth=3, color="lightgray")
axes.plot(losses, label="loss from the probabilities")
axes.axvline(len(losses), color="red", linestyle=":", label="the step that is replayed")
axes.set(xlabel="step", ylabel="loss", ylim=(0, 1), title="One bad example ends the run")
axes.legend()
plt.show()

ew.claim("With it, the run gets through.", no_report is None and mended[-1] < mended[0] / 2)
